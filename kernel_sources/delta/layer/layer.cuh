// The convolution, the rule and the gated norm in one launch. Each step is the code of its own op,
// and rounds where that does, so windows and states get the same bits.
//
// All blocks of a cluster read the windows of q and k. The leader moves those only once it has
// every block's outputs, which were worked out from them. Where a cluster cannot hold all of a key
// head's value heads, it takes them in passes, and moves those windows after the last.
#pragma once

#include "delta/layer/norm.cuh"
#include "delta/layer/staging.cuh"
#include "delta/replay/ring.cuh"

namespace lathe::delta {

// After it, the staged tokens and the leader's inbox may be written again.
template <LayerConfig C>
LATHE_INLINE void meet() {
  ptx::sync_block();
  if constexpr (C.cluster() > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
}

// For the value heads from `first_head` on. Returns false for padding and for a prompt.
template <LayerConfig C, class Prefetch>
LATHE_INLINE bool layer_pass(const LayerParams& p, const LayerPlace<C>& place, u32 first_head,
                             GatedNorm<C>& norm, const Prefetch& prefetch_ahead) {
  constexpr DecodeConfig R = C.rule;
  const Sequences& all = p.decode.rule.sequences;
  const Sequences& all_windows = p.convolution.sequences;
  const DecodeBlock<R> block = place.block(p.decode.rule, first_head);
  const Span span = span_of(all, place.sequence);
  const SlotIndices indices(all, place.sequence);
  const RingIndices ring_indices(p.decode.ring, place.sequence);
  const Slots slots = indices.resolve(all);
  const bool goes_to_prefill = !R.replays() && is_prompt(p.prompts, place.sequence, span);
  if (slots.padding || goes_to_prefill) [[unlikely]] {
    norm.wait_for_peers();
    if (!goes_to_prefill) norm.store_zeros(span);
    return false;
  }
  Slots window_slots = slots;
  if (p.has_drafts != 0)
    window_slots = SlotIndices(all_windows, place.sequence).resolve(all_windows);

  const auto round_from = [&](int first) {
    return Round{first, smaller(span.length - first, R.warps())};
  };
  Round round = round_from(0);
  auto ring = ring_of(p.decode, block, ring_indices, slots.source, span.length);
  Staging<C> staging(p, place.key_head, block, span, round, window_slots);
  if constexpr (C.early == 0) staging.convolve();
  StateRows<R> state(block);
  const auto stored = state.load(all.source, slots.source);
  norm.start(span, round, first_head);
  if constexpr (C.early != 0) staging.convolve();
  staging.normalise();
  ring.start();
  if (first_head == 0) prefetch_ahead();
  if (first_head == 0) norm.wait_for_peers();
  ring.stage();
  ptx::sync_block();
  state.take(stored);
  ring.replay(state);
  if (ring.flushes_before()) state.store(all.destination, slots.destination);

#pragma unroll 1
  for (int t = 0; t < span.length; ++t) {
    if (t == round.first + round.count) [[unlikely]] {
      norm.finish();
      meet<C>();
      round = round_from(t);
      Staging<C> next(p, ptx::hidden(place.key_head), block.hidden(), span, round, window_slots);
      norm.start(span, round, first_head);
      next.convolve();
      next.normalise();
      ptx::sync_block();
    }
    const StagedToken<R>& token = Staging<C>::token(t - round.first);
    const RowValues<R> u = state.update(token);
    state.for_each_value(state.output(token),
                         [&](u32 row, float value) { norm.send(t - round.first, row, value); });
    ring.append(t, token, state, u);
    if constexpr (!R.replays())
      state.store(all.destination.moved_by(t * all.draft_stride), token.slot);
  }
  if (ring.flushes_after()) state.store(all.destination, slots.destination);

  const bool is_last = first_head + C.heads == C.family();
  LayerWindows<C> windows(p.convolution, place.key_head, block, span, window_slots,
                          is_last && place.leads());
  if (windows.takes_part()) windows.load(0);
  norm.finish();
  if (windows.takes_part()) windows.store();
  if (!is_last) meet<C>();
  return true;
}

template <LayerConfig C>
LATHE_INLINE void layer(const LayerParams& p) {
  constexpr u32 kAhead =
      (C.rule.prefetch << 20) / (C.rule.block_rows() * C.rule.shape.state_row_bytes());
  const LayerPlace<C> place(ptx::block_index());
  const auto prefetch = [&](u32 block) {
    if (kAhead > 0 && ptx::thread_index() == C.rule.threads - 1)
      LayerPlace<C>(block).block(p.decode.rule, 0).prefetch(p.decode.rule.sequences);
  };
  GatedNorm<C>::begin();
  if (ptx::block_index() < kAhead) prefetch(ptx::block_index());
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  GatedNorm<C> norm(p, place);
#pragma unroll 1
  for (u32 first_head = 0; first_head < C.family(); first_head += C.heads) {
    if (!layer_pass(p, place, first_head, norm, [&] { prefetch(ptx::block_index() + kAhead); }))
      return;
  }
}

}  // namespace lathe::delta
