// How the gradients of q, k and v leave the gradient kernel.
#pragma once

#include "common/packed.cuh"
#include "delta/backward/room.cuh"

namespace lathe::delta {

// Sums a gradient over the heads of a family in fp32. Each thread keeps its own numbers, in shared
// memory or else in L2. `slot` counts in panels.
template <BackwardConfig B, bool kOfKeys>
LATHE_INLINE void add_to_family(const BackwardParams& p, Sums& sums, u32 slot, u32 member) {
  constexpr bool kIsNear = kOfKeys && B.totals != 0;
  char* all = kIsNear ? ptx::shared_memory() + B.totals_offset()
                      : p.totals + u64{ptx::block_index()} * B.totals_bytes();
  Word* own = reinterpret_cast<Word*>(all + slot * 2 * kPanelBytes) +
              ptx::hidden(ptx::thread_index()) % kGroupThreads;
  if (member > 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Word earlier =
          kIsNear ? own[i * kGroupThreads] : ptx::load_word(own + i * kGroupThreads);
#pragma unroll
      for (int e = 0; e < 4; ++e) sums.values[4 * i + e] += unpack<DType::f32>(earlier.part, e);
    }
  }
  if (member + 1 == B.family()) return;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Word word = pack<DType::f32>(sums.values + 4 * i);
    if constexpr (kIsNear) {
      own[i * kGroupThreads] = word;
    } else {
      ptx::store_word(own + i * kGroupThreads, word);
    }
  }
}

// Stores the warp's rows of a panel. Neighbouring lanes swap halves, so that each row of a tile
// goes as one sector.
template <DType T, int kColumns>
LATHE_INLINE void store_rows(const TokenView& view, const Chunk& chunk, u32 head, u32 panel,
                             const Sums& sums) {
  const u32 lane = ptx::hidden(lane_index());
  const bool is_odd = lane % 2 != 0;
  const int row = static_cast<int>(warp_in_group() * kTileSide + lane / 4);
  const int column = static_cast<int>(panel * kPanelSide + lane % 2 * 8 + (lane & 2) * 2);
  Tile tiles[kTiles];
  round_tiles<T>(tiles, [&](int i) { return sums.values[i]; });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    char* first = view.at(chunk.sequence(), chunk.first + row + 8 * half, head) + 2 * column;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const u32 left = tiles[i].quarters[half];
      const u32 right = tiles[i].quarters[2 + half];
      const u32 other = ptx::shuffle_xor(is_odd ? left : right, 1);
      const Packed<T, 4> four{{is_odd ? other : left, is_odd ? right : other}};
      four.store(first + 2 * kTileSide * i,
                 row + 8 * half < chunk.left && column + kTileSide * i < kColumns);
    }
  }
}

}  // namespace lathe::delta
