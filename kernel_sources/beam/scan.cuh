// Summarises the logits. A warp has one segment of one row, in registers.
#pragma once

#include "beam/logits.cuh"

namespace lathe::beam {

// Each lane gets one of the tokens that would send a hypothesis to the pool, or a negative number.
LATHE_INLINE int load_end(const Slots& slots, u32 request, u32 lane, bool prefetches) {
  if (slots.state.data == nullptr || lane >= kMaxEnds) return -1;
  const Slot slot = Slot::of(slots, request);
  if (slot.data == nullptr) return -1;
  if (prefetches && lane == 0) ptx::prefetch_to_l2(slot.data, slot.layout.head_bytes());
  return ptx::load(slot.request()->excluded + lane);
}

template <ScanConfig C>
LATHE_INLINE void scan(const StepParams& p) {
  const u32 lane = ptx::thread_index() % kWarpSize;
  const u32 warp =
      ptx::block_index() * (kScanThreads / kWarpSize) + ptx::thread_index() / kWarpSize;
  const u32 segment = warp % C.segments();
  const u32 request = warp / C.segments() / p.rows;
  const Row row = Row::of(p, request, warp / C.segments() % p.rows);
  const auto first = [&](int run) {
    return segment * C.segment_tokens() + (run * kWarpSize + lane) * kRun;
  };
  // A warp asks L2 for a later one's segment, and the first warps also for their own.
  constexpr u32 kAhead = kPrefetchBytes / (C.segment_tokens() * size_of(C.dtype));
  if (lane == 0 || (lane == 1 && warp < kAhead)) {
    const u32 other = lane == 0 ? warp + kAhead : warp;
    const u32 line = other / C.segments();
    if (line / p.rows < p.requests) {
      prefetch_segment<C>(Row::of(p, line / p.rows, line % p.rows),
                          other % C.segments() * C.segment_tokens());
    }
  }
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (request >= p.requests) return;

  const auto end = static_cast<u32>(load_end(p.slots, request, lane, segment == 0));
  Run<C> runs[C.runs];
#pragma unroll
  for (int run = 0; run < C.runs; ++run) runs[run].load(row, first(run));

  float softmax[C.runs][kRun];
  float ranked[C.runs][kRun];
  float most = lowest();
#pragma unroll
  for (int run = 0; run < C.runs; ++run) {
    runs[run].widen(first(run), softmax[run], ranked[run]);
#pragma unroll
    for (const float value : softmax[run]) most = ptx::max(most, value);
  }
  most = max_over_warp(most);
  const float origin = most == lowest() ? 0 : most;
  float sums[C.runs] = {};
#pragma unroll
  for (int run = 0; run < C.runs; ++run) {
#pragma unroll
    for (const float value : softmax[run]) sums[run] += ptx::exp(value - origin);
    if (run > 0) sums[0] += sums[run];
  }
  const float sum = sum_over_lanes<kWarpSize>(sums[0]);

  float best = most;
  const u32 ends = ptx::ballot(end / C.segment_tokens() == segment);
  if (C.bias == Bias::after || ends != 0) {
#pragma unroll 1
    for (int holder = 0; ends >> holder != 0; ++holder) {
      const u32 token = ptx::shuffle(end, holder);
#pragma unroll
      for (int i = 0; i < C.runs * kRun; ++i) {
        if (token - first(0) == i / kRun * kWarpSize * kRun + i % kRun)
          ranked[i / kRun][i % kRun] = lowest();
      }
    }
    best = lowest();
#pragma unroll
    for (int i = 0; i < C.runs * kRun; ++i) best = ptx::max(best, ranked[i / kRun][i % kRun]);
    best = max_over_warp(best);
  }
  if (lane == 0) ptx::store(p.summaries + warp, {most, sum, best, 0});
}

}  // namespace lathe::beam
