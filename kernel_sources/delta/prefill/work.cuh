// The queue of work that a launch's blocks share. A block's first has its own number. Each later
// one goes to whichever block is free first.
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
        segment(ptx::load(segments_in(p, C.summarises != 0) + number / C.blocks_per_segment())) {}

  LATHE_INLINE static u32 count(const PrefillParams& p) {
    return ptx::load(p.schedule->listed + C.summarises) * C.blocks_per_segment();
  }

  // The work that passes through the helpers comes first.
  LATHE_INLINE static u32 chunked_count(const PrefillParams& p) {
    return C.gives_output() ? ptx::load(&p.schedule->chunked) * C.blocks_per_segment() : count(p);
  }

  // One thread calls it.
  LATHE_INLINE static u32 draw(const PrefillParams& p) {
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
