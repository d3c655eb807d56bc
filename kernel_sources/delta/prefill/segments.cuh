// Finds a call's segments, and their carries in the workspace.
#pragma once

#include "common/sequences.cuh"
#include "delta/prefill/prefill.h"

namespace lathe::delta {

LATHE_INLINE Segment whole_sequence(const PrefillParams& p, int n) {
  const Sequences& all = p.rule.sequences;
  const SlotIndices indices(all, n);
  const Span span = span_of(all, n);
  const Slots slots = indices.resolve(all);
  const int carry = !slots.padding && is_prompt(p.prompts, n, span) ? kUncut : kPadding;
  return {n, span.first, span.length, 0, slots.source, slots.destination, carry, 0, 0};
}

LATHE_INLINE Segment* cut_sequences_in(const PrefillParams& p) {
  return reinterpret_cast<Segment*>(p.schedule + 1);
}

LATHE_INLINE Segment* segments_in(const PrefillParams& p, bool to_summarise) {
  return cut_sequences_in(p) + (to_summarise ? 1 : 2) * p.cutting.limit;
}

// What a segment does to one head's state. After the chain, the rows of N hold the segment's start.
template <PrefillConfig C>
class Carry {
 public:
  LATHE_INLINE Carry(const PrefillParams& p, u32 number, u32 head, u32 direction = 0)
      : start_(p.carries + ((u64{number} * C.directions() + direction) * C.shape.heads() + head) *
                               C.carry_bytes()) {}

  LATHE_INLINE char* row(u32 index) const { return start_ + index * C.carry_columns() * 4; }

  // The lane's part of a tile of the transposed M.
  LATHE_INLINE char* tile(u32 row, int column) const {
    const u32 first = row * (C.carry_columns() / 16) * kWarpSize + ptx::thread_index() % kWarpSize;
    return start_ + first * kWordBytes + (C.carry_tiles_offset() + column * kWarpSize * kWordBytes);
  }

  LATHE_INLINE float* scales() const {
    return reinterpret_cast<float*>(start_ + C.carry_scales_offset());
  }

  // The last segment has no M, so there is room in its carry for the whole sequence's tally.
  LATHE_INLINE u32* tally(u32 panel) const { return reinterpret_cast<u32*>(scales()) + panel; }

 private:
  char* start_;
};

// The segments of a cut sequence report to a tally for each panel of a head's rows. The chain sets
// it to their number. Each takes one off, and adds this if it was noisy.
constexpr u32 kNoisySegment = 1 << 16;

}  // namespace lathe::delta
