// What a step does to one sequence's ring. The kernels that decode and the one that moves the
// cursors both follow this.
#pragma once

#include "common/sequences.cuh"
#include "delta/replay/ring.h"

namespace lathe::delta {

struct RingStep {
  int count;  // of the records before the step
  int start;  // the row of the oldest
  bool fits;  // or else the step changes nothing
  bool flushes;

  // Of a record below `rows`, counted from the oldest.
  LATHE_INLINE int row(const Cursors& cursors, int record) const {
    return start + record - (start + record >= cursors.rows ? cursors.rows : 0);
  }
};

// A sequence's cursors. Those that need no slot are asked for at once, and the others later.
class CursorIndices {
 public:
  LATHE_INLINE CursorIndices(const Cursors& cursors, u32 sequence) {
    // No branch, so that these loads go together with the caller's. A far column reads nothing.
    const auto column_if = [](bool is_wanted) { return is_wanted ? 0U : ~0U; };
    const IndexView& flags = cursors.forced;
    load(cursors, sequence, column_if(cursors.by_slot == 0));
    forced_ = Index::at(flags, sequence, column_if(cursors.forced_bytes != 1), 0);
    if (cursors.forced_bytes == 1) flag_ = ptx::load(flags.data + u64{sequence} * flags.row_stride);
  }

  LATHE_INLINE RingStep step(const Cursors& cursors, int slot, int tokens) {
    if (slot == kNoSlot) return {0, 0, false, false};
    if (cursors.by_slot != 0) load(cursors, slot, 0);
    const int count = smaller(larger(count_.value(cursors.counts), 0), cursors.rows);
    const int start = smaller(larger(start_.value(cursors.starts), 0), cursors.rows - 1);
    const bool forced = (forced_.low | forced_.high) != 0 || flag_ != 0;
    const int end = count + tokens;
    // Drafts always get records. Other blocks still read the old ones, so those must stay.
    if (cursors.drafts == 0) return {count, start, true, forced || end >= cursors.length};
    const bool fits = end <= cursors.rows;
    return {count, start, fits, fits && (forced || end > cursors.length)};
  }

 private:
  LATHE_INLINE void load(const Cursors& cursors, u32 row, u32 column) {
    count_ = Index::at(cursors.counts, row, column, 0);
    start_ = Index::at(cursors.starts, row, column, 0);
  }

  Index count_{};
  Index start_{};
  Index forced_{};
  char flag_ = 0;
};

}  // namespace lathe::delta
