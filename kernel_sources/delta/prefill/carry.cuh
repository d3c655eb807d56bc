// What a group that holds state does: take it through each of the block's segments. That is in
// chunks, or token by token for a brief segment and after chunks that were too noisy.
#pragma once

#include "delta/prefill/channel_products.cuh"
#include "delta/prefill/exact.cuh"
#include "delta/prefill/state.cuh"
#include "delta/prefill/values.cuh"

namespace lathe::delta {

struct WithoutNorm {
  static constexpr bool kIsOn = false;
};

// The layer gives a `Norm`, which takes the outputs of all groups. If one of them must then run
// again, they all do.
template <PrefillConfig C, class Norm = WithoutNorm>
class Carrier {
  static constexpr bool kHasNorm = Norm::kIsOn;

 public:
  LATHE_INLINE Carrier(const PrefillParams& p, u32 group, Norm norm = {})
      : p_(p), group_(group), values_(p, group), norm_(norm) {}

  LATHE_INLINE void run() {
#pragma unroll 1
    for (u32 next = 0; number_ < uniform(Work<C>::count(p_)); number_ = next) {
      Work<C> work(p_, number_);
      work.make_uniform();
      restart() = work.segment.is_cut() ? kFromCarry : 0;
      bool goes_by_token = work.segment.carry != kPadding;
      if (work.is_chunked()) {
        if (!must_run_again(run_in_chunks(work, next))) continue;
        goes_by_token = true;
      } else {
        next = kUndrawn;
        if (!goes_by_token) clear_output(work);
      }
      if (goes_by_token) run_by_token();
      if constexpr (kHasNorm) normalise_stored();
      if (next == kUndrawn) next = draw();
    }
    values_.boxes().finish_stores();
  }

 private:
  static constexpr int kFromCarry = -1;
  static constexpr u32 kUndrawn = ~0U;

  LATHE_INLINE u32 panel_of(const Work<C>& work) const { return work.first_panel + group_; }

  // Over the groups that would run again together.
  LATHE_INLINE bool any_of_peers(bool vote) const {
    return kHasNorm ? any_of_holders<C>(vote) : any_in_group(group_, vote);
  }
  LATHE_INLINE bool is_noisy(const StatePanel<C>& state) const {
    return kHasNorm ? any_of_peers(state.is_noisy(group_)) : state.is_noisy(group_);
  }

  // Read again, so that what only rare paths need takes no registers meanwhile.
  LATHE_INLINE Work<C> work_again() const { return {p_, ptx::hidden(number_)}; }

  // The token to run again from: 0 until a checkpoint replaces the source slot's state. A cut
  // sequence starts again from its first carry instead.
  LATHE_INLINE static int& restart() {
    auto* all = reinterpret_cast<int*>(ptx::shared_memory() + C.restarts_offset());
    return all[ptx::hidden(ptx::thread_index())];
  }

  // The helpers have ended by the time of brief work. So the stage is free to tell the turn.
  LATHE_INLINE u32 draw() {
    u32& place = Barriers<C>::get().drawn[stage_.round % 2];
    stage_.round ^= 1;
    if (ptx::thread_index() == 0) place = Work<C>::draw(p_);
    sync_holders<C>();
    return uniform(place);
  }

  LATHE_INLINE void clear_output(const Work<C>& work) const {
#pragma unroll 1
    for (Chunk chunk = Chunk::first_of(work); chunk.left > 0; chunk = chunk.next())
      outputs_of<C>(p_, work.head, panel_of(work)).store(chunk, [](int /*i*/) { return Word{}; });
  }

  // Returns whether it was noisy. Such a state is not stored, since it may take the place of the
  // one to start again from.
  LATHE_INLINE bool run_in_chunks(const Work<C>& work, u32& next) {
    const u32 panel = panel_of(work);
    const auto fetch_values = [&](Panel to, const Chunk& chunk) {
      values_.fetch(to, values_of<C>(p_, chunk.head(), panel), chunk);
    };
    Chunk chunk = Chunk::first_of(work);
    if (C.stages > 1) fetch_values(stage_.values(group_), chunk);
    const bool checkpoints = p_.rule.checkpoints.interval != 0;
    StatePanel<C> state;
    load_state(work, state);
    do {
      if (C.stages == 1) fetch_values(stage_.values(group_), chunk);
      values_.wait(chunk);
      state.choose_scale(stage_.values(group_));
      wait_for_chunk(stage_, group_, chunk.left);
      state.template step<!kHasNorm>(stage_, stage_.values(group_), p_.rule.scale, [&] {
        if (chunk.left <= kChunk) {
          prefetch_state(stage_.vectors().next_work);
        } else if (C.stages > 1) {
          fetch_values(values_.spare(stage_), chunk.next());
        }
        if constexpr (kHasNorm) norm_.prefetch_gates(chunk);
      });
      next = stage_.vectors().next_work;
      stage_.mark_free();
      stage_ = stage_.template after<1>();
      if constexpr (kHasNorm) {
        norm_.store_from(stage_.template after<1>(), chunk);
      } else {
        values_.store(values_.spare(stage_), outputs_of<C>(p_, chunk.head(), panel), chunk);
      }
      if (checkpoints && chunk.left >= kChunk) [[unlikely]]
        store_checkpoint(chunk, state);
      chunk = chunk.next();
    } while (chunk.left > 0);
    next = uniform(next);
    const Work<C> ended = work_again();
    const bool noisy = is_noisy(state);
    if (!noisy && uniform(ended.segment.following) == 0)
      store_state(p_.rule.sequences.destination, uniform(ended.segment.destination), ended, state);
    return noisy;
  }

