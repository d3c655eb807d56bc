// The products of a chunk with a decay for each channel, by one group. From Q, K and the gates it
// makes -L and the scores, Q and K decayed from the chunk's start, and K decayed to its end.
//
// The decay between two tokens is split where they part when the chunk is halved again and again.
// So each level of halving is one masked product, and no gate can overflow it. A warp takes the
// levels within its 16 tokens from registers, and then meets the earlier warps' tokens.
#pragma once

#include "delta/prefill/channel_steps.cuh"
#include "delta/prefill/convert.cuh"
#include "delta/prefill/products.cuh"

namespace lathe::delta {

template <PrefillConfig C>
class ChannelProducts {
  static constexpr int kColumnTiles = C.key_panels() * kTiles;
  static constexpr bool kHasQueries = !C.sums_values();

 public:
  LATHE_INLINE ChannelProducts(Stage<C> stage, GroupPlace place) : stage_(stage), place_(place) {}

  LATHE_INLINE void run(const RuleParams& p, const Chunk& chunk) {
    ptx::sync_warp();
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const ChannelSteps<C> steps(p.gates, chunk, i);
      if (i == 0 || kHasQueries) convert<C>(stage_.k() + i * C.key_panels(), p.l2norm != 0);
      if (i < C.key_panels()) steps.store(stage_.lasting_k() + i);
    }
    sync_group(place_.group);
    multiply(chunk.left);
  }

  // With Q and K in fp16, and the steps in the place of the lasting K.
  LATHE_INLINE void multiply(int tokens) {
    multiply_within_tile();
    sync_group(place_.group);
    note_whole_decays(tokens);
    multiply_by_earlier_tiles();
    const bool repeats = any_in_group(place_.group, C.gives_output() && has_repeated_key());
    decay_to_end();
    if (C.gives_output() && repeats && thread() == 0) stage_.vectors().effects.surviving = 1;
  }

 private:
  // The products of eight keys and of their queries with eight other keys.
  struct Block {
    float sums[4] = {};

    LATHE_INLINE void add(const Tile& k, const Tile& q, int rows, int columns) {
      const u32* keys = k.quarters;
      ptx::multiply_add(sums, {keys[rows], q.quarters[rows], keys[2 + rows], q.quarters[2 + rows]},
                        keys[columns], keys[2 + columns]);
    }
  };

  LATHE_INLINE static u32 thread() { return ptx::hidden(ptx::thread_index()) % kGroupThreads; }

  // For each channel, the decay over the 16 tokens of a warp.
  LATHE_INLINE static float* tile_decays(int warp) {
    return reinterpret_cast<float*>(ptx::shared_memory() + C.channels_offset() +
                                    (C.loaded_stages() + warp) * C.channel_bytes());
  }

  LATHE_INLINE Tile load(Panel first, int column) const {
    return (first + column / kTiles).load<Turn::plain>(place_.warp, column % kTiles);
  }
  LATHE_INLINE void store(Panel first, int column, const Tile& tile) const {
    (first + column / kTiles).store<Turn::plain, C.wgmma != 0>(place_.warp, column % kTiles, tile);
  }

