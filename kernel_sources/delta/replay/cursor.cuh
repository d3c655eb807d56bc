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

  LATHE_INLINE static RingStep of(const Cursors& cursors, u32 sequence, int slot, int tokens) {
    if (slot == kNoSlot) return {0, 0, false, false};
    const auto read = [&](const IndexView& view, int most) {
      const u32 row = cursors.by_slot != 0 ? slot : sequence;
      return smaller(larger(Index::at(view, row, 0, 0).value(view), 0), most);
    };
    const int count = read(cursors.counts, cursors.rows);
    const int start = read(cursors.starts, cursors.rows - 1);
    const bool forced = is_forced(cursors, sequence);
    const int end = count + tokens;
    // Drafts always get records. Other blocks still read the old ones, so those must stay.
    if (cursors.drafts == 0) return {count, start, true, forced || end >= cursors.length};
    const bool fits = end <= cursors.rows;
    return {count, start, fits, fits && (forced || end > cursors.length)};
  }

  // Of a record below `rows`, counted from the oldest.
  LATHE_INLINE int row(const Cursors& cursors, int record) const {
    return start + record - (start + record >= cursors.rows ? cursors.rows : 0);
  }

 private:
  LATHE_INLINE static bool is_forced(const Cursors& cursors, u32 sequence) {
    const IndexView& flags = cursors.forced;
    if (cursors.forced_bytes == 1)
      return ptx::load(flags.data + u64{sequence} * flags.row_stride) != 0;
    return Index::at(flags, sequence, 0, 0).value(flags) != 0;
  }
};

}  // namespace lathe::delta
