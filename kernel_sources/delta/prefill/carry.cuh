// What a group that holds state does: take it through the chunks of each of the block's segments.
#pragma once

#include "delta/prefill/exact.cuh"
#include "delta/prefill/move.cuh"
#include "delta/prefill/state.cuh"

namespace lathe::delta {

template <PrefillConfig C>
class Carrier {
 public:
  LATHE_INLINE Carrier(const PrefillParams& p, u32 group)
      : p_(p), group_(group), boxes_(p, {group}), count_(Work<C>::count(p)) {}

  LATHE_INLINE void run() {
#pragma unroll 1
    for (; number_ < count_; number_ += ptx::block_count()) {
      Work<C> work(p_, number_);
      work.make_uniform();
      if (!work.runs()) {
        clear_output(work);
      } else if (C.groups == 2 && work.segment.resting == static_cast<int>(group_)) {
        rest(work);
      } else {
        const bool noisy = carry(work);
        if (noisy || uniform(source_tokens()) == kCut) mend(noisy);
      }
    }
    boxes_.finish_stores();
  }

 private:
  static constexpr int kCut = -1;

  LATHE_INLINE u32 panel_of(const Work<C>& work) const { return work.first_panel + group_; }

  LATHE_INLINE void clear_output(const Work<C>& work) const {
#pragma unroll 1
    for (Chunk chunk = Chunk::first_of(work); chunk.left > 0; chunk = chunk.next())
      outputs_of<C>(p_, work.head, panel_of(work)).store(chunk, [](int /*i*/) { return Word{}; });
  }

  // A group with no rows in this segment must still arrive at each chunk's barrier.
  LATHE_INLINE void rest(const Work<C>& work) {
#pragma unroll 1
    for (int left = work.segment.length; left > 0; left -= kChunk) {
      stage_.wait_until_ready();
      stage_.mark_free();
      stage_ = stage_.template after<1>();
    }
    // The next V may be fetched into the panel that the last state was stored from.
    sync_group(group_);
  }

  // Read again, so that what only rare paths need takes no registers meanwhile.
  LATHE_INLINE Work<C> work_again() const { return {p_, ptx::hidden(number_)}; }

  // How many tokens the source slot has seen: 0 until a checkpoint replaces its state. A cut
  // sequence starts again from its first carry instead, and has kCut.
  LATHE_INLINE static int& source_tokens() {
    auto* all = reinterpret_cast<int*>(ptx::shared_memory() + C.restarts_offset());
    return all[ptx::hidden(ptx::thread_index())];
  }

  // Returns whether it was noisy. Such a state is not stored, since it may take the place of the
  // one to start again from.
  LATHE_INLINE bool carry(const Work<C>& work) {
    const Segment& segment = work.segment;
    const u32 panel = panel_of(work);
    Chunk chunk = Chunk::first_of(work);
    if (C.stages > 1 && chunk.left > 0) fetch_values(stage_.values(group_), chunk, panel);
    const bool checkpoints = p_.rule.checkpoints.interval != 0;
    StatePanel<C> state;
    load_state(work, state);
    source_tokens() = is_cut(segment) ? kCut : 0;
#pragma unroll 1
    for (; chunk.left > 0; chunk = chunk.next()) {
      if (C.stages == 1) fetch_values(stage_.values(group_), chunk, panel);
      wait_for_values(chunk);
      stage_.wait_until_ready();
      const auto fetch_next = [&] {
        if (chunk.left <= kChunk) {
          prefetch_next_state();
        } else if (C.stages > 1) {
          fetch_values(spare(), chunk.next(), panel);
        }
      };
      state.step(stage_, stage_.values(group_), p_.rule.scale, fetch_next);
      stage_.mark_free();
      stage_ = stage_.template after<1>();
      store_output(chunk, panel);
      if (checkpoints && chunk.left >= kChunk) [[unlikely]]
        store_checkpoint(chunk, state);
    }
    const bool noisy = state.is_noisy(group_);
    store_state(p_.rule.sequences.destination, noisy ? kNoSlot : segment.destination, work, state);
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
    if (state.is_noisy(group_)) return state.noise().reject();
    if (slot == segment.source && checkpoints.indices.columns != 0 && !is_cut(segment))
      source_tokens() = done;
    store_state(checkpoints.states, slot, work, state);
  }

  // Runs the whole sequence again if any of its segments was noisy. For a cut one, that falls to
  // the segment that ends last, and the first one's carry still has the state to start from.
  LATHE_INLINE void mend(bool is_noisy) const {
    Work<C> work = work_again();
    work.make_uniform();
    const Segment& segment = work.segment;
    const u32 panel = panel_of(work);
    if (values_from<C>(panel) <= 0) return;
    if (is_cut(segment) && !ends_noisy_sequence(work, is_noisy)) [[likely]]
      return;
    boxes_.land_stores();
    ExactRows<C> rows(p_.rule, segment.sequence, work.head, panel);
    if (is_cut(segment)) {
      u32 first = work.index;
      while (ptx::load(&segments_in(p_)[first].position) > 0) --first;
      rows.template load<DType::f32, C.carry_columns()>(
          carry_row<C>(p_, first, work.head, panel * kChunk));
    } else if (segment.source != kNoSlot) {
      rows.template load<C.shape.state, C.shape.key_dim>(given_state(work));
    }
    rows.run(span_of(p_.rule.sequences, segment.sequence),
             is_cut(segment) ? 0 : uniform(source_tokens()),
             ptx::load(&segments_in(p_)[work.index + segment.following].destination), group_,
             spare());
    if constexpr (C.moves_boxes()) ptx::fence_operands();  // a box may overwrite that panel
    sync_group(group_);
  }

