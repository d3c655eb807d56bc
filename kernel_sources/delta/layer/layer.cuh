// The convolution, the rule and the gated norm in one launch. Each step is the code of its own op,
// and rounds where that does, so windows and states get the same bits.
//
// All blocks of a cluster read the windows of q and k. The leader moves those only once it has
// every block's outputs, which were worked out from them. Where a cluster cannot hold all of a key
// head's value heads, it takes them in passes, and moves those windows after the last.
#pragma once

#include "delta/layer/norm.cuh"
#include "delta/layer/windows.cuh"
#include "delta/replay/ring.cuh"

namespace lathe::delta {

template <LayerConfig C>
class LayerPass {
  static constexpr DecodeConfig R = C.rule;

 public:
  LATHE_INLINE LayerPass(const LayerParams& p, const LayerPlace<C>& place, Span span,
                         u32 first_head)
      : p_(p),
        place_(place),
        span_(span),
        first_head_(first_head),
        block_(place.block(p.decode.rule, first_head)),
        windows_(p.convolution, place.key_head, block_, span) {}

  LATHE_INLINE void run(const Slots& slots, const Slots& window_slots, GatedNorm<C>& norm) {
    const Sequences& all = p_.decode.rule.sequences;
    StateRows<R> state(block_);
    windows_.load(window_slots);
    const auto stored = state.load(all.source, slots.source);
    auto ring = ring_of(p_.decode, block_, slots.source, span_.length);
    Round round = round_from(0);
    stage(round, window_slots.padding, norm);
    ring.stage();
    state.take(stored);
    ring.replay(state);
    if (ring.flushes_before()) state.store(all.destination, slots.destination);
    while (round.count > 0) {
#pragma unroll 1
      for (int t = 0; t < round.count; ++t) {
        float u[R.rows];
        float out[R.rows];
        state.step(staged()[t], u, out);
        state.for_each_output(out, [&](u32 row, float value) { norm.send(t, row, value); });
        ring.append(round.first + t, staged()[t], state, u);
        if constexpr (!R.replays()) {
          state.store(all.destination.moved_by((round.first + t) * all.draft_stride),
                      staged()[t].slot);
        }
      }
      round = round_from(round.first + round.count);
      if (round.count == 0) break;
      norm.finish();
      meet();
      stage(round, window_slots.padding, norm);
    }
    if (ring.flushes_after()) state.store(all.destination, slots.destination);
    if (span_.length > 0) norm.finish();
    const bool is_last = first_head_ + C.heads == C.family();
    windows_.store(window_slots, is_last && place_.leads());
    if (!is_last) meet();
  }

 private:
  LATHE_INLINE static StagedToken<R>* staged() {
    return reinterpret_cast<StagedToken<R>*>(ptx::shared_memory());
  }

  // After it, the staged tokens and the leader's inbox may be written again.
  LATHE_INLINE static void meet() {
    ptx::sync_block();
    if constexpr (C.cluster() > 1) {
      ptx::cluster_arrive();
      ptx::cluster_wait();
    }
  }

  LATHE_INLINE Round round_from(int first) const {
    return {first, smaller(span_.length - first, R.warps())};
  }

  LATHE_INLINE void stage(Round round, bool has_no_window, GatedNorm<C>& norm) {
    if (round.count == 0) return;
    const int warp = static_cast<int>(ptx::thread_index() / kWarpSize);
    TokenFetch<R> fetch;
    if (warp < round.count) fetch.start_gates(p_.decode.rule, block_, span_, round.first + warp);
    norm.expect(round, first_head_);
    windows_.convolve(round, has_no_window);
    ptx::sync_block();
    if (warp < round.count) {
      fetch.take_row(windows_.row(warp), block_);
      fetch.finish(p_.decode.rule, staged()[warp]);
    }
    ptx::sync_block();
  }

  const LayerParams& p_;
  const LayerPlace<C>& place_;
  Span span_;
  u32 first_head_;
  DecodeBlock<R> block_;
  LayerWindows<C> windows_;
};

template <LayerConfig C>
LATHE_INLINE void layer(const LayerParams& p) {
  constexpr u32 kAhead =
      (C.rule.prefetch << 20) / (C.rule.block_rows() * C.rule.shape.state_row_bytes());
  const Sequences& all = p.decode.rule.sequences;
  const LayerPlace<C> place(ptx::block_index());
  const auto prefetch = [&](u32 block) {
    if (kAhead > 0 && ptx::thread_index() == C.rule.threads - 1)
      LayerPlace<C>(block).block(p.decode.rule, 0).prefetch(all);
  };
  GatedNorm<C>::begin();
  if (ptx::block_index() < kAhead) prefetch(ptx::block_index());
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  const SlotIndices indices(all, place.sequence);
  const SlotIndices window_indices(p.convolution.sequences, place.sequence);
  const Span span = span_of(all, place.sequence);
  GatedNorm<C> norm(p, place, span);
  if constexpr (C.cluster() > 1) ptx::cluster_wait();
#pragma unroll 1
  for (u32 first_head = 0; first_head < C.family(); first_head += C.heads) {
    LayerPass<C> pass(p, place, span, first_head);
    const Slots slots = indices.resolve(all);
    if (slots.padding) return norm.store_zeros();
    if (first_head == 0) prefetch(ptx::block_index() + kAhead);
    pass.run(slots, window_indices.resolve(p.convolution.sequences), norm);
  }
}

}  // namespace lathe::delta
