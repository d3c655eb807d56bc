// Finds the schedule's segments and their carries in the workspace.
#pragma once

#include "common/sequences.cuh"
#include "delta/prefill/prefill.h"

namespace lathe::delta {

LATHE_INLINE Segment* segments_in(const PrefillParams& p) {
  return reinterpret_cast<Segment*>(p.schedule + 1);
}

LATHE_INLINE bool is_cut(const Segment& segment) {
  return segment.position + segment.following > 0;
}

// After the chain, the rows of N hold the segment's start.
template <PrefillConfig C>
LATHE_INLINE char* carry_row(const PrefillParams& p, u32 segment, u32 head, u32 row) {
  return p.carries + (u64{segment} * C.shape.heads() + head) * C.carry_bytes() +
         row * C.carry_columns() * 4;
}

// The segments of a cut sequence report here, for each panel of a head's rows. The chain sets it to
// their number. Each takes one off, and adds kNoisySegment if it was. The last has no M, so there
// is room in its carry.
constexpr u32 kNoisySegment = 1 << 16;

template <PrefillConfig C>
LATHE_INLINE u32* tally_of(const PrefillParams& p, u32 last_segment, u32 head, u32 panel) {
  return reinterpret_cast<u32*>(carry_row<C>(p, last_segment, head, C.value_panels() * kChunk)) +
         panel;
}

}  // namespace lathe::delta
