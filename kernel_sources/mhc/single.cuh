// mhc_fused, mhc_pre and mhc_head in one launch. R' stays in registers for one more round, while
// its sums cross the cluster, and is then collapsed. Sinkhorn waits until a block owns a warp's
// worth of tokens, which all blocks do in the same round.
#pragma once

#include "mhc/exchange.cuh"
#include "mhc/quantised_tiles.cuh"
#include "mhc/recount.cuh"

namespace lathe::mhc {

// Runs Sinkhorn if this round completes a warp's worth of the block's own tokens.
template <ProjectConfig C>
LATHE_INLINE void store_owned_gates(const Worker<C>& worker, u32 round, const Affine& affine,
                                    const Params& p) {
  constexpr u32 kPeriod = kWaitingTiles * C.splits;
  const Place<C>& place = worker.place;
  const bool is_last = worker.first + (round + 1) * kTile >= worker.end;
  if (place.warp != C.warps() / 2 || (round % kPeriod != kPeriod - 1 && !is_last)) return;
  const u32 lane = place.thread % kWarpSize;
  const u32 owned = round / kPeriod * kPeriod + lane / kTile * C.splits + place.split;
  const u32 token = worker.first + owned * kTile + lane % kTile;
  if (token >= worker.end) return;
  store_gates<C.shape>(Exchange<C>::owned_totals(owned) + lane % kTile, kTile, affine, p, token);
}

// Returns the thread's word of the result. The block must have passed a barrier since the round's
// totals were written.
template <ProjectConfig C>
LATHE_INLINE Word finish_round(const Worker<C>& worker, u32 round, const Streams<C.shape>& streams,
                               const Affine& affine, const Word& weight, const Params& p) {
  const Place<C>& place = worker.place;
  const u32 tile = worker.first + round * kTile;
  float pre[C.shape.streams] = {};
#pragma unroll
  for (int s = 0; C.keeps_pre() && s < C.shape.streams; ++s)
    pre[s] = p.pre.data == nullptr ? first_site_pre(s) : worker.kept_pre(tile, place.g)[s];
  Collapser<C.shape> collapser({Exchange<C>::urgent_totals(round) + place.g, kTile, p}, affine, p,
                               pre);
  const Word u = collapser.collapse(streams);
  Word result{};
  const auto store = [&] {
    if (!worker.has_work(tile)) return;
    result = collapser.normalise(u, weight);
    store_result<C.shape>(p, tile + place.g, place.column, result);
  };
  store();
  // Every warp of the cluster has the same totals of all the tile's tokens, and so votes alike.
  if (ptx::ballot(collapser.cancels() && tile + place.g < worker.end) != 0) [[unlikely]] {
    collapser.use_own_squares(Recount<C>::sum(collapser.squares_of(u)));
    store();
  }
  store_owned_gates(worker, round, affine, p);
  return result;
}

template <ProjectConfig C>
LATHE_INLINE void single(const Params& p) {
  Recount<C>::begin();
  Maxima<C>::begin();
  Exchange<C>::begin();
  Worker<C> worker(p);
  const Place<C>& place = worker.place;
  auto& affine = *reinterpret_cast<Affine*>(shared_words(C.affine_at()));
  Word& weight = *shared_words(C.norm_weight_at() + place.warp * 4 + place.q);
  if (p.weight != nullptr && place.g == 0)
    ptx::copy_async_past_l1(&weight, p.weight + 2 * place.column, place.exists(place.column));
  ptx::commit_copies();
  if (place.warp == 0) store_affine(affine, place.thread, load_affine<C.shape>(p, place.thread));
  QuantisedTiles<C> codes(worker, p);
  Exchange<C>::wait_for_peers();

  const u32 rounds = ceil_div<u32>(worker.end - worker.first, kTile);
  Streams<C.shape> before{};
  for (u32 round = 0; round <= rounds; ++round) {
    Streams<C.shape> streams = before;
    if (round < rounds) streams = worker.step(worker.first + round * kTile, round);
    if (round > 0) Exchange<C>::receive(place, round - 1);
    ptx::sync_block();  // this round's sums and the last one's totals are written
    // A given pre leaves no registers to keep the addresses in.
    const Place<C> sender{C.keeps_pre() ? ptx::hidden(place.thread) : place.thread};
    if (round < rounds) Exchange<C>::send(sender, round);
    if (round > 1) codes.relay(round - 2);
    if (round > 0)
      codes.take(round - 1, finish_round(worker, round - 1, before, affine, weight, p));
    before = streams;
  }
  codes.finish(rounds);
  ptx::wait_for_copies<0>();
}

}  // namespace lathe::mhc
