// One block turns the lengths into a queue of segments, the longest first.
//
// A sequence that would run long after the rest of the chip has finished is cut. Its last segment
// needs no summary, so that is a whole share of the work. The others are smaller, to fill the gaps.
// Segments of about one length come in any order, which changes no result.
#pragma once

#include "delta/prefill/segments.cuh"

namespace lathe::delta {

template <ScheduleConfig C>
class Scheduler {
 public:
  LATHE_INLINE explicit Scheduler(const PrefillParams& p) : p_(p) {}

  LATHE_INLINE void run() {
    if (p_.cutting.limit > 0) choose_cuts();
    shared().places[thread()] = 0;
    if (thread() == 0) shared().schedule = {};
    ptx::sync_block();
    for_each_sequence([&](const Segment& whole) {
      for_each_segment(whole, [&](const Segment& segment) { take_place(segment); });
    });
    ptx::sync_block();
    place_ranks();
    ptx::sync_block();
    for_each_sequence([&](const Segment& whole) { list(whole); });
    ptx::sync_block();
    if (thread() == 0) ptx::store(p_.schedule, shared().schedule);
  }

  // Calls visit(sequence, chunks) with the part of each sequence that run() has summarised. Any
  // block may call it, and each gets the same order. `visit` may use all shared memory.
  template <class Visit>
  LATHE_INLINE void for_each_front(const Visit& visit) {
    choose_cuts();
    if (last_ == kLongest) return;
#pragma unroll 1
    for (int n = p_.rule.sequences.count; (n = last_cut_before(n)) >= 0;) {
      const Segment whole = sequence(n);
      ptx::sync_block();  // the survey is read
      visit(whole, front_of(chunks_of(whole)));
    }
  }

 private:
  static constexpr u32 kLongest = 1U << 31;
  static constexpr int kWarps = C.kThreads / kWarpSize;
  static constexpr u32 kBriefRank = C.kThreads - 1;

  struct Shared {
    Schedule schedule;
    u32 places[C.kThreads];  // for each rank, its count and then its next place
    u32 of_warps[kWarps][2];
  };

  // The sum of one number and the largest of another, over all sequences.
  struct Survey {
    u32 sum;
    u32 largest;
  };

  LATHE_INLINE static u32 thread() { return ptx::thread_index(); }
  LATHE_INLINE static Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

  LATHE_INLINE Segment sequence(int n) const {
    if (n >= p_.rule.sequences.count) return {};
    return whole_sequence(p_, n);
  }

  // Most batches have no more sequences than the block has threads, and are read only once.
  template <class Visit>
  LATHE_INLINE void for_each_sequence(const Visit& visit) const {
    Segment whole = own_;
    for (int n = static_cast<int>(thread()); n < p_.rule.sequences.count;) {
      visit(whole);
      n += C.kThreads;
      if (n < p_.rule.sequences.count) [[unlikely]]
        whole = sequence(n);
    }
  }

  // None for a segment that goes token by token. A scan takes even an empty one as a chunk.
  LATHE_INLINE u32 chunks_of(const Segment& segment) const {
    const bool is_brief = segment.length <= kBriefTokens || segment.carry == kPadding;
    return is_brief && p_.scans == 0 ? 0 : ceil_div<u32>(larger(segment.length, 1), kChunk);
  }

  template <class Measure>
  LATHE_INLINE Survey survey(const Measure& measure) const {
    Survey own{};
    for_each_sequence([&](const Segment& whole) {
      const Survey one = measure(whole.sequence, chunks_of(whole));
      own = {own.sum + one.sum, larger(own.largest, one.largest)};
    });
    own = {ptx::sum_in_warp(own.sum), ptx::largest_in_warp(own.largest)};
    ptx::sync_block();  // the last survey is read
    if (thread() % kWarpSize == 0) {
      shared().of_warps[thread() / kWarpSize][0] = own.sum;
      shared().of_warps[thread() / kWarpSize][1] = own.largest;
    }
    ptx::sync_block();
    Survey all{};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      all = {all.sum + shared().of_warps[warp][0], larger(all.largest, shared().of_warps[warp][1])};
    return all;
  }

  // The chunks before a sequence's last segment, and how many segments they make.
  LATHE_INLINE u32 front_of(u32 chunks) const {
    return chunks >= last_ + C.shortest_segment ? chunks - last_ : 0;
  }
  LATHE_INLINE u32 pieces_of(u32 chunks) const {
    return front_of(chunks) == 0 ? 0 : ceil_div(front_of(chunks), piece_);
  }

  // -1 if there is none.
  LATHE_INLINE int last_cut_before(int end) const {
    const auto past_cut = [&](int n, u32 chunks) {
      return Survey{0, n < end && front_of(chunks) > 0 ? n + 1U : 0};
    };
    return static_cast<int>(survey(past_cut).largest) - 1;
  }

