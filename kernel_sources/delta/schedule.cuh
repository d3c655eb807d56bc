// One warp turns the lengths into a list of segments. Each lane takes a run of sequences.
//
// Cutting a sequence makes it about 2.6 times the work, so it pays only for those that would
// otherwise run long after the rest of the chip has finished.
#pragma once

#include "delta/segments.cuh"

namespace lathe::delta {

template <class T, class Combine>
LATHE_INLINE T over_warp(T value, const Combine& combine) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2)
    value = combine(value, ptx::shuffle_xor(value, mask));
  return value;
}

// Moves `next` on by all lanes' counts, and returns where this lane's begin.
LATHE_INLINE int take_places(int count, int& next) {
  const int lane = static_cast<int>(ptx::thread_index());
  int up_to = count;
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int before = static_cast<int>(ptx::shuffle(up_to, lane - step));
    up_to += lane >= step ? before : 0;
  }
  const int own = next + up_to - count;
  next += static_cast<int>(ptx::shuffle(up_to, kWarpSize - 1));
  return own;
}

template <ScheduleConfig C>
LATHE_INLINE void schedule(const PrefillParams& p) {
  constexpr int kMostSegments = 32;  // of one sequence: the chain takes them one by one
  constexpr int kChainChunks = 8;    // what two more launches cost
  const Sequences& all = p.rule.sequences;
  const int run = ceil_div(all.count, kWarpSize);
  const int first = static_cast<int>(ptx::thread_index()) * run;
  const auto each = [&](const auto& visit) {
#pragma unroll 1
    for (int n = first; n < smaller(first + run, all.count); ++n) {
      const Span span = span_of(all, n);
      visit(n, span, i64{ceil_div(span.length, kChunk)});
    }
  };
  const auto plus = [](i64 a, i64 b) { return a + b; };
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  i64 total = 0;
  i64 longest = 0;
  each([&](int /*n*/, Span /*span*/, i64 chunks) {
    total += chunks;
    longest = larger(longest, chunks);
  });
  total = over_warp(total, plus);
  longest = over_warp(longest, larger<i64>);

  const auto is_long = [&](i64 chunks) { return 2 * chunks * p.split_limit > 3 * total; };
  i64 long_total = 0;
  each([&](int /*n*/, Span /*span*/, i64 chunks) { long_total += is_long(chunks) ? chunks : 0; });
  long_total = over_warp(long_total, plus);
  const bool cuts = 8 * long_total + 5 * total < 5 * (longest - kChainChunks) * p.split_limit;
  const auto segments_of = [&](i64 chunks) {
    if (!cuts || !is_long(chunks)) return 1;
    const i64 most = smaller<i64>(chunks / C.shortest_segment, kMostSegments);
    const i64 count = smaller(chunks * p.split_limit / long_total, most);
    return count < 3 ? 1 : static_cast<int>(count);
  };

  int cut = 0;
  int big = 0;
  int small = 0;
  const auto next_place = [&](int segments, i64 chunks) {
    const bool is_big = segments == 1 && 2 * chunks > longest;
    const int place = segments > 1 ? cut : is_big ? big : small;
    cut += segments > 1 ? segments : 0;
    big += is_big ? 1 : 0;
    small += segments == 1 && !is_big ? 1 : 0;
    return place;
  };
  each([&](int /*n*/, Span /*span*/, i64 chunks) { next_place(segments_of(chunks), chunks); });
  int listed = 0;
  cut = take_places(cut, listed);
  const int cut_segments = listed;
  big = take_places(big, listed);
  small = take_places(small, listed);
  if (ptx::thread_index() == 0) ptx::store(p.schedule, {listed, cut_segments});

  each([&](int n, Span span, i64 chunks) {
    const Slots slots = SlotIndices(all, n).resolve(all);
    const int count = segments_of(chunks);
    Segment* place = segments_in(p) + next_place(count, chunks);
    int begin = 0;
#pragma unroll 1
    for (int i = 1; i <= count; ++i) {
      const int end = i == count ? span.length : static_cast<int>(chunks) * i / count * kChunk;
      ptx::store(place++, {n, span.first + begin, end - begin, begin, slots.source,
                           i == count ? slots.destination : kNoSlot, count - i, slots.padding});
      begin = end;
    }
  });
}

}  // namespace lathe::delta
