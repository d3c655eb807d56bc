// The gated delta rule, token by token:
//
//   u = beta (v - alpha S k),   S = alpha S + u k^T,   o = scale S q
//
// With a decay for each channel, alpha scales each column of S by its own amount.
//
// Rows of S never mix, so a block takes some rows of one head. A few lanes share a row and hold it
// in registers across the tokens, each a word out of every `lanes`. Tokens go in rounds: while the
// state is still on its way, each warp works out one token's norms and another's gates into shared
// memory. One barrier then publishes the round, and another keeps the next from overwriting it.
#pragma once

#include "delta/replay/ring.cuh"

namespace lathe::delta {

template <DecodeConfig C>
LATHE_INLINE void decode(const DecodeParams& params) {
  static_assert(sizeof(StagedToken<C>) * C.warps() == C.token_bytes());
  const RuleParams& p = params.rule;
  constexpr u32 kAhead =
      C.aligned * (C.prefetch << 20) / (C.block_rows() * C.shape.state_row_bytes());
  const Sequences& all = p.sequences;
  const DecodeBlock<C> block(ptx::block_index());
  const bool prefetches = kAhead > 0 && ptx::thread_index() == C.threads - 1;
  if (prefetches && ptx::block_index() < kAhead) block.prefetch(all);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  const int warp = static_cast<int>(ptx::thread_index() / kWarpSize);
  auto* staged = reinterpret_cast<StagedToken<C>*>(ptx::shared_memory());
  const SlotIndices indices(all, block.sequence);
  const RingIndices ring_indices(params.ring, block.sequence);
  const Span sequence = span_of(all, block.sequence);
  // Two warps share the work on a lone token.
  const int gated = (warp + C.warps() - 1) % C.warps();
  VectorFetch<C> vectors;
  GateFetch<C> gates;
  if (warp < sequence.length) vectors.start(p, block, sequence.first + warp);
  if (gated < sequence.length) gates.start(p, block, sequence, gated);
  const Slots slots = indices.resolve(all);
  StateRows<C> state(block);
  if (slots.padding) {
#pragma unroll 1
    for (int t = 0; t < sequence.length; ++t) state.store_output(p.out, sequence.first + t, {});
    return;
  }
  auto ring = ring_of(params, block, ring_indices, slots.source, sequence.length);
  const auto stored = state.load(all.source, slots.source);
  ring.start();
  if (gated < sequence.length) gates.finish(p, staged[gated]);
  if (warp < sequence.length) vectors.finish(p, staged[warp]);
  if (prefetches) DecodeBlock<C>(ptx::block_index() + kAhead).prefetch(all);
  ring.stage();
  ptx::sync_block();
  state.take(stored);
  ring.replay(state);
  if (ring.flushes_before() || (sequence.length == 0 && ring.flushes_after()))
    state.store(all.destination, slots.destination);

#pragma unroll 1
  for (int t = 0; t < sequence.length; ++t) {
    if (t > 0 && t % C.warps() == 0) [[unlikely]] {
      TokenFetch<C> next;
      if (t + warp < sequence.length) next.start(p, block.hidden(), sequence, t + warp);
      ptx::sync_block();
      if (t + warp < sequence.length) next.finish(p, staged[warp]);
      ptx::sync_block();
    }
    const StagedToken<C>& token = staged[t % C.warps()];
    const RowValues<C> u = state.update(token);
    // The state takes longer to leave than the output.
    if (t + 1 == sequence.length && ring.flushes_after())
      state.store(all.destination, slots.destination);
    state.store_output(p.out, sequence.first + t, state.output(token));
    ring.append(t, token, state, u);
    if constexpr (!C.replays()) {
      state.store(all.per_token != 0 ? all.destination.moved_by(t * all.draft_stride)
                                     : p.checkpoints.states,
                  token.slot);
    }
  }
}

}  // namespace lathe::delta
