// One warp turns the lengths into a list of segments. Each lane takes a run of sequences.
//
// A sequence that would run long after the rest of the chip has finished is sped up in one of two
// ways. Cutting it into segments makes it about 2.6 times the work. Sharing it, so that two SMs
// take half of each state, makes it 1.6 times the work and saves a fifth of its time.
#pragma once

#include "delta/prefill/segments.cuh"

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

// The sequences' lengths in chunks: this lane's run of them, and totals over all lanes.
class Lengths {
 public:
  LATHE_INLINE explicit Lengths(const Sequences& all)
      : all_(all),
        run_(ceil_div(all.count, kWarpSize)),
        first_(static_cast<int>(ptx::thread_index()) * run_) {}

  template <class Visit>
  LATHE_INLINE void each(const Visit& visit) const {
#pragma unroll 1
    for (int n = first_; n < smaller(first_ + run_, all_.count); ++n) {
      const Span span = span_of(all_, n);
      visit(n, span, ceil_div(span.length, kChunk));
    }
  }

  struct Part {
    i64 total;
    int longest;
    int count;
  };

  template <class Predicate>
  LATHE_INLINE Part part(const Predicate& belongs) const {
    Part own{};
    each([&](int /*n*/, Span /*span*/, int chunks) {
      if (belongs(chunks)) own = {own.total + chunks, larger(own.longest, chunks), own.count + 1};
    });
    const auto plus = [](auto a, auto b) { return a + b; };
    return {over_warp(own.total, plus), over_warp(own.longest, larger<int>),
            over_warp(own.count, plus)};
  }

 private:
  const Sequences& all_;
  int run_;
  int first_;
};

// How many times each sequence is listed. Either none is cut, or none is shared.
template <ScheduleConfig C>
class Division {
 public:
  LATHE_INLINE Division(const PrefillParams& p, const Lengths& lengths)
      : split_limit_(p.split_limit), whole_(lengths.part([](int /*chunks*/) { return true; })) {
    shares_ = p.share_limit > 0 && sharing_pays(lengths, p.share_limit);
    cuts_ = is_long(whole_.longest) && cutting_pays(lengths);
  }

  LATHE_INLINE bool cuts() const { return cuts_; }
  LATHE_INLINE bool is_big(int chunks) const { return 2 * chunks > whole_.longest; }

  LATHE_INLINE int listings(int chunks) const {
    return cuts_ ? segments_if_cut(chunks) : shares_ && outlasts_halves(chunks) ? 2 : 1;
  }

 private:
  static constexpr int kSharedTenths = 8;  // of a sequence's time

  LATHE_INLINE bool outlasts_halves(int chunks) const {
    return 10 * chunks > kSharedTenths * whole_.longest;
  }

  // All halves must start at once, and the others must end about when they do, on the SMs left.
  LATHE_INLINE bool sharing_pays(const Lengths& lengths, int at_once) const {
    constexpr int kStartChunks = 2;  // what starting a block and moving its state cost
    const Lengths::Part shared = lengths.part([&](int chunks) { return outlasts_halves(chunks); });
    const i64 left = at_once - 2 * shared.count;
    const i64 others = whole_.total - shared.total + kStartChunks * (whole_.count - shared.count);
    return left >= 0 && 4 * others <= (3 * left + 1) * (whole_.longest + kStartChunks);
  }

  LATHE_INLINE bool is_long(i64 chunks) const {
    return 2 * chunks * split_limit_ > 3 * whole_.total;
  }

  LATHE_INLINE int segments_if_cut(i64 chunks) const {
    constexpr int kMostSegments = 32;  // of one sequence: the chain takes them one by one
    if (!is_long(chunks)) return 1;
    const i64 most = smaller<i64>(chunks / C.shortest_segment, kMostSegments);
    const i64 count = smaller(chunks * split_limit_ / long_total_, most);
    return count < 3 ? 1 : static_cast<int>(count);
  }

  // Those that stay whole start only after the summaries and the chain.
  LATHE_INLINE bool cutting_pays(const Lengths& lengths) {
    constexpr int kChainChunks = 8;  // what two more launches cost
    long_total_ = lengths.part([&](int chunks) { return is_long(chunks); }).total;
    const i64 uncut =
        lengths.part([&](int chunks) { return segments_if_cut(chunks) == 1; }).longest;
    const i64 work = 16 * long_total_ + 10 * larger(whole_.total, uncut * split_limit_);
    const i64 otherwise = i64{shares_ ? kSharedTenths : 10} * whole_.longest;
    return work < (otherwise - 10 * kChainChunks) * split_limit_;
  }

  int split_limit_;
  Lengths::Part whole_;
  i64 long_total_ = 0;
  bool shares_ = false;
  bool cuts_ = false;
};

template <ScheduleConfig C>
LATHE_INLINE void schedule(const PrefillParams& p) {
  const Sequences& all = p.rule.sequences;
  const Lengths lengths(all);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const Division<C> division(p, lengths);

  int divided = 0;
  int big = 0;
  int small = 0;
  const auto next_place = [&](int listings, int chunks) {
    const bool is_big = listings == 1 && division.is_big(chunks);
    const int place = listings > 1 ? divided : is_big ? big : small;
    divided += listings > 1 ? listings : 0;
    big += is_big ? 1 : 0;
    small += listings == 1 && !is_big ? 1 : 0;
    return place;
  };
  lengths.each(
      [&](int /*n*/, Span /*span*/, int chunks) { next_place(division.listings(chunks), chunks); });
  int listed = 0;
  divided = take_places(divided, listed);
  const int cut_segments = division.cuts() ? listed : 0;
  big = take_places(big, listed);
  small = take_places(small, listed);
  if (ptx::thread_index() == 0) ptx::store(p.schedule, {listed, cut_segments});

  lengths.each([&](int n, Span span, int chunks) {
    const Slots slots = SlotIndices(all, n).resolve(all);
    const int count = division.listings(chunks);
    Segment* place = segments_in(p) + next_place(count, chunks);
    int begin = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int following = division.cuts() ? count - 1 - i : 0;
      const int end = following == 0 ? span.length : chunks * (i + 1) / count * kChunk;
      const int resting = slots.padding ? kAllRest : count > 1 && !division.cuts() ? i : kNoneRests;
      ptx::store(place++, {n, span.first + begin, end - begin, begin, slots.source,
                           following == 0 ? slots.destination : kNoSlot, following, resting});
      begin = following == 0 ? 0 : end;
    }
  });
}

}  // namespace lathe::delta
