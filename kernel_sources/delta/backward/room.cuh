// The gradient kernel's shared memory, and a thread's place in its block.
#pragma once

#include "delta/backward/places.cuh"
#include "delta/prefill/rows.cuh"

namespace lathe::delta {

// 64 columns of V and of the outputs' gradient, with those rows of the two snapshots.
struct ValueStage {
  Panel values;   // then B X, and then U
  Panel outputs;  // then G
  PanelByWords state;
  PanelByWords gradient;
};

// One head of one chunk. Past the block's last, the chunk has no tokens.
struct alignas(kWordBytes) Task {
  Chunk chunk;
  u32 member;  // of the key head's family
  u32 number;  // counts chunks and key heads
};

// Both groups have all 64 tokens as rows, and each has one panel of the keys' columns.
template <BackwardConfig B>
struct Room {
  static constexpr PrefillConfig kChunked = B.chunk();
  static constexpr int kKeyPanels = kChunked.key_panels();
  static constexpr bool kByChannel = B.shape.channel_decay != 0;
  using Multiplier = Products<B.wgmma != 0>;

  static constexpr u32 kTasks = 3;  // warps may still read the one before

  struct Vectors {
    TokenVector norms[2];  // the factors that normalised k and q
    TokenVector dbeta[2];  // each group's share
    TokenVector beta_slopes;
    Exponents exponents[2];  // of each stage
    Task tasks[kTasks];
    u64 meeting;
    u64 loads[2];  // on which the copy engine counts the bytes of even and odd turns
  };

  GroupPlace place{uniform(ptx::thread_index() / kGroupThreads)};

  LATHE_INLINE static Stage<kChunked> chunk() { return {}; }
  LATHE_INLINE static Vectors& vectors() {
    static_assert(sizeof(Vectors) == B.kVectorsBytes);
    return *reinterpret_cast<Vectors*>(ptx::shared_memory() + B.vectors_offset());
  }
  // With one decay for a head, its two slopes take the place of the channels' decays.
  LATHE_INLINE static TokenVector* decay_slopes() { return chunk().kept_by_channel(); }

  // K and Q with no decay, and then any steps of the channels.
  LATHE_INLINE static Panel k() {
    if (B.takes_keys_late()) return chunk().q();
    return kByChannel ? Panel{B.panels_offset()} : chunk().k();
  }
  LATHE_INLINE static Panel q() {
    return B.takes_keys_late() ? Panel{B.panels_offset()} : k() + kKeyPanels;
  }
  LATHE_INLINE static Panel keys(u32 which) {
    return {k().offset + which * (q().offset - k().offset)};
  }
  LATHE_INLINE static Panel steps() {
    return B.takes_keys_late() ? chunk().values(1) : q() + kKeyPanels;
  }

  LATHE_INLINE static ValueStage stage(u32 turn) {
    const PanelByWords first = PanelByWords{B.panels_offset()} + B.plain_panels();
    if (B.borrows_queries())
      return {chunk().values(0), chunk().values(1), {chunk().q().offset}, first};
    if (B.stages == 1 || turn % 2 == 0)
      return {chunk().values(0), chunk().values(1), first, first + kKeyPanels};
    const PanelByWords second = first + 2 * kKeyPanels;
    return {{second.offset}, {(second + 1).offset}, second + 2, second + (2 + kKeyPanels)};
  }

  // With narrow keys, the second group repeats the first one's work, and its results are dropped.
  LATHE_INLINE u32 own_panel() const { return kKeyPanels == 1 ? 0 : place.group; }
  LATHE_INLINE bool has_columns() const { return place.group < kKeyPanels; }

  // The warp's rows of a panel, or of its transpose.
  template <Turn kTurn = Turn::plain>
  LATHE_INLINE void load(Tile (&tiles)[kTiles], Panel from) const {
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      tiles[i] =
          kTurn == Turn::plain ? from.load<kTurn>(place.warp, i) : from.load<kTurn>(i, place.warp);
  }

  LATHE_INLINE void store(Panel to, const Tile (&tiles)[kTiles]) const {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) to.store<Turn::plain, B.wgmma != 0>(place.warp, i, tiles[i]);
  }

  template <DType T = DType::f16, class Value>
  LATHE_INLINE void store_rounded(Panel to, const Value& value) const {
    Tile tiles[kTiles];
    round_tiles<T>(tiles, value);
    store(to, tiles);
  }

  // Waits for the whole block. With sync_block in its place, racecheck reports races across it.
  LATHE_INLINE static void sync_groups() { ptx::meet_at(&vectors().meeting); }

  LATHE_INLINE void publish_to_group() const {
    Multiplier::publish();
    sync_group(place.group);
  }

  // Starts sums = a b, with whatever the sums held if `adds`.
  template <Turn kTurn = Turn::transposed, DType T = DType::f16>
  LATHE_INLINE static void multiply(Sums& sums, Tile (&a)[kTiles], Panel b, bool adds) {
    if (adds) {
      Multiplier::begin(a, sums);
    } else {
      Multiplier::begin(a);
    }
    Multiplier::template start<kTurn, T>(sums, a, b, adds);
    Multiplier::commit();
  }

  LATHE_INLINE u32 row(int i) const { return place.warp * kTileSide + Sums::row(i); }
  LATHE_INLINE RowPair rows_of(const TokenVector& vector) const {
    return RowPair::of(vector, place.warp);
  }

  // Adds the lanes' shares of each row up.
  LATHE_INLINE void put_row_sums(TokenVector& to, const RowPair& shares) const {
    const RowPair sums = shares.over_row();
    if (lane_index() % 4 < 2)
      to[row(2 * (lane_index() % 2))] = lane_index() % 2 == 0 ? sums.rows[0] : sums.rows[1];
  }
};

template <DType T = DType::f16>
LATHE_INLINE float element(const Tile (&tiles)[kTiles], int i) {
  return unpack<T>(tiles[i / 8].quarters, i % 8);
}

// The lane's shares of each row's dot product.
template <DType T = DType::f16, class Value>
LATHE_INLINE RowPair row_products(const Tile (&tiles)[kTiles], const Value& value) {
  RowPair sums{};
#pragma unroll
  for (int i = 0; i < 32; ++i)
    sums.rows[Sums::half(i)] = ptx::fma(element<T>(tiles, i), value(i), sums.for_sum(i));
  return sums;
}

}  // namespace lathe::delta
