// What a group that holds state does: take it through the chunks of each of the block's segments.
#pragma once

#include "delta/prefill_move.cuh"
#include "delta/prefill_state.cuh"

namespace lathe::delta {

template <PrefillConfig C>
class Carrier {
 public:
  LATHE_INLINE Carrier(const PrefillParams& p, u32 group)
      : p_(p), group_(group), boxes_(p, {group}) {}

  LATHE_INLINE void run(const Work<C>& work) {
    constexpr u32 kReviewedEvery = 8 * kChunk;
    const Segment& segment = work.segment;
    const u32 panel = work.first_panel + group_;
    Chunk chunk{segment.sequence * Chunk::kHeads + work.head, segment.first, segment.length};
    if (!work.runs()) {
#pragma unroll 1
      for (; chunk.left > 0; chunk = chunk.next())
        outputs_of<C>(p_, work.head, panel).store(chunk, [](int /*i*/) { return Word{}; });
      return;
    }
    if (C.stages > 1 && chunk.left > 0) fetch_values(stage_.values(group_), chunk, panel);
    const bool checkpoints = p_.rule.checkpoints.interval != 0;
    StatePanel<C> state;
    load_state(work, panel, state);
#pragma unroll 1
    for (; chunk.left > 0; chunk = chunk.next()) {
      if (C.stages == 1) fetch_values(stage_.values(group_), chunk, panel);
      boxes_.wait_for_loads();
      stage_.wait_until_ready(group_);
      const auto fetch_next = [&] {
        if (C.stages > 1 && chunk.left > kChunk) fetch_values(spare(), chunk.next(), panel);
      };
      const u32 done = segment.length - chunk.left + kChunk;
      state.step(stage_, stage_.values(group_), p_.rule.scale, done % kReviewedEvery == 0,
                 fetch_next);
      stage_.mark_free();
      stage_ = stage_.template after<1>();
      store_output(chunk, panel);
      if (checkpoints && chunk.left >= kChunk) [[unlikely]] {
        const int slot = checkpoint_after(p_.rule.checkpoints, p_.rule.sequences, segment.sequence,
                                          segment.position + done);
        if (slot != kNoSlot) store_state(p_.rule.checkpoints.states, slot, work.head, panel, state);
      }
    }
    store_state(p_.rule.sequences.destination, segment.destination, work.head, panel, state);
  }

 private:
  // The buffer that had the last chunk's V and O. With only one, it is also the next chunk's.
  LATHE_INLINE Panel spare() const { return stage_.template after<1>().values(group_); }

  // By hand, a thread fetches into the very words that it last stored from.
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

  LATHE_INLINE void store_output(const Chunk& chunk, u32 panel) const {
    const Columns columns = outputs_of<C>(p_, chunk.head(), panel);
    sync_group(group_);
    if (boxes_.takes(chunk)) {
      boxes_.store(spare(), columns, chunk);
    } else [[unlikely]] {
      columns.store(chunk, [&](int i) { return *PanelWords::in(spare(), i); });
    }
  }

  LATHE_INLINE void load_state(const Work<C>& work, u32 panel, StatePanel<C>& state) const {
    const Segment& segment = work.segment;
    if (is_cut(segment)) {
      state.template load<DType::f32, C.carry_columns()>(
          carry_row<C>(p_, work.index, work.head, panel * kChunk), values_from<C>(panel), spare());
    } else {
      state.template load<C.shape.state, C.shape.key_dim>(
          state_row<C.shape>(p_.rule.sequences.source, segment.source, work.head, panel * kChunk),
          segment.source == kNoSlot ? 0 : values_from<C>(panel), spare());
    }
  }

  LATHE_INLINE void store_state(const StateView& states, int slot, u32 head, u32 panel,
                                const StatePanel<C>& state) const {
    boxes_.finish_stores();
    if (slot == kNoSlot) return;
    state.template store<C.shape.state, C.shape.key_dim>(
        state_row<C.shape>(states, slot, head, panel * kChunk), values_from<C>(panel), spare());
  }

  const PrefillParams& p_;
  u32 group_;
  BoxMover<C> boxes_;
  Stage<C> stage_ = Stage<C>::free_all();
};

template <PrefillConfig C>
LATHE_INLINE void carry_states(const PrefillParams& p, u32 group) {
  Carrier<C> carrier(p, group);
#pragma unroll 1
  for (u32 number = ptx::block_index(); number < Work<C>::count(p); number += ptx::block_count()) {
    Work<C> work(p, number);
    work.make_uniform();
    carrier.run(work);
  }
}

}  // namespace lathe::delta
