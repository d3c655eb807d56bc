// The products of a chunk with a decay for each channel. From Q, K and the steps it makes T and the
// scores, Q and K decayed from the chunk's start, and K decayed to its end. This is most of such a
// chunk's work, so the groups of state do it, each for its share of the channels.
//
// The decay between two tokens is split where they part when the chunk is halved again and again.
// So each level of halving is one masked product, and no gate can overflow it. A warp takes the
// levels within its 16 tokens from registers, and then meets the earlier warps' tokens.
#pragma once

#include "delta/prefill/channel_steps.cuh"
#include "delta/prefill/inverse.cuh"
#include "delta/prefill/products.cuh"

namespace lathe::delta {

template <PrefillConfig C>
class ChannelProducts {
  static constexpr int kGroups = larger(C.groups, 1);
  static constexpr int kColumnTiles = C.key_panels() * kTiles;
  static constexpr int kOwnTiles = kColumnTiles / kGroups;
  static constexpr bool kHasQueries = !C.sums_values();

 public:
  LATHE_INLINE ChannelProducts(Stage<C> stage, u32 group) : stage_(stage), place_{group} {}

  // Q and K are in fp16, and the steps lie in the place of the lasting K.
  LATHE_INLINE void run(int tokens) {
    multiply_within_tile();
    sync_group(place_.group);
    const int warp = place_.warp;
    if (warp == 3) {
      multiply_by_earlier<3>();
    } else if (warp == 2) {
      multiply_by_earlier<2>();
    } else if (warp == 1) {
      multiply_by_earlier<1>();
    }
    if (kGroups == 2 && place_.group == 1) store_products({{1, 1}});
    sync_groups();
    if (place_.group == 0) {
      if (kGroups == 2) add_stored_products();
      store_products(lower_factors(stage_, warp));
      if (C.gives_output()) note_repeated_keys();
      const Tile diagonal = invert_diagonal<C>(stage_.inverse(), place_, stage_.vectors().beta);
      substitute<C.wgmma != 0>(stage_.inverse(), place_, diagonal);
    }
    if (place_.group == kGroups - 1) {
      decay_to_end();
      if (warp == kTiles - 1) note_whole_decays(tokens);
    }
    Products<C.wgmma != 0>::publish();
    sync_groups();
  }

 private:
  struct TileProducts {
    float keys[8] = {};
    float queries[8] = {};
  };

  // The products of eight keys and of their queries with eight other keys.
  struct Block {
    float sums[4] = {};

    LATHE_INLINE void add(const Tile& k, const Tile& q, int rows, int columns) {
      const u32* keys = k.quarters;
      ptx::multiply_add(sums, {keys[rows], q.quarters[rows], keys[2 + rows], q.quarters[2 + rows]},
                        keys[columns], keys[2 + columns]);
    }
  };

  LATHE_INLINE static void sync_groups() { ptx::sync_on(kHoldersBarrier, kGroups * kGroupThreads); }
  LATHE_INLINE int first_column() const { return static_cast<int>(place_.group) * kOwnTiles; }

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
    for (int i = 0; i < kOwnTiles; ++i) {
      const int column = first_column() + i;
      const RightTile steps =
          (stage_.lasting_k() + column / kTiles)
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

#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4;
      const int e = i % 4;
      const u32 parted = Sums::row(0) ^ Sums::column(e % 2);
      const float value = parted >= 4   ? near[2][half].sums[e]
                          : parted >= 2 ? near[1][half].sums[e]
                          : parted == 1 ? near[0][half].sums[e]
                                        : own[half].sums[e];
      float* tile = e < 2 ? own_.keys : own_.queries;
      tile[6 * half + e % 2] = Sums::column(e % 2) <= Sums::row(0) ? value : 0;
      if (half == 0) tile[2 + e % 2] = across.sums[e];
    }
  }

  // Calls visit(column of tiles, products) for the warp's own tile and those left of it.
  template <class Visit>
  LATHE_INLINE void for_each_tile(const Visit& visit) {
    visit(place_.warp, own_);
#pragma unroll
    for (int tile = 0; tile < kTiles - 1; ++tile) {
      if (tile < place_.warp) visit(tile, earlier_[tile]);
    }
  }

