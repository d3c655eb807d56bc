// The second launch of beam_step. A block has one request, and its thread k has beam k.
//
// The search gives the best candidates that go on. Those that end are few, and are read directly:
// each beam's end ids, or without a pool the beams that have finished. The best of both together
// then join the pool, or without one become the beams.
#pragma once

#include "beam/judge.cuh"

namespace lathe::beam {

template <SearchConfig C>
class Stepper {
  using Key = KeyOf<C>;

 public:
  LATHE_INLINE explicit Stepper(const StepParams& params) : p_(params) {}

  LATHE_INLINE void run() {
    ptx::wait_for_prior_grid();
    ptx::release_next_grid();
    const Slot slot = Slot::of(p_.slots, request_);
    const bool stops = read<char>(p_.stop, 0, request_) != 0;
    load(slot);
    const Request& before = *copy().request();
    if (slot.data == nullptr || before.stamp != slot.layout.stamp() || before.done != 0 ||
        before.steps >= static_cast<u32>(slot.layout.max_length)) {
      if (thread_ < C.k) report(dead());
      if (thread_ == 0) write<char>(p_.done, 1, request_);
      return;
    }
    const u32 steps = before.steps + 1;
    const bool pooled = before.pooled != 0;
    const bool is_last = stops || steps >= before.max_steps;
    const Judge judge{before, copy().beams(), normalisers(), penalties().now};
    if (p_.indirection.data != nullptr) prefetch_table(slot.index, before.prompt_length, steps);

    // Asked for now, it is there when the search has a floor. In most steps no end reaches that.
    const TokenValue<C.scan> first_end = end_value(judge, thread_);
    const auto ending = [&](const Key& floor, const auto& visit) {
      visit_ending(judge, first_end, floor, visit);
    };
    const u32 going_on = search(selector_, p_, request_, C.k, judge, [&](const Key& floor) {
      ending(floor, [](const Key& /*key*/) {
        ptx::add_shared(&contenders(), 1);
        return false;
      });
    });
    const bool pool_changes = !pooled || is_last || contenders() != 0;
    const u32 overall = pool_changes ? merge(ending, going_on) : 0;

    const u32 live = !pooled ? overall : is_last ? 0 : going_on;
    Hypothesis next = dead();
    if (thread_ < C.k) {
      if (thread_ < live) next = judge.extend(selector_.list(pooled ? 1 : 0)[thread_]);
      const u32 token = C.packing().token(next.last.parent_and_token);
      const bool finished = !pooled && thread_ < live && judge.ends(token);
      parents()[thread_] = C.packing().parent(next.last.parent_and_token);
      open_sums()[thread_] = finished ? lowest() : next.cum;
      ptx::store(slot.beams() + thread_, {next.cum, finished ? next.length : 0, token, next.score});
    }
    u32 hypotheses = smaller<u32>(before.hypotheses, C.k);
    float worst = copy().hypotheses()[C.k - 1].score;
    if (pool_changes) {
      hypotheses = update_pool(judge, slot, overall, is_last || !pooled);
      if (hypotheses == C.k) worst = unordered(selector_.list(0)[C.k - 1].score);
    } else {
      ptx::sync_block();  // the parents and sums are written
    }
    if (thread_ < C.k) {
      ptx::store(slot.links(steps - 1) + thread_, next.last);
      report(next);
    }
    if (thread_ >= C.threads - kWarpSize) conclude(slot, hypotheses, worst, is_last);
    if (p_.indirection.data != nullptr) redirect(slot.index, before.prompt_length, steps);
  }

 private:
  LATHE_INLINE static Slot copy() {
    return {ptx::shared_memory() + C.selector_bytes(), {C.k, 0}, 0};
  }
  LATHE_INLINE static Hypothesis* entrants() { return copy().hypotheses() + C.k; }
  LATHE_INLINE static Normaliser* normalisers() {
    return reinterpret_cast<Normaliser*>(entrants() + C.k);
  }
  LATHE_INLINE static u32* parents() { return reinterpret_cast<u32*>(normalisers() + C.k); }
  LATHE_INLINE static float* open_sums() { return reinterpret_cast<float*>(parents() + C.k); }
  LATHE_INLINE static Penalties& penalties() {
    return *reinterpret_cast<Penalties*>(open_sums() + C.k);
  }
  // Ending candidates that reach the search's floor.
  LATHE_INLINE static u32& contenders() { return *reinterpret_cast<u32*>(&penalties() + 1); }

