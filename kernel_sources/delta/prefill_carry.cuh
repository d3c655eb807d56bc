// What a group that holds state does: take it through the chunks of each of the block's segments.
#pragma once

#include "delta/prefill_state.cuh"

namespace lathe::delta {

// One group's columns of V and O for a piece of work.
template <PrefillConfig C>
class ValueColumns {
 public:
  LATHE_INLINE ValueColumns(const RuleParams& p, const Work<C>& work, u32 group)
      : p_(p),
        work_(work),
        first_(static_cast<int>((work.first_panel + group) * kChunk)),
        v_(own(p.v, p.head_in(C.shape.value_heads, work.head, C.shape.heads()))),
        out_(own(p.out, work.head)) {}

  // Not positive for the rows of M, and for a group that has nothing to do.
  LATHE_INLINE int count() const {
    constexpr bool kWhole = C.summarises == 0 && C.shape.value_dim % (C.groups * kChunk) == 0;
    return kWhole ? kChunk : C.shape.value_dim - first_;
  }
  LATHE_INLINE int first() const { return first_; }

  // These two take the chunks in order. `done` counts the segment's tokens before this one.
  LATHE_INLINE void fetch(Panel to, int done) {
    PanelWords::fetch<1>(to, v_, p_.v.token_stride, work_.segment.length - done, count());
    ptx::commit_copies();
  }

  template <class WordAt>
  LATHE_INLINE void store(int done, const WordAt& word_at) {
    Word words[PanelWords::kCount];
#pragma unroll
    for (int i = 0; i < PanelWords::kCount; ++i) words[i] = word_at(i);
#pragma unroll
    for (int i = 0; i < PanelWords::kCount; ++i) {
      if (done + PanelWords::row(i) < work_.segment.length &&
          static_cast<int>(PanelWords::column()) < count()) {
        ptx::store_word(out_, words[i]);
      }
      out_ += PanelWords::kRowStep * p_.out.token_stride;
    }
  }

 private:
  LATHE_INLINE char* own(const TokenView& view, u32 head) const {
    return PanelWords::own(view, work_.segment.sequence, work_.segment.first, head) + 2 * first_;
  }

  const RuleParams& p_;
  const Work<C>& work_;
  int first_;
  char* v_;
  char* out_;
};

template <PrefillConfig C>
LATHE_INLINE void start_state(const PrefillParams& p, const Work<C>& work,
                              const ValueColumns<C>& columns, Panel scratch, StatePanel<C>& state) {
  const Segment& segment = work.segment;
  if constexpr (C.summarises != 0) {
    state.set_identity(columns.first() - C.value_panels() * kChunk);
  } else if (is_cut(segment)) {
    state.template load<DType::f32, C.carry_columns()>(
        carry_row<C>(p, work.index, work.head, columns.first()), columns.count(), scratch);
  } else {
    const char* rows =
        state_row<C.shape>(p.rule.sequences.source, segment.source, work.head, columns.first());
    state.template load<C.shape.state, C.shape.key_dim>(
        rows, segment.source == kNoSlot ? 0 : columns.count(), scratch);
  }
}

template <PrefillConfig C>
LATHE_INLINE void carry_states(const PrefillParams& p, u32 group) {
  const RuleParams& rule = p.rule;
  Stage<C> stage;
  stage.mark_free();
  if (C.stages > 1) stage.template after<1>().mark_free();
  // The buffer that the next chunk's V is not going to. With only one, that fetch comes later.
  const auto spare = [&] { return stage.template after<1>().values(group); };
  const u32 count = Work<C>::count(p);
#pragma unroll 1
  for (u32 number = ptx::block_index(); number < count; number += p.blocks) {
    Work<C> work(p, number);
    work.make_uniform();
    const Segment& segment = work.segment;
    ValueColumns<C> columns(rule, work, group);
    if (!work.runs()) {
#pragma unroll 1
      for (int done = 0; C.summarises == 0 && done < segment.length; done += kChunk) {
        columns.store(done, [](int /*i*/) { return Word{}; });
      }
      continue;
    }
    // A thread fetches into the very words that it last stored from, so that needs no barrier.
    if (C.stages > 1 && segment.length > 0) columns.fetch(stage.values(group), 0);
    StatePanel<C> state;
    start_state<C>(p, work, columns, spare(), state);
    const auto store_state = [&](const StateView& states, int slot) {
      if (slot == kNoSlot) return;
      state.template store<C.shape.state, C.shape.key_dim>(
          state_row<C.shape>(states, slot, work.head, columns.first()), columns.count(), spare());
    };

    // Where there is room, a chunk's O stays in the spare one until the next chunk's first product.
    bool holds_output = false;
    const auto store_output = [&](int done) {
      columns.store(done, [&](int i) { return *PanelWords::in(spare(), i); });
    };
#pragma unroll 1
    for (int done = 0; done < segment.length; done += kChunk) {
      const bool goes_on = done + kChunk < segment.length;
      if (C.stages == 1) columns.fetch(stage.values(group), done);
      ptx::wait_for_copies<0>();
      stage.wait_until_ready(group);
      const auto swap_buffers = [&] {
        if (holds_output) store_output(done - kChunk);
        if (C.stages > 1 && goes_on) columns.fetch(spare(), done + kChunk);
      };
      if constexpr (!StatePanel<C>::kRoomy) swap_buffers();
      state.step(stage, stage.values(group), rule.scale, [&] {
        if constexpr (StatePanel<C>::kRoomy) swap_buffers();
      });
      stage.mark_free();
      stage = stage.template after<1>();

      int checkpoint = kNoSlot;
      if (C.summarises == 0 && done + kChunk <= segment.length) {
        checkpoint = checkpoint_after(rule.checkpoints, rule.sequences, segment.sequence,
                                      segment.position + done + kChunk);
      }
      constexpr bool kMayHold =
          C.stages > 1 &&
          (C.summarises != 0 || (C.wgmma != 0 && C.key_panels() <= 2 && C.groups + C.helpers < 4));
      const bool needs_buffer = !kMayHold || !goes_on || checkpoint != kNoSlot;
      holds_output = C.summarises == 0 && !needs_buffer;
      if (!needs_buffer) continue;
      sync_group(group);
      if (C.summarises == 0) store_output(done);
      if (C.summarises == 0) store_state(rule.checkpoints.states, checkpoint);
    }

    if constexpr (C.summarises != 0) {
      state.template store<DType::f32, C.carry_columns()>(
          carry_row<C>(p, work.index, work.head, columns.first()), C.carry_rows() - columns.first(),
          spare());
    } else {
      store_state(rule.sequences.destination, segment.destination);
    }
  }
}

}  // namespace lathe::delta
