// Prepares one chunk in each block, for the heads that share its Q and K. This is for prefills
// whose sequences are too few to fill the chip. The first block makes the schedule instead.
#pragma once

#include "delta/prefill/channel_products.cuh"
#include "delta/prefill/move.cuh"
#include "delta/prefill/schedule.cuh"

namespace lathe::delta {

template <PrefillConfig C>
LATHE_INLINE void store_ready_keys(const PrefillParams& p, const Chunk& chunk) {
  keys_of<C>(p, chunk.head(), true).template store_panels<C.key_panels()>(Stage<C>().k(), chunk);
  queries_of<C>(p, chunk.head(), true).template store_panels<C.key_panels()>(Stage<C>().q(), chunk);
}

template <PrefillConfig C>
LATHE_INLINE void store_record(Word* record) {
  for_each_recorded(record, Stage<C>(), [](Word* to, const Word* from, bool recorded) {
    if (recorded) ptx::store_word(to, *from);
  });
}

// With one decay for each head, the heads share K K^T and Q K^T.
template <PrefillConfig C>
LATHE_INLINE void prepare_heads(const PrefillParams& p, Chunk chunk, ChunkGates<C>& gates,
                                u32 head_step) {
  const Stage<C> stage;
  convert_keys(stage, p.rule.l2norm != 0);
  sync_group(0);
  Sums keys;
  Sums queries;
  if constexpr (C.wgmma == 0) store_ready_keys<C>(p, chunk);
  multiply_by_keys(keys, stage, stage.k());
  multiply_by_keys(queries, stage, stage.q());
  if constexpr (C.wgmma != 0) store_ready_keys<C>(p, chunk);  // while those run
  Products<C.wgmma != 0>::template wait<0>(keys, queries);

#pragma unroll 1
  for (int left = C.sharing_heads(); left > 0; --left) {
    Word* record = chunk.record<C>(p);
    chunk.stream += head_step;
    if (left > 1) gates.fetch(chunk);
    // Read anew for each head, or addresses would be worked out ahead of the loop and spilt.
    const GroupPlace here{0};
    const int warp = here.warp;
    const Sums gamma = decay_between(stage.vectors().log2_decay, warp);
    store_lower(stage, keys, gamma, warp);
    store_scores(stage, queries, gamma, warp);
    const Tile diagonal = invert_diagonal<C>(stage.inverse(), here, stage.vectors().beta);
    substitute<C.wgmma != 0>(stage.inverse(), here, diagonal);
    sync_group(0);
    store_record<C>(record);
    sync_group(0);  // the vectors are read out
    if (left > 1) gates.finish(stage.vectors());
    sync_group(0);
  }
}

template <PrefillConfig C>
LATHE_INLINE void prepare(const PrefillParams& p) {
  if (ptx::block_index() == 0) return schedule<kSchedule>(p);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  constexpr u32 kSets = C.shape.heads() / C.sharing_heads();
  const u32 number = ptx::block_index() - 1;
  const u32 head_step = p.rule.cyclic != 0 ? kSets : 1;
  const Chunk chunk =
      chunk_with(p, number / kSets, number % kSets * (p.rule.cyclic != 0 ? 1 : C.sharing_heads()));
  if (chunk.left == 0) return;

  const RuleParams& rule = p.rule;
  const Stage<C> stage;
  keys_of<C>(p, chunk.head()).template fetch<C.key_panels()>(stage.k(), chunk);
  queries_of<C>(p, chunk.head()).template fetch<C.key_panels()>(stage.q(), chunk);
  ptx::commit_copies();
  const GroupPlace place{0};
  ChunkGates<C> gates(rule.gates, place.warp);
  gates.fetch(chunk);
  gates.finish(stage.vectors());
  ptx::wait_for_copies<0>();
  if constexpr (C.shape.channel_decay != 0) {
    convert_keys_and_steps(rule, stage, chunk);
    sync_group(0);
    ChannelProducts<C>(stage, 0).run(chunk.left);
    store_ready_keys<C>(p, chunk);
    lasting_keys_of<C>(p, chunk.head())
        .template store_panels<C.key_panels()>(stage.lasting_k(), chunk);
    store_record<C>(chunk.record<C>(p));
  } else {
    prepare_heads(p, chunk, gates, head_step);
  }
}

}  // namespace lathe::delta