  LATHE_INLINE void store_checkpoint(const Chunk& chunk, const StatePanel<C>& state) const {
    const Checkpoints& checkpoints = p_.rule.checkpoints;
    const Work<C> work = work_again();
    const Segment& segment = work.segment;
    const int done = segment.length - chunk.left + kChunk;
    const int slot = uniform(checkpoint_after(checkpoints, p_.rule.sequences, segment.sequence,
                                              segment.position + done));
    if (slot == kNoSlot) return;
    if (is_noisy(state)) return state.noise().reject();
    if (slot == segment.source && checkpoints.indices.columns != 0 && !segment.is_cut())
      restart() = done;
    store_state(checkpoints.states, slot, work, state);
  }

  // A whole sequence runs again if any of its segments was noisy. That falls to the segment that
  // ends last.
  LATHE_INLINE bool must_run_again(bool was_noisy) const {
    if (uniform(restart()) != kFromCarry) return was_noisy;
    values_.boxes().land_stores();
    u32 tally = 0;
    if (ptx::thread_index() % (kHasNorm ? C.holding_threads() : kGroupThreads) == 0) {
      const Work<C> work = work_again();
      const u32 change = (was_noisy ? kNoisySegment : 0) - 1;
      if (values_from<C>(panel_of(work)) > 0) {
        u32* place = work.carry(p_, work.segment.following).tally(panel_of(work));
        tally = ptx::add_in_order(place, change) + change;
      }
    }
    return any_of_peers(tally != 0 && tally % kNoisySegment == 0);
  }

  LATHE_INLINE void run_by_token() const {
    Work<C> work = work_again();
    work.make_uniform();
    const Segment& segment = work.segment;
    const u32 panel = panel_of(work);
    if (values_from<C>(panel) <= 0) return;
    values_.boxes().land_stores();
    ExactRows<C> rows(p_.rule, segment.sequence, work.head, panel, !kHasNorm && work.is_chunked());
    if (segment.is_cut()) {
      rows.template load<DType::f32, C.carry_columns()>(
          work.carry(p_, -segment.preceding).row(panel * kChunk));
    } else if (segment.source != kNoSlot) {
      rows.template load<C.shape.state, C.shape.key_dim>(given_state(work));
    }
    rows.run(span_of(p_.rule.sequences, segment.sequence), larger(uniform(restart()), 0),
             segment.destination, group_, values_.spare(stage_));
    if constexpr (C.moves_boxes()) ptx::fence_operands();  // a box may overwrite that panel
    sync_group(group_);
  }

  // What was not put out in chunks.
  LATHE_INLINE void normalise_stored() const {
    const Work<C> work = work_again();
    const Segment& segment = work.segment;
    const Span span = span_of(p_.rule.sequences, segment.sequence);
    const Chunk all{segment.sequence * Chunk::kHeads + work.head, span.first, uniform(span.length)};
    norm_.store_from_workspace(all.moved_by(larger(uniform(restart()), 0)));
  }

  // A chunk ahead. Any earlier, and L2 would drop it again before it is read.
  LATHE_INLINE void prefetch_state(u32 number) const {
    if (C.wgmma == 0 || C.prepared != 0) return;
    if (ptx::thread_index() % kGroupThreads != 0 || number >= Work<C>::count(p_)) return;
    const Work<C> work(p_, number);
    const int rows = smaller(values_from<C>(panel_of(work)), kChunk);
    if (work.segment.source == kNoSlot || work.segment.is_cut() || rows <= 0) return;
    ptx::prefetch_to_l2(given_state(work), rows * C.shape.key_dim * size_of(C.shape.state));
  }

  LATHE_INLINE const char* given_state(const Work<C>& work) const {
    return state_row<C.shape>(p_.rule.sequences.source, work.segment.source, work.head,
                              panel_of(work) * kChunk);
  }

  LATHE_INLINE void load_state(const Work<C>& work, StatePanel<C>& state) const {
    const int rows = values_from<C>(panel_of(work));
    if (work.segment.is_cut()) {
      state.template load<DType::f32, C.carry_columns()>(
          work.carry(p_).row(panel_of(work) * kChunk), rows, values_.passage(stage_));
    } else {
      state.template load<C.shape.state, C.shape.key_dim>(
          given_state(work), work.segment.source == kNoSlot ? 0 : rows, values_.passage(stage_));
    }
  }

  LATHE_INLINE void store_state(const StateView& states, int slot, const Work<C>& work,
                                const StatePanel<C>& state) const {
    if (slot == kNoSlot) return;
    state.template store<C.shape.state, C.shape.key_dim>(
        state_row<C.shape>(states, slot, work.head, panel_of(work) * kChunk),
        values_from<C>(panel_of(work)), values_.passage(stage_));
  }

  const PrefillParams& p_;
  u32 group_;
  ValueMover<C> values_;
  Norm norm_;
  u32 number_ = ptx::block_index();
  Stage<C> stage_ = Stage<C>::free_all();
};

}  // namespace lathe::delta