  LATHE_INLINE bool ends_noisy_sequence(const Work<C>& work, bool is_noisy) const {
    boxes_.land_stores();
    u32 tally = 0;
    if (ptx::thread_index() % kGroupThreads == 0) {
      const u32 change = (is_noisy ? kNoisySegment : 0) - 1;
      u32* place = tally_of<C>(p_, work.index + work.segment.following, work.head, panel_of(work));
      tally = ptx::add_in_order(place, change) + change;
    }
    return any_in_group(group_, tally != 0 && tally % kNoisySegment == 0);
  }

  // A chunk ahead. Any earlier, and L2 would drop it again before it is read.
  LATHE_INLINE void prefetch_next_state() const {
    if (C.wgmma == 0 || C.prepared != 0) return;
    const u32 next = number_ + ptx::block_count();
    if (next >= count_ || ptx::thread_index() % kGroupThreads != 0) return;
    const Work<C> work(p_, next);
    const int rows = smaller(values_from<C>(panel_of(work)), kChunk);
    if (work.segment.source == kNoSlot || is_cut(work.segment) || rows <= 0) return;
    ptx::prefetch_to_l2(given_state(work), rows * C.shape.key_dim * size_of(C.shape.state));
  }

  LATHE_INLINE const char* given_state(const Work<C>& work) const {
    return state_row<C.shape>(p_.rule.sequences.source, work.segment.source, work.head,
                              panel_of(work) * kChunk);
  }

  // The buffer that had the last chunk's V and O. With only one, it is also the next chunk's.
  LATHE_INLINE Panel spare() const { return stage_.template after<1>().values(group_); }

  // The panel through which states are loaded and stored. Beside the copy engine it is one of its
  // own, since sharing one would take a fence each time.
  LATHE_INLINE Panel passage() const {
    if (!C.moves_boxes()) return spare();
    return {C.passages_offset() + group_ * kPanelBytes / 2};
  }

  // Without the copy engine this needs no barrier: a thread overwrites only words that it stored.
  LATHE_INLINE void fetch_values(Panel to, const Chunk& chunk, u32 panel) {
    const Columns columns = values_of<C>(p_, chunk.head(), panel);
    if (boxes_.takes(chunk)) {
      boxes_.start_loads(1, [&] { boxes_.template load<1>(to, columns, chunk); });
    } else [[unlikely]] {
      boxes_.finish_stores();
      columns.fetch<1>(to, chunk);
      ptx::commit_copies();
    }
  }

  // A wait for the thread's own copies would also wait for the box that it has just stored.
  LATHE_INLINE void wait_for_values(const Chunk& chunk) const {
    if (boxes_.takes(chunk)) {
      boxes_.wait_for_loads();
    } else [[unlikely]] {
      ptx::wait_for_copies<0>();
      sync_group(group_);
    }
  }

  LATHE_INLINE void store_output(const Chunk& chunk, u32 panel) const {
    const Columns columns = outputs_of<C>(p_, chunk.head(), panel);
    sync_group(group_);
    if (boxes_.takes(chunk)) {
      boxes_.store(spare(), columns, chunk);
    } else [[unlikely]] {
      Word words[PanelWords::kCount];
#pragma unroll
      for (int i = 0; i < PanelWords::kCount; ++i) words[i] = *PanelWords::in(spare(), i);
      if constexpr (C.moves_boxes()) ptx::fence_operands();  // a box may overwrite them
      columns.store(chunk, [&](int i) { return words[i]; });
    }
  }

  LATHE_INLINE void load_state(const Work<C>& work, StatePanel<C>& state) const {
    const int rows = values_from<C>(panel_of(work));
    if (is_cut(work.segment)) {
      state.template load<DType::f32, C.carry_columns()>(
          carry_row<C>(p_, work.index, work.head, panel_of(work) * kChunk), rows, passage());
    } else {
      state.template load<C.shape.state, C.shape.key_dim>(
          given_state(work), work.segment.source == kNoSlot ? 0 : rows, passage());
    }
  }

  LATHE_INLINE void store_state(const StateView& states, int slot, const Work<C>& work,
                                const StatePanel<C>& state) const {
    if (slot == kNoSlot) return;
    state.template store<C.shape.state, C.shape.key_dim>(
        state_row<C.shape>(states, slot, work.head, panel_of(work) * kChunk),
        values_from<C>(panel_of(work)), passage());
  }

  const PrefillParams& p_;
  u32 group_;
  BoxMover<C> boxes_;
  u32 count_;
  u32 number_ = ptx::block_index();
  Stage<C> stage_ = Stage<C>::free_all();
};

}  // namespace lathe::delta