  // Its token is one that an engine can embed.
  LATHE_INLINE Hypothesis dead() const {
    return {0, lowest(), 0, 0, {C.packing().pack(thread_, 0), lowest()}, 0};
  }

  // The first warps normalise the rows, while later ones copy the slot and work out the penalties.
  LATHE_INLINE void load(const Slot& slot) const {
    constexpr u32 kWords = SlotLayout{C.k, 0}.head_bytes() / kWordBytes;
    if (thread_ == 0) contenders() = 0;
#pragma unroll 1
    for (u32 i = C.threads - 1 - thread_; slot.data != nullptr && i < kWords; i += C.threads)
      reinterpret_cast<Word*>(copy().data)[i] = ptx::load_word(slot.data + i * kWordBytes);
    if (slot.data != nullptr && thread_ / 2 == C.threads / 4) {
      const Request* request = slot.request();
      const float power = ptx::load(&request->length_penalty);
      const u32 steps = ptx::load(&request->steps) + 1;
      const u32 max_steps = ptx::load(&request->max_steps);
      const bool may_grow = ptx::load(&request->stopping) == Stopping::never && power > 0;
      const bool is_bound = thread_ % 2 == 1;
      (is_bound ? penalties().bound : penalties().now) =
          ptx::pow(static_cast<float>(is_bound && may_grow ? max_steps : steps), -power);
    }
#pragma unroll 1
    for (u32 beam = thread_ / kWarpSize; beam < C.k; beam += C.threads / kWarpSize) {
      const u64 row = u64{request_} * p_.rows + (p_.rows == 1 ? 0 : beam);
      const Normaliser found = normaliser_of<C.scan>(p_.summaries + row * C.scan.segments());
      if (thread_ % kWarpSize == 0) normalisers()[beam] = found;
    }
    ptx::sync_block();  // both are written, and the selector is ready
  }

  // The logit of end id i / k in the row of beam i % k.
  LATHE_INLINE TokenValue<C.scan> end_value(const Judge& judge, u32 i) const {
    TokenValue<C.scan> value;
    const u32 token = i < C.k * kMaxEnds ? judge.request.excluded[i / C.k] : ~0U;
    if (token < C.scan.vocabulary)
      value.load(Row::of(p_, request_, p_.rows == 1 ? 0 : i % C.k), token);
    return value;
  }

  template <class Visit>
  LATHE_INLINE void visit_ending(const Judge& judge, TokenValue<C.scan> first_end, const Key& floor,
                                 const Visit& visit) const {
    if (judge.request.pooled == 0) {
      if (thread_ >= C.k || judge.beams[thread_].length == 0) return;
      const Beam& beam = judge.beams[thread_];
      const float score = beam.score + judge.spread(thread_);
      if (floor.admits(score)) visit(Key::of(score, thread_, 0, beam.token));
      return;
    }
#pragma unroll 1
    for (u32 i = thread_; i < C.k * smaller<u32>(judge.request.end_count, kMaxEnds);
         i += C.threads) {
      const float value = (i == thread_ ? first_end : end_value(judge, i)).ranked();
      const float score = judge.scorer(i % C.k)(value);
      if (floor.admits(score) &&
          !visit(Key::of(score, i % C.k, value, judge.request.ends[i / C.k])))
        return;
    }
  }

  // Leaves the best of all candidates in the first list.
  template <class Ending>
  LATHE_INLINE u32 merge(const Ending& ending, u32 going_on) {
    const auto candidates = [&](const Key& floor, const auto& visit) {
      if (thread_ >= going_on || visit(selector_.list(1)[thread_])) ending(floor, visit);
    };
    Key floor;
    if (going_on == C.k) floor = selector_.list(1)[C.k - 1];
    return selector_.select(candidates, floor, true, selector_.list(0));
  }