  LATHE_INLINE void store_products(const RowPair& key_factors) {
    const auto put = [&](Panel panel, int tile, const Tile& values) {
      panel.store<Turn::plain, C.wgmma != 0>(place_.warp, tile, values);
    };
    for_each_tile([&](int tile, const TileProducts& products) {
      float lower[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) lower[e] = products.keys[e] * key_factors.for_sum(e);
      put(stage_.inverse(), tile, Tile::round(lower));
      if (kHasQueries) put(stage_.scores(), tile, Tile::round(products.queries));
    });
#pragma unroll
    for (int tile = 1; tile < kTiles; ++tile) {
      if (kHasQueries && tile > place_.warp && place_.group == kGroups - 1)
        put(stage_.scores(), tile, {});
    }
  }

  LATHE_INLINE void add_stored_products() {
    for_each_tile([&](int tile, TileProducts& products) {
      const Tile keys = stage_.inverse().template load<Turn::plain>(place_.warp, tile);
      const Tile queries = stage_.scores().template load<Turn::plain>(place_.warp, tile);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        products.keys[e] += unpack<DType::f16>(keys.quarters, e);
        products.queries[e] += unpack<DType::f16>(queries.quarters, e);
      }
    });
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

  // Q and K go on decaying, back to the chunk's start.
  template <int kWarp>
  LATHE_INLINE void multiply_by_earlier() {
#pragma unroll 2
    for (int i = 0; i < kOwnTiles; ++i) {
      const int column = first_column() + i;
      const Tile own_k = load(stage_.k(), column);
      const Tile own_q = kHasQueries ? load(stage_.q(), column) : Tile{};
      Tile k = own_k;
      Tile q = own_q;
      ColumnDecays between;
#pragma unroll
      for (int tile = kWarp - 1; tile >= 0; --tile) {
        const RightTile earlier = (stage_.lasting_k() + column / kTiles)
                                      .template load_right<Turn::plain>(tile, column % kTiles);
        between.include(tile, column);
        multiply_add(earlier_[tile].keys, k, earlier);
        if (kHasQueries) multiply_add(earlier_[tile].queries, q, earlier);
        k = own_k * between.tile();
        q = own_q * between.tile();
      }
      store(stage_.k(), column, k);
      if (kHasQueries) store(stage_.q(), column, q);
    }
  }

  // Each copy of a key is rounded in its own way here, and later copies do not erase that noise. It
  // even piles up over the segments of a cut sequence, of which each sees only its own.
  LATHE_INLINE void note_repeated_keys() {
    constexpr float kMoreNoise = 8.0F / kChunk;  // for each token of memory
    float longest = 0;
    float closest = 0;
    for_each_tile([&](int tile, const TileProducts& products) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const bool is_own = tile == place_.warp && Sums::row(e) == Sums::column(e);
        longest = ptx::max(longest, is_own ? products.keys[e] : 0);
        closest = ptx::max_size(closest, is_own ? 0 : products.keys[e]);
      }
    });
    longest = largest_in_warp(longest);
    if (!any_in_group(0, closest > 0.99F * longest) || ptx::thread_index() != 0) return;
    stage_.vectors().effects.surviving = 1;
    stage_.vectors().effects.overshoot += kMoreNoise;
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
    const RowPair own = diagonal_of(squares);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!C.gives_output() || Sums::row(0) / 2 != lane_index() % 4) continue;
      stage_.vectors().to_end[place_.warp * kTileSide + Sums::row(2 * half)] =
          own.rows[half] * ptx::rsqrt(ptx::max(own.rows[half], 0x1p-100F));
    }
  }

  LATHE_INLINE void note_whole_decays(int tokens) const {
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
    most = largest_in_warp(most);
    memory = sum_over_lanes<kWarpSize>(memory) * (static_cast<float>(kTileSide) / C.shape.key_dim);
    if (lane_index() != 0) return;
    stage_.vectors().from_start[kChunk - 1] = most;
    stage_.vectors().effects.memory = ptx::min(memory, static_cast<float>(tokens));
  }

  Stage<C> stage_;
  GroupPlace place_;
  TileProducts own_;
  TileProducts earlier_[kTiles - 1];
};

// The groups of state call this for each chunk.
template <PrefillConfig C>
LATHE_INLINE void wait_for_chunk(Stage<C> stage, u32 group, int tokens = kChunk) {
  stage.wait_until_ready();
  if constexpr (C.shape.channel_decay != 0 && C.prepared == 0)
    ChannelProducts<C>(stage, group).run(tokens);
}

}  // namespace lathe::delta