  // It leaves Q and K decayed from the tile's start, and the lasting K decayed to the tile's end.
  LATHE_INLINE void multiply_within_tile() {
    const u32 up_to = step_mask([](u32 i, u32 j) { return j <= i; });
    const u32 after = step_mask([](u32 i, u32 j) { return j > i; });
    const u32 all = step_mask([](u32 /*i*/, u32 /*j*/) { return true; });
    u32 masks[3];
#pragma unroll
    for (int level = 0; level < 3; ++level)
      masks[level] = step_mask([&](u32 i, u32 j) { return lies_towards_middle(1 << level, i, j); });
    Block own[2];
    Block near[3][2];
    Block across;
#pragma unroll 2
    for (int column = 0; column < kColumnTiles; ++column) {
      const RightTile steps = (stage_.lasting_k() + column / kTiles)
                                  .template load_right<Turn::transposed>(place_.warp, column % kTiles);
      const Tile k = load(stage_.k(), column);
      const Tile q = kHasQueries ? load(stage_.q(), column) : Tile{};
      float decays[8];
      const auto decays_by = [&](const Tile& mask) {
#pragma unroll
        for (int e = 0; e < 8; ++e) decays[e] = 0;
        multiply_add(decays, mask, steps);
#pragma unroll
        for (int e = 0; e < 8; ++e) decays[e] = ptx::exp2(decays[e]);
        return Tile::round(decays);
      };
      const auto queries_times = [&](const Tile& factors) { return kHasQueries ? q * factors : q; };
#pragma unroll
      for (int half = 0; half < 2; ++half) own[half].add(k, q, half, half);
#pragma unroll
      for (int level = 0; level < 3; ++level) {
        const Tile factors = decays_by({{masks[level], 0, 0, masks[level]}});
#pragma unroll
        for (int half = 0; half < 2; ++half)
          near[level][half].add(k * factors, queries_times(factors), half, half);
      }
      // Towards the tile's middle, and from its edges.
      const Tile inner = decays_by({{after, 0, 0, up_to}});
      across.add(k * inner, queries_times(inner), 1, 0);
      store(stage_.lasting_k(), column, k * decays_by({{after, 0, all, after}}));
      const Tile from_start = decays_by({{up_to, all, 0, up_to}});
      store(stage_.k(), column, k * from_start);
      if (kHasQueries) store(stage_.q(), column, q * from_start);
      if (Sums::row(2) == kTileSide - 1) {
        auto* pairs = reinterpret_cast<Pair*>(tile_decays(place_.warp) + column * kTileSide);
        pairs[lane_index() % 4] = {{decays[2], decays[3]}};
        pairs[4 + lane_index() % 4] = {{decays[6], decays[7]}};
      }
    }

    float products[2][8] = {};  // of keys, and of queries
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4;
      const int e = i % 4;
      const u32 parted = Sums::row(0) ^ Sums::column(e % 2);
      const float value = parted >= 4   ? near[2][half].sums[e]
                          : parted >= 2 ? near[1][half].sums[e]
                          : parted == 1 ? near[0][half].sums[e]
                                        : own[half].sums[e];
      products[e / 2][6 * half + e % 2] = Sums::column(e % 2) <= Sums::row(0) ? value : 0;
      if (half == 0) products[e / 2][2 + e % 2] = across.sums[e];
      if (e < 2) {
        longest_ = ptx::max(longest_, parted == 0 ? value : 0);
        closest_ = ptx::max_size(closest_, parted != 0 ? products[0][6 * half + e] : 0);
        closest_ = ptx::max_size(closest_, across.sums[e]);
      }
    }
    store_products(place_.warp, products[0], products[1]);
  }

  LATHE_INLINE void store_products(int tile, const float (&keys)[8], const float (&queries)[8]) const {
    const RowPair factors = lower_factors(stage_, place_.warp);
    float lower[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) lower[e] = keys[e] * factors.for_sum(e);
    stage_.inverse().template store<Turn::plain, C.wgmma != 0>(place_.warp, tile, Tile::round(lower));
    if (kHasQueries)
      stage_.scores().template store<Turn::plain, C.wgmma != 0>(place_.warp, tile, Tile::round(queries));
  }

  // The decays of a lane's four columns in a tile, over some warps' tokens.
  struct ColumnDecays {
    float values[4] = {1, 1, 1, 1};

    LATHE_INLINE void include(int warp, int column) {
      const auto* pairs = reinterpret_cast<const Pair*>(tile_decays(warp) + column * kTileSide);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Pair pair = pairs[4 * i + lane_index() % 4];
        values[2 * i] *= pair.values[0];
        values[2 * i + 1] *= pair.values[1];
      }
    }

    LATHE_INLINE Tile tile() const {
      const u32 left = ptx::round_to_f16_pair(values[0], values[1]);
      const u32 right = ptx::round_to_f16_pair(values[2], values[3]);
      return {{left, left, right, right}};
    }
  };

  LATHE_INLINE void multiply_by_earlier_tiles() {
    const int warp = place_.warp;
    if (warp == 3) {
      multiply_by_earlier<3>();
    } else if (warp == 2) {
      multiply_by_earlier<2>();
    } else if (warp == 1) {
      multiply_by_earlier<1>();
    }
#pragma unroll
    for (int tile = 1; tile < kTiles; ++tile) {
      if (kHasQueries && tile > warp)
        stage_.scores().template store<Turn::plain, C.wgmma != 0>(warp, tile, {});
    }
  }

  // Q and K go on decaying, back to the chunk's start.
  template <int kWarp>
  LATHE_INLINE void multiply_by_earlier() {
    float keys[kWarp][8] = {};
    float queries[kWarp][8] = {};
#pragma unroll 2
    for (int column = 0; column < kColumnTiles; ++column) {
      const Tile own_k = load(stage_.k(), column);
      const Tile own_q = kHasQueries ? load(stage_.q(), column) : Tile{};
      Tile k = own_k;
      Tile q = own_q;
      ColumnDecays between;
#pragma unroll
      for (int tile = kWarp - 1; tile >= 0; --tile) {
        const RightTile earlier =
            (stage_.lasting_k() + column / kTiles).template load_right<Turn::plain>(tile, column % kTiles);
        between.include(tile, column);
        multiply_add(keys[tile], k, earlier);
        if (kHasQueries) multiply_add(queries[tile], q, earlier);
        k = own_k * between.tile();
        q = own_q * between.tile();
      }
      store(stage_.k(), column, k);
      if (kHasQueries) store(stage_.q(), column, q);
    }
#pragma unroll
    for (int tile = 0; tile < kWarp; ++tile) {
      store_products(tile, keys[tile], queries[tile]);
#pragma unroll
      for (int e = 0; e < 8; ++e) closest_ = ptx::max_size(closest_, keys[tile][e]);
    }
  }

  // Each copy of a key is rounded in its own way here, and later copies do not erase that noise.
  LATHE_INLINE bool has_repeated_key() const {
    return closest_ > 0.99F * ptx::float_from_bits(ptx::largest_in_warp(ptx::bits_of(longest_)));
  }

  // For the estimate of noise, `to_end` gets the length of each lasting key.
  LATHE_INLINE void decay_to_end() const {
    float squares[8] = {};
#pragma unroll 2
    for (int column = 0; column < kColumnTiles; ++column) {
      ColumnDecays later;
#pragma unroll
      for (int warp = 1; warp < kTiles; ++warp) {
        if (warp > place_.warp) later.include(warp, column);
      }
      const Tile k = load(stage_.lasting_k(), column) * later.tile();
      store(stage_.lasting_k(), column, k);
      const u32* own = k.quarters;
      if (C.gives_output()) multiply_add(squares, k, {{own[0], own[2], own[1], own[3]}});
    }
    const u32 row = Sums::row(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!C.gives_output() || row / 2 != lane_index() % 4) continue;
      const float square = row % 2 == 0 ? squares[6 * half] : squares[6 * half + 1];
      stage_.vectors().to_end[place_.warp * kTileSide + 8 * half + row] =
          square * ptx::rsqrt(ptx::max(square, 0x1p-100F));
    }
  }

  // The first warp has no earlier tiles, and so has the time.
  LATHE_INLINE void note_whole_decays(int tokens) const {
    if (place_.warp != 0) return;
    float most = 0;
    float memory = 0;
#pragma unroll
    for (int first = 0; first < C.carry_columns(); first += kWarpSize) {
      const u32 channel = first + lane_index();
      const float counts = channel < C.shape.key_dim ? 1 : 0;
      float kept = 1;
#pragma unroll
      for (int warp = 0; warp < kTiles; ++warp) {
        const float decay = tile_decays(warp)[channel];
        kept *= decay;
        // Its fourth root is about the share of the tile's tokens that last.
        if (C.gives_output()) memory = ptx::fma(counts, ptx::rsqrt(ptx::rsqrt(decay)), memory);
      }
      stage_.kept_by_channel()[channel / kPanelSide][channel % kPanelSide] = kept;
      most = ptx::max(most, counts * kept);
    }
    most = ptx::float_from_bits(ptx::largest_in_warp(ptx::bits_of(most)));
    memory = sum_over_lanes<kWarpSize>(memory) * (static_cast<float>(kTileSide) / C.shape.key_dim);
    if (lane_index() != 0) return;
    stage_.vectors().from_start[kChunk - 1] = most;
    stage_.vectors().effects.memory = ptx::min(memory, static_cast<float>(tokens));
  }

  Stage<C> stage_;
  GroupPlace place_;
  float longest_ = 0;  // the lane's largest product of a key with itself, and with another
  float closest_ = 0;
};

}  // namespace lathe::delta
