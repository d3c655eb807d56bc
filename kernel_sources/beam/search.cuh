// From the segments' summaries to a request's best tokens.
#pragma once

#include "beam/logits.cuh"
#include "beam/select.cuh"

namespace lathe::beam {

// Its two parts stay apart, so that large logits cost no precision.
struct Normaliser {
  float most;
  float log_sum;  // NaN if the row has a NaN or +inf, and -inf if it has only -inf

  LATHE_INLINE float log_prob(float value) const { return value - most - log_sum; }
};

// One warp calls it.
template <ScanConfig C>
LATHE_INLINE Normaliser normaliser_of(const Summary* row) {
  constexpr int kBatch = smaller(ceil_div(C.segments(), kWarpSize), 8);
  float most = lowest();
  float sum = 0;
#pragma unroll 1
  for (u32 first = 0; first < C.segments(); first += kBatch * kWarpSize) {
    Summary batch[kBatch];
    float next = most;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const u32 segment = first + i * kWarpSize + ptx::thread_index() % kWarpSize;
      batch[i] = segment < C.segments() ? ptx::load(row + segment) : Summary{lowest(), 0, 0, 0};
    }
#pragma unroll
    for (const Summary& summary : batch) next = ptx::max(next, summary.most);
    next = max_over_warp(next);
    const float origin = next == lowest() ? 0 : next;
    sum *= ptx::exp(most - origin);
#pragma unroll
    for (const Summary& summary : batch)
      sum = ptx::fma(summary.sum, ptx::exp(summary.most - origin), sum);
    most = next;
  }
  return {most, ptx::log(sum_over_lanes<kWarpSize>(sum))};
}

// Offers the tokens of a run that may reach the floor. Returns false once `visit` has.
template <class Scorer, class Judge, class Key, class Visit>
LATHE_INLINE bool visit_run(const float (&values)[kRun], u32 beam, u32 first, const Scorer& score,
                            const Judge& judge, const Key& floor, const Visit& visit) {
  float most = values[0];
#pragma unroll
  for (const float value : values) most = ptx::max(most, value);
  if (!floor.admits(score(most)) || floor.beats(Key::of(score(most), beam, most, first)))
    return true;
  u32 admitted = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) admitted |= floor.admits(score(values[i])) ? 1U << i : 0;
#pragma unroll 1
  for (; admitted != 0; admitted &= admitted - 1) {
    const u32 at = ptx::count_ones(~admitted & (admitted - 1));
    float value = values[0];
#pragma unroll
    for (u32 i = 1; i < kRun; ++i) {
      if (i == at) value = values[i];
    }
    if (!judge.excludes(first + at) && !visit(Key::of(score(value), beam, value, first + at)))
      return false;
  }
  return true;
}

// Leaves them in the selector's second list, and returns how many there are. The `judge` has
// scorer(beam), a function that must not fall as the value rises, and excludes(token). Between two
// barriers, on_floor(key) is told a key that k tokens reach, or else an empty one.
template <SearchConfig C, class Judge, class OnFloor>
LATHE_INLINE u32 search(KeySelector<C>& selector, const StepParams& p, u32 request, u32 beams,
                        const Judge& judge, const OnFloor& on_floor) {
  using Key = KeyOf<C>;
  constexpr ScanConfig kScan = C.scan;
  const u32 thread = ptx::thread_index();
  const auto row_of = [&](u32 beam) { return p.rows == 1 ? 0 : beam; };
  const Summary* summaries = p.summaries + u64{request} * p.rows * kScan.segments();

  // A segment's key has its last token, and so is a floor for its best one.
  const auto segments = [&](const Key& floor, const auto& visit) {
#pragma unroll 1
    for (u32 i = thread; i < beams * kScan.segments(); i += C.threads) {
      const u32 beam = i / kScan.segments();
      const u32 segment = i % kScan.segments();
      const float value = ptx::load(&summaries[p.rows == 1 ? segment : i].best);
      const float score = judge.scorer(beam)(value);
      const u32 last = (segment + 1) * kScan.segment_tokens() - 1;
      if (floor.admits(score) && !visit(Key::of(score, beam, value, last))) return;
    }
  };
  const Key* chosen = selector.list(0);
  const u32 count = selector.select(segments, {}, false, selector.list(0));
  Key reached;
  if (count == C.k) reached = chosen[C.k - 1];
  on_floor(reached);

  const auto first_of = [](const Key& segment) {
    return segment.token() + 1 - C.scan.segment_tokens();
  };
  // One pass of the block takes only the first segments. The others come to L2 meanwhile.
  if (C.k * kScan.segment_runs() > C.threads && thread < count) {
    prefetch_segment<kScan>(Row::of(p, request, row_of(chosen[thread].parent())),
                            first_of(chosen[thread]));
  }
  const auto tokens = [&](const Key& floor, const auto& visit) {
#pragma unroll 1
    for (u32 i = thread; i < count * kScan.segment_runs(); i += C.threads) {
      Key ceiling = chosen[i / kScan.segment_runs()];
      const u32 beam = ceiling.parent();
      const u32 first = first_of(ceiling) + i % kScan.segment_runs() * kRun;
      ceiling.rest += ceiling.token() - first;
      if (floor.beats(ceiling)) return;
      Run<kScan> run;
      run.load(Row::of(p, request, row_of(beam)), first);
      const auto score = judge.scorer(beam);
      float unused[kRun];
      float values[kRun];
      run.widen(first, unused, values);
      if (!visit_run(values, beam, first, score, judge, floor, visit)) return;
    }
  };
  return selector.select(tokens, reached, count == C.k, selector.list(1));
}

}  // namespace lathe::beam