  // Without a pool, the beams take its place anew in each step. Leaves the scores in the first
  // list.
  LATHE_INLINE u32 update_pool(const Judge& judge, const Slot& slot, u32 overall, bool all_enter) {
    const Hypothesis* both = copy().hypotheses();
    const auto offer = [&](u32 index) { selector_.offer(Key::of(both[index].score, 0, 0, index)); };
    if (thread_ < overall && (all_enter || judge.ends(selector_.list(0)[thread_].token()))) {
      entrants()[thread_] = judge.extend(selector_.list(0)[thread_]);
      offer(C.k + thread_);
    }
    if (judge.request.pooled != 0 && thread_ < smaller<u32>(judge.request.hypotheses, C.k))
      offer(thread_);
    const u32 count = smaller<u32>(selector_.rank(selector_.list(0)), C.k);
    if (thread_ < count)
      ptx::store(slot.hypotheses() + thread_, both[selector_.list(0)[thread_].token()]);
    return count;
  }

  // One warp decides whether the request is done.
  LATHE_INLINE void conclude(const Slot& slot, u32 hypotheses, float worst, bool is_last) const {
    const Request& before = *copy().request();
    float best = lowest();
#pragma unroll 1
    for (u32 beam = thread_ % kWarpSize; beam < C.k; beam += kWarpSize)
      best = ptx::max(best, open_sums()[beam]);
    best = max_over_warp(best);
    if (thread_ % kWarpSize != 0) return;
    const bool settled = before.pooled != 0 && hypotheses == C.k &&
                         (before.stopping == Stopping::early || best * penalties().bound <= worst);
    const bool done = is_last || best == lowest() || settled;
    ptx::store_word(slot.data, {{before.stamp, before.steps + 1, done ? 1U : 0U, hypotheses}});
    write<char>(p_.done, done ? 1 : 0, request_);
  }

  LATHE_INLINE void report(const Hypothesis& next) const {
    write_index(p_.tokens, C.packing().token(next.last.parent_and_token), request_, thread_);
    write_index(p_.parents, C.packing().parent(next.last.parent_and_token), request_, thread_);
    write(p_.log_probs, next.last.log_prob, request_, thread_);
    write(p_.cum_log_probs, next.cum, request_, thread_);
  }

  LATHE_INLINE void prefetch_table(u32 slot, u32 prompt_length, u32 steps) const {
    const u32 beam = C.threads - 1 - thread_;
    if (beam >= C.k || prompt_length >= p_.positions) return;
    prefetch_within(p_.indirection.at(slot, beam, prompt_length),
                    4 * smaller(p_.positions - prompt_length, steps + 8));
  }

  // new[k][t] = old[parent[k]][t], in place: a block reads whole columns, and then writes them.
  LATHE_INLINE void redirect(u32 slot, u32 prompt_length, u32 steps) const {
    constexpr u32 kEach = 8;
    constexpr u32 kColumns = C.threads / C.k;
    const u32 beam = thread_ / kColumns;
    if (prompt_length >= p_.positions) return;
    const u32 end = smaller(steps, p_.positions - prompt_length);
    const bool moves = beam < C.k;
    const auto row = [&](u32 k) {
      return reinterpret_cast<int*>(p_.indirection.at(slot, k)) + prompt_length;
    };
    const int* from = row(moves ? parents()[beam] : 0);
#pragma unroll 1
    for (u32 first = thread_ % kColumns; first < end + thread_ % kColumns;
         first += kEach * kColumns) {
      int values[kEach];
#pragma unroll
      for (u32 i = 0; i < kEach; ++i) {
        const u32 column = first + i * kColumns;
        values[i] = static_cast<int>(beam);
        if (moves && column < smaller(end, steps - 1)) values[i] = ptx::load(from + column);
      }
      ptx::sync_block();  // the columns are read
#pragma unroll
      for (u32 i = 0; i < kEach; ++i) {
        const u32 column = first + i * kColumns;
        if (moves && column < end) ptx::store(row(beam) + column, values[i]);
      }
    }
  }

  const StepParams& p_;
  const u32 thread_ = ptx::thread_index();
  const u32 request_ = ptx::block_index();
  KeySelector<C> selector_;
};

template <SearchConfig C>
LATHE_INLINE void step(const StepParams& p) {
  Stepper<C>(p).run();
}

}  // namespace lathe::beam
