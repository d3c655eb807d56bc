// Which row a thread works on, and which of its columns. See row_layout.h.
#pragma once

#include "common/ptx.cuh"
#include "common/row_layout.h"

namespace lathe {

struct RowIndex {
  u32 token;
  u32 head;
  u32 batch = 0;
};

template <RowLayout L>
LATHE_INLINE RowIndex split_row(u32 row, RowAxes axes) {
  const u32 token = axes.heads == 1 ? row : row / axes.heads;
  const u32 head = row - token * axes.heads;
  if constexpr (L.batched != 0) return {token % axes.tokens, head, token / axes.tokens};
  return {token, head};
}

LATHE_INLINE char* row_address(const RowView& view, RowIndex index) {
  return view.data + index.token * view.token_stride + index.head * view.head_stride +
         index.batch * view.batch_stride;
}

template <RowLayout L>
struct Place {
  static constexpr int kVector = L.vector();
  static constexpr int kSlots = L.slots();
  static constexpr int kEnds = L.ends();
  static constexpr int kRowThreads = L.threads * L.cluster;
  static constexpr int kTileVectors = L.tile_vectors();
  static constexpr bool kPeeled = L.cut == Cut::peeled;
  static constexpr int kLeastCount = L.hidden / kVector - (kPeeled ? 3 : 0);
  static constexpr int kLastTile = (L.tiles() - 1) * kTileVectors;

  int row_in_block;
  int thread;  // among the row's, over the whole cluster
  int first;   // the tile's first vector
  int start;   // the column of vector 0
  int count;   // of whole vectors
  bool live;   // false past the last row: such a thread moves no data but still meets its peers

  static LATHE_INLINE Place of_this_thread() {
    const u32 thread = ptx::thread_index();
    const int row = L.rows == 1 ? 0 : static_cast<int>(thread / L.threads);
    const Place any{row, 0, 0, 0, L.hidden / kVector, true};
    return any.of_row_mate(L.rows == 1 ? thread : thread % L.threads);
  }

  // The place of one of the threads that share this row in this block.
  LATHE_INLINE Place of_row_mate(u32 in_block) const {
    Place mate = *this;
    mate.thread = static_cast<int>(ptx::block_index() % L.cluster * L.threads + in_block);
    return mate;
  }

  // Cuts the vectors so that they are aligned in `row`. A whole vector stays out at each end, so
  // that the aligned words around any vector lie inside the row, at whatever address.
  LATHE_INLINE void peel_for(const char* row) {
    if constexpr (kPeeled) {
      start =
          kVector + static_cast<int>(-reinterpret_cast<u64>(row) % kWordBytes) / size_of(L.dtype);
      count = larger(L.hidden - kVector - start, 0) / kVector;
    }
  }

  LATHE_INLINE Place in_tile(int tile) const {
    Place moved = *this;
    moved.first = tile * kTileVectors;
    return moved;
  }

  static constexpr int width(int item) { return item < L.items ? kVector : kEnds; }

  LATHE_INLINE int vector(int item) const { return first + item * kRowThreads + thread; }

  LATHE_INLINE int column(int item, int element = 0) const {
    if (item < L.items) return start + vector(item) * kVector + element;
    const int end = element * kRowThreads + thread;
    return end < start ? end : end + count * kVector;
  }

  // Whether this element of the item lies inside the row. For most items that is a constant.
  LATHE_INLINE bool holds(int item, int element = 0) const {
    if (item == L.items) return first == 0 && column(item, element) < L.hidden;
    if (kLastTile + (item + 1) * kRowThreads <= kLeastCount) return true;
    return vector(item) < count + (!kPeeled && element < L.hidden % kVector ? 1 : 0);
  }

  LATHE_INLINE bool holds_whole(int item) const { return live && holds(item, kVector - 1); }

  // Whether this is the one thread of its block that prefetches for its row. The first warp
  // has barriers to set up.
  LATHE_INLINE bool prefetches() const {
    return static_cast<u32>(thread) % L.threads == L.threads - 1;
  }

  // Asks L2 for the whole words of this block's share of the first tile of a row of T.
  template <DType T = L.dtype>
  LATHE_INLINE void prefetch(const char* row) const {
    constexpr int kShare =
        smaller(L.hidden / L.cluster, (L.threads * L.items + 2) * kVector) * size_of(T);
    constexpr int kBytes = L.cluster == 1 ? kShare : kShare & -kWordBytes;
    row += ptx::block_index() % L.cluster * kBytes;
    const int skip =
        L.cut == Cut::aligned ? 0 : static_cast<int>(-reinterpret_cast<u64>(row) % kWordBytes);
    if (kBytes - skip >= kWordBytes) ptx::prefetch_to_l2(row + skip, (kBytes - skip) & -kWordBytes);
  }
};

}  // namespace lathe
