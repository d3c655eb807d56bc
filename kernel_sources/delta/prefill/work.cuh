// The queue of work that a launch's blocks share. A block's first has its own number. Each later
// one goes to whichever block is free first. With no queue, a block has only its first.
#pragma once

#include "common/numbers.cuh"
#include "delta/prefill/segments.cuh"

namespace lathe::delta {

// Some rows of one head's state, through one segment.
template <PrefillConfig C>
struct Work {
  u32 head;
  u32 first_panel;  // of rows
  u32 part;         // a scan's direction, or which of V's columns a summary takes
  Segment segment;

  LATHE_INLINE Work(const PrefillParams& p, u32 number)
      : head(number / C.blocks_per_head() % C.shape.heads()),
        first_panel(number % C.row_blocks() * C.groups),
        part(number % C.blocks_per_head() / C.row_blocks()),
        segment(segment_at(p, number / C.blocks_per_segment())) {}

  LATHE_INLINE static Segment segment_at(const PrefillParams& p, u32 place) {
    if constexpr (C.queued == 0) return whole_sequence(p, static_cast<int>(place));
    return ptx::load(segments_in(p, C.summarises != 0) + place);
  }

  LATHE_INLINE static u32 count(const PrefillParams& p) {
    if constexpr (C.queued == 0) return ptx::block_count();
    return ptx::load(p.schedule->listed + C.summarises) * C.blocks_per_segment();
  }

  // Of the work that this block may get, what passes through the helpers has a number below this.
  LATHE_INLINE static u32 chunked_count(const PrefillParams& p) {
    if constexpr (C.queued == 0) return Work(p, ptx::block_index()).is_chunked() ? count(p) : 0;
    return C.gives_output() ? ptx::load(&p.schedule->chunked) * C.blocks_per_segment() : count(p);
  }

  // One thread calls it.
  LATHE_INLINE static u32 draw(const PrefillParams& p) {
    if constexpr (C.queued == 0) return count(p);
    return ptx::block_count() + ptx::add(p.schedule->drawn + C.summarises, 1);
  }

  // Moves the fields that every chunk needs into uniform registers.
  LATHE_INLINE void make_uniform() {
    segment.sequence = uniform(segment.sequence);
    segment.first = uniform(segment.first);
    segment.length = uniform(segment.length);
    segment.carry = uniform(segment.carry);
  }

  LATHE_INLINE bool is_chunked() const {
    return segment.length > kBriefTokens && segment.carry != kPadding;
  }
  LATHE_INLINE bool goes_backwards() const { return C.scans != 0 ? part != 0 : C.summarises != 0; }
  LATHE_INLINE u32 first_summed() const { return part * C.summed_panels(); }  // panel of V

  // That of the segment `later` ones on.
  LATHE_INLINE Carry<C> carry(const PrefillParams& p, int later = 0) const {
    return {p, static_cast<u32>(segment.carry + later), head, C.scans * part};
  }
};

// In place of the next work's number, while a block stays with the same.
constexpr u32 kSameWork = ~0U;

}  // namespace lathe::delta
