// The first of two launches: leaves each split's sums in the workspace.
#pragma once

#include "mhc/worker.cuh"

namespace lathe::mhc {

template <ProjectConfig C>
LATHE_INLINE void project(const Params& p) {
  Worker<C> worker(p);
  ptx::commit_copies();
  for (u32 tile = worker.first; tile < worker.end; tile += kTile) {
    const u32 round = (tile - worker.first) / kTile;
    worker.step(tile, round);
    ptx::sync_block();  // the warps' sums are written
#pragma unroll 1
    for (u32 item = worker.place.thread; item < C.tile_words(); item += C.threads()) {
      if (tile + item % kTile >= worker.end) continue;
      const u64 token = tile + item % kTile - p.first_token;
      ptx::store_word(
          p.partials + (token * C.shape.sum_words() + item / kTile) * C.splits + worker.place.split,
          worker.block_sum(round, item));
    }
  }
  ptx::wait_for_copies<0>();
}

}  // namespace lathe::mhc
