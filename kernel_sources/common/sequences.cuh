// Reads a sequence's place from indices that nobody has checked, so every value is clamped.
#pragma once

#include "common/ptx.cuh"
#include "common/sequences.h"

namespace lathe {

constexpr int kNoSlot = -1;

// Reading and using it are two steps, so that several reads can be in flight.
struct Index {
  u32 low;
  u32 high;  // the same word again for int32

  LATHE_INLINE static Index at(const IndexView& view, u32 row, u32 column, int otherwise) {
    if (column >= view.columns)
      return {static_cast<u32>(otherwise), static_cast<u32>(otherwise >> 31)};
    const char* address = view.data + u64{row} * view.row_stride + u64{column} * view.column_stride;
    return {ptx::load(reinterpret_cast<const u32*>(address)),
            ptx::load(reinterpret_cast<const u32*>(address + view.high_offset))};
  }

  // Saturates.
  LATHE_INLINE int value(const IndexView& view) const {
    constexpr int kLargest = 0x7fffffff;
    const int narrow = static_cast<int>(low);
    if (view.high_offset == 0 || static_cast<int>(high) == narrow >> 31) return narrow;
    return static_cast<int>(high) < 0 ? -1 : kLargest;
  }
};

LATHE_INLINE int token_at(const Sequences& all, Index bound) {
  return smaller(larger(bound.value(all.cu_seqlens), 0), all.tokens);
}

// Where sequence n of cu_seqlens starts.
LATHE_INLINE int start_of(const Sequences& all, u32 n) {
  return token_at(all, Index::at(all.cu_seqlens, n, 0, 0));
}

// The last n from `first` up to `past` for which holds(n), by bisection; `first` if there is none.
template <class Holds>
LATHE_INLINE int last_that(int first, int past, const Holds& holds) {
  while (past - first > 1) {
    const int middle = first + (past - first) / 2;
    const bool reached = holds(middle);
    first = reached ? middle : first;
    past = reached ? past : middle;
  }
  return first;
}

LATHE_INLINE Index slot_index(const IndexView& view, u32 n, u32 column) {
  return Index::at(view, n, column, view.columns == 0 ? static_cast<int>(n) : kNoSlot);
}

LATHE_INLINE int valid_slot(const Sequences& all, const IndexView& view, Index index) {
  const int slot = index.value(view);
  return slot >= all.first_slot && slot < all.slots ? slot : kNoSlot;
}

LATHE_INLINE int valid_destination(const Sequences& all, Index index) {
  const int slot = index.value(all.write_indices);
  return slot >= all.first_slot && slot < all.destination_slots ? slot : kNoSlot;
}

// The slot for the state after this token of sequence n, where one is stored for each.
LATHE_INLINE int slot_after(const Sequences& all, u32 n, u32 token) {
  return valid_destination(all, slot_index(all.write_indices, n, token));
}

// The slot that sequence n is likely to start from, if there is such a sequence. It may be asked
// before the wait for the prior grid.
LATHE_INLINE int guess_source(const Sequences& all, u32 n) {
  const IndexView& view = all.indices;
  if (n >= static_cast<u32>(all.count) || all.source.data == nullptr || view.columns > 1)
    return kNoSlot;
  if (view.columns == 0) return static_cast<int>(n);
  const int slot = ptx::peek(reinterpret_cast<const int*>(view.data + u64{n} * view.row_stride));
  return slot >= all.first_slot && slot < all.slots ? slot : kNoSlot;
}

LATHE_INLINE int checkpoint_offset(const Checkpoints& points, u32 n) {
  return Index::at(points.offsets, n, 0, 0).value(points.offsets);
}

// The slot for the state after this many tokens of sequence n, if that is a checkpoint.
LATHE_INLINE int checkpoint_after(const Checkpoints& points, const Sequences& all, u32 n,
                                  u32 tokens) {
  if (points.interval == 0 || tokens % points.interval != 0) return kNoSlot;
  // Both forms share their loads, since prefill has no register for a second path.
  const bool has_offsets = points.offsets.columns != 0;
  const IndexView& bounds = has_offsets ? points.offsets : points.starts;
  const int bound = Index::at(bounds, n, 0, 0).value(bounds);
  const int end = Index::at(points.starts, n + 1, 0, 0).value(points.starts);
  const i64 row = has_offsets ? n : i64{bound} + tokens / points.interval - 1;
  const bool is_elsewhere = has_offsets ? bound != static_cast<int>(tokens)
                                        : bound < 0 || row >= smaller(end, points.rows);
  if (is_elsewhere) return kNoSlot;
  if (points.indices.columns == 0) return static_cast<int>(row);
  return valid_slot(all, points.indices, slot_index(points.indices, row, 0));
}

struct Span {
  int first;  // token
  int length;
};

LATHE_INLINE Span span_of(const Sequences& all, u32 n) {
  if (all.cu_seqlens.columns == 0) return {0, all.tokens};
  const Index begin = Index::at(all.cu_seqlens, n, 0, 0);
  const Index end = Index::at(all.cu_seqlens, n + 1, 0, 0);
  const int first = token_at(all, begin);
  return {first, larger(token_at(all, end) - first, 0)};
}

LATHE_INLINE bool is_prompt(const Prompts& prompts, u32 n, Span span) {
  const IndexView& flags = prompts.flags;
  if (flags.columns == 0) return span.length >= prompts.least_length;
  return ptx::load(flags.data + u64{n} * flags.row_stride) != 0;
}

struct Slots {
  int draft;        // the column of indices that it starts from
  int source;       // kNoSlot: it starts from zero
  int destination;  // of the final state, or kNoSlot
  bool padding;
};

// A sequence's indices as they were read.
class SlotIndices {
 public:
  LATHE_INLINE SlotIndices(const Sequences& all, u32 n) : n_(n) {
    if (all.accepted.columns != 0) {
      draft_ = larger(Index::at(all.accepted, n, 0, 0).value(all.accepted), 1) - 1;
    }
    // A default that is no constant would wait for the load that it stands in for.
    from_ = Index::at(all.indices, n, draft_, kNoSlot);
    to_ = Index::at(all.write_indices, n, 0, kNoSlot);
    const IndexView& flags = all.has_initial_state;
    if (flags.columns != 0) continues_ = ptx::load(flags.data + u64{n} * flags.row_stride);
  }

  LATHE_INLINE Slots resolve(const Sequences& all) const {
    const int source = valid_slot(all, all.indices, or_own(all.indices, from_));
    const int destination = valid_destination(all, or_own(all.write_indices, to_));
    const bool padding = source == kNoSlot && (continues_ != 0 || destination == kNoSlot);
    const bool stores = !padding && all.per_token == 0 && all.destination.data != nullptr;
    return {draft_, continues_ != 0 && all.source.data != nullptr ? source : kNoSlot,
            stores ? destination : kNoSlot, padding};
  }

 private:
  LATHE_INLINE Index or_own(const IndexView& view, Index index) const {
    return view.columns == 0 ? Index{n_, 0} : index;
  }

  u32 n_;
  int draft_ = 0;
  Index from_;
  Index to_;
  char continues_ = 1;
};

}  // namespace lathe
