// Adds up partial gradients in a fixed order. Each job has a run of the blocks.
#pragma once

#include "common/packed.cuh"
#include "mhc/backward/backward.h"

namespace lathe::mhc {

template <SumsConfig C>
LATHE_INLINE void add_up(const BackwardParams& p) {
  u32 block = ptx::block_index();
  const SumJob* job = p.jobs;
  for (; block >= job->blocks(); ++job) block -= job->blocks();
  const u32 lane = ptx::thread_index() % job->lanes;
  const u32 index = block * (SumJob::kThreads / job->lanes) + ptx::thread_index() / job->lanes;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (index >= job->count) return;

  const float* terms = job->terms + u64{index / job->run} * job->run_stride + index % job->run;
  float sum = 0;
#pragma unroll 1
  for (u32 first = lane; first < job->parts; first += C.in_flight * job->lanes) {
    float loaded[C.in_flight];
#pragma unroll
    for (u32 i = 0; i < C.in_flight; ++i) {
      const u32 part = first + i * job->lanes;
      loaded[i] = part < job->parts ? ptx::load(terms + part * job->part_stride) : 0;
    }
#pragma unroll
    for (const float term : loaded) sum += term;
  }
  if (job->lanes > 1) sum = sum_over_lanes<kWarpSize>(sum);
  if (lane == 0) store_as(job->dtype, job->sums + u64{index} * size_of(job->dtype), sum);
}

}  // namespace lathe::mhc