  // Times are in chunks. Moving a state in and out takes about one.
  LATHE_INLINE void choose_cuts() {
    constexpr u32 kMostShares = 32;  // of one sequence: the chain takes its segments one by one
    constexpr u32 kChainTime = 3;
    const Cutting& cutting = p_.cutting;
    const auto [work, longest] = survey([](int /*n*/, u32 chunks) {
      return Survey{larger(chunks, 1U) + 1, chunks};
    });
    if (u64{longest} * cutting.at_once <= work) return;
    const u32 share = larger(ceil_div<u32>(work, cutting.at_once), ceil_div(longest, kMostShares));
    last_ = larger<u32>(share, C.shortest_segment);
    if (front_of(longest) == 0) return;
    const u32 fronts = survey([&](int /*n*/, u32 chunks) {
                         return Survey{front_of(chunks), 0};
                       }).sum;
    if (u64{front_of(longest) - kChainTime} * cutting.at_once <= u64{fronts} * cutting.cost / 4) {
      last_ = kLongest;
      return;
    }
    // All wait for the summaries, which should therefore keep at least half of the chip busy.
    piece_ =
        smaller(ceil_div<u32>(last_, cutting.pieces), ceil_div<u32>(2 * fronts, cutting.at_once));
    piece_ = larger<u32>(piece_, C.shortest_segment);
    const auto carries = [&](int /*n*/, u32 chunks) {
      return Survey{front_of(chunks) == 0 ? 0 : pieces_of(chunks) + 1, 0};
    };
    while (survey(carries).sum > static_cast<u32>(cutting.limit)) {
      piece_ += piece_ / 4;
      last_ = larger(last_, piece_);
    }
  }

  template <class Visit>
  LATHE_INLINE void for_each_segment(const Segment& whole, const Visit& visit) const {
    const u32 front = front_of(chunks_of(whole));
    const u32 pieces = pieces_of(chunks_of(whole));
    Segment segment = whole;
#pragma unroll 1
    for (u32 i = 0; i <= pieces; ++i) {
      const int end =
          i < pieces ? static_cast<int>(front * (i + 1) / pieces * kChunk) : whole.length;
      segment.first = whole.first + segment.position;
      segment.length = end - segment.position;
      segment.preceding = static_cast<u16>(i);
      segment.following = static_cast<u16>(pieces - i);
      visit(segment);
      segment.position = end;
    }
  }

  // Segments are sorted by the first bits of their length as a float: four ranks to an octave.
  LATHE_INLINE u32 take_place(const Segment& segment) const {
    const auto steps = [](float value) { return ptx::bits_of(value) >> 21; };
    const auto chunks = static_cast<float>(chunks_of(segment));
    const u32 rank = chunks == 0 ? kBriefRank : kBriefRank - 1 - (steps(chunks) - steps(1));
    return ptx::add_shared(shared().places + rank, 1);
  }

  // Turns each rank's count into its first place.
  LATHE_INLINE void place_ranks() const {
    const int lane = static_cast<int>(thread() % kWarpSize);
    const u32 count = shared().places[thread()];
    u32 end = count;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const u32 before = ptx::shuffle(end, lane - step);
      end += lane >= step ? before : 0;
    }
    if (lane == kWarpSize - 1) shared().of_warps[thread() / kWarpSize][0] = end;
    ptx::sync_block();
    for (u32 warp = 0; warp < thread() / kWarpSize; ++warp) end += shared().of_warps[warp][0];
    shared().places[thread()] = end - count;
    if (thread() != kBriefRank) return;
    shared().schedule.chunked = end - count;
    shared().schedule.listed[0] = end;
  }

  LATHE_INLINE void list(const Segment& whole) const {
    Schedule& schedule = shared().schedule;
    const u32 pieces = pieces_of(chunks_of(whole));
    const u32 first_carry = pieces == 0 ? 0 : ptx::add_shared(&schedule.carries, pieces + 1);
    for_each_segment(whole, [&](Segment segment) {
      if (pieces > 0) {
        segment.carry = static_cast<int>(first_carry + segment.preceding);
        if (segment.preceding == 0)
          ptx::store(cut_sequences_in(p_) + ptx::add_shared(&schedule.cut_sequences, 1), segment);
        if (segment.following > 0 || p_.scans != 0)
          ptx::store(segments_in(p_, true) + ptx::add_shared(schedule.listed + 1, 1), segment);
      }
      ptx::store(segments_in(p_, false) + take_place(segment), segment);
    });
  }

  const PrefillParams& p_;
  Segment own_ = sequence(static_cast<int>(thread()));
  u32 last_ = kLongest;  // chunks in a cut sequence's last segment
  u32 piece_ = 1;        // the most in its others
};

template <ScheduleConfig C>
LATHE_INLINE void schedule(const PrefillParams& p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  Scheduler<C>(p).run();
}

}  // namespace lathe::delta
