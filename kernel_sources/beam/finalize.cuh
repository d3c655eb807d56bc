// beam_finalize. A block has one result of one request: a thread traces it back, and all pad it.
#pragma once

#include "beam/state.cuh"

namespace lathe::beam {

template <SlotConfig C>
LATHE_INLINE void finalize(const FinalizeParams& p) {
  const u32 thread = ptx::thread_index();
  const u32 request = ptx::block_index() / p.results;
  const u32 result = ptx::block_index() % p.results;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const Slot slot = Slot::of(p.slots, request);
  const u32 beams = slot.layout.beams;
  const bool known =
      slot.data != nullptr && ptx::load(&slot.request()->stamp) == slot.layout.stamp();
  const u32 count = known ? smaller(ptx::load(&slot.request()->hypotheses), p.results) : 0;
  const Hypothesis found = result < count ? ptx::load(slot.hypotheses() + result)
                                          : Hypothesis{lowest(), lowest(), 0, 0, {}, 0};
  const u32 length = smaller(found.length, p.positions);
  for (u32 position = length + thread; position < p.positions; position += C.threads) {
    write_index(p.tokens, p.pad_id, request, result, position);
    write(p.log_probs, 0.0F, request, result, position);
  }
  if (thread != 0) return;
  if (result == 0) write_index(p.counts, count, request);
  write_index(p.lengths, found.length, request, result);
  write(p.scores, found.score, request, result);
  write(p.cum_log_probs, found.cum, request, result);
  const Packing packing = Packing::for_beams(slot.layout.beams);
  Link link = found.last;
  for (u32 position = smaller<u32>(found.steps, slot.layout.max_length); position-- > 0;) {
    if (position < length) {
      write_index(p.tokens, packing.token(link.parent_and_token), request, result, position);
      write(p.log_probs, link.log_prob, request, result, position);
    }
    const u32 parent = smaller(packing.parent(link.parent_and_token), beams - 1);
    if (position > 0) link = ptx::load(slot.links(position - 1) + parent);
  }
}

}  // namespace lathe::beam
