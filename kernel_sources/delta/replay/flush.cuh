// Stores the up-to-date state of each sequence, with no new token.
#pragma once

#include "delta/replay/ring.cuh"

namespace lathe::delta {

template <DecodeConfig C>
LATHE_INLINE void flush(const DecodeParams& p) {
  const Sequences& all = p.rule.sequences;
  const DecodeBlock<C> block(ptx::block_index());
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  const Slots slots = SlotIndices(all, block.sequence).resolve(all);
  if (slots.padding) return;
  StateRows<C> state(block);
  const auto stored = state.load(all.source, slots.source);
  Ring<C> ring(p, block, {p.ring, block.sequence}, slots.source, 0);
  ring.start();
  ring.stage();
  state.take(stored);
  ring.replay(state);
  if (ring.has_slot()) state.store(all.destination, slots.destination);
}

}  // namespace lathe::delta
