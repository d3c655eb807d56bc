// Moves the cursors past a step, once for all layers. A thread has one sequence.
#pragma once

#include "common/packed.cuh"
#include "delta/replay/cursor.cuh"

namespace lathe::delta {

LATHE_INLINE void store_cursor(const IndexView& view, u32 row, int value) {
  if (view.columns == 0) return;
  char* address = const_cast<char*>(view.data) + u64{row} * view.row_stride;
  // A cursor is not negative, so an int64's upper word is zero.
  ptx::store(reinterpret_cast<u32*>(address + view.high_offset), 0U);
  ptx::store(reinterpret_cast<u32*>(address), static_cast<u32>(value));
}

template <AdvanceConfig C>
LATHE_INLINE void advance(const AdvanceParams& p) {
  const Sequences& all = p.sequences;
  const Cursors& cursors = p.cursors;
  const u32 n = ptx::block_index() * C.threads + ptx::thread_index();
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (n >= static_cast<u32>(all.count)) return;

  const int slot = valid_slot(all, all.indices, slot_index(all.indices, n, 0));
  const int tokens = span_of(all, n).length;
  const RingStep step = CursorIndices(cursors, n).step(cursors, slot, tokens);
  if (!step.fits) return;
  if (cursors.drafts == 0)
    return store_cursor(cursors.counts, slot, step.flushes ? 0 : step.count + tokens);
  const int accepted =
      smaller(larger(Index::at(all.accepted, n, 0, 0).value(all.accepted), 0), tokens);
  store_cursor(cursors.counts, slot, (step.flushes ? 0 : step.count) + accepted);
  if (step.flushes) store_cursor(cursors.starts, slot, step.row(cursors, step.count));
}

}  // namespace lathe::delta
