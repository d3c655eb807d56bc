// Prepares chunks all over the chip, each in one block for the heads that share its Q and K. Where
// the sequences are too few to fill the chip, these are mostly all chunks; choose_chunks decides.
// Otherwise they are those that summaries take, which need no Q. The first block makes the schedule
// instead.
#pragma once

#include "delta/prefill/channel_products.cuh"
#include "delta/prefill/move.cuh"
#include "delta/prefill/schedule.cuh"

namespace lathe::delta {

// The sets of heads that have the same Q and K.
template <PrefillConfig C>
struct SharingHeads {
  static constexpr u32 kCount = C.shape.heads() / C.sharing_heads();

  LATHE_INLINE static u32 first(const PrefillParams& p, u32 set) {
    return set * (p.rule.cyclic != 0 ? 1 : C.sharing_heads());
  }
  LATHE_INLINE static u32 step(const PrefillParams& p) { return p.rule.cyclic != 0 ? kCount : 1; }
};

template <PrefillConfig C>
LATHE_INLINE void store_ready_keys(const PrefillParams& p, const Chunk& chunk) {
  keys_of<C>(p, chunk.head(), true).template store_panels<C.key_panels()>(Stage<C>().k(), chunk);
  if constexpr (!C.sums_values())
    queries_of<C>(p, chunk.head(), true)
        .template store_panels<C.key_panels()>(Stage<C>().q(), chunk);
}

template <PrefillConfig C>
LATHE_INLINE void store_record(Word* record) {
  for_each_recorded(record, Stage<C>(), [](Word* to, const Word* from, bool recorded) {
    if (recorded) ptx::store_word(to, *from);
  });
}

// With one decay for each head, the heads share K K^T and Q K^T.
template <PrefillConfig C>
LATHE_INLINE void prepare_heads(const PrefillParams& p, Chunk chunk, ChunkGates<C>& gates) {
  const Stage<C> stage;
  convert_keys(stage, p.rule.l2norm != 0);
  sync_group(0);
  Sums keys;
  Sums queries;
  if constexpr (C.wgmma == 0) store_ready_keys<C>(p, chunk);
  multiply_by_keys(keys, stage, stage.k());
  if constexpr (!C.sums_values()) multiply_by_keys(queries, stage, stage.q());
  if constexpr (C.wgmma != 0) store_ready_keys<C>(p, chunk);  // while those run
  if constexpr (C.sums_values()) {
    Products<C.wgmma != 0>::template wait<0>(keys);
  } else {
    Products<C.wgmma != 0>::template wait<0>(keys, queries);
  }

#pragma unroll 1
  for (int left = C.sharing_heads(); left > 0; --left) {
    const Chunk next{chunk.stream + SharingHeads<C>::step(p), chunk.first, chunk.left};
    if (left > 1) gates.fetch(next);
    // Read anew for each head, or addresses would be worked out ahead of the loop and spilt.
    const GroupPlace here{0};
    const int warp = here.warp;
    const Sums gamma = decay_between(stage.vectors().log2_decay, warp);
    store_lower(stage, keys, gamma, warp);
    if constexpr (!C.sums_values()) store_scores(stage, queries, gamma, warp);
    const Tile diagonal = invert_diagonal<C>(stage.inverse(), here, stage.vectors().beta);
    substitute<C.wgmma != 0>(stage.inverse(), here, diagonal);
    sync_group(0);
    store_record<C>(chunk.record<C>(p));
    chunk = next;
    sync_group(0);  // the vectors are read out
    if (left > 1) gates.finish(stage.vectors());
    sync_group(0);
  }
}

template <PrefillConfig C>
LATHE_INLINE void prepare_chunk(const PrefillParams& p, const Chunk& chunk) {
  const RuleParams& rule = p.rule;
  const Stage<C> stage;
  keys_of<C>(p, chunk.head()).template fetch<C.key_panels()>(stage.k(), chunk);
  if constexpr (!C.sums_values())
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
    sync_group(0);  // all is read out
  } else {
    prepare_heads(p, chunk, gates);
  }
}

// The blocks take turns, since only the device knows how many such chunks there are.
template <PrefillConfig C>
LATHE_INLINE void prepare_fronts(const PrefillParams& p) {
  using Sets = SharingHeads<C>;
  u32 turn = ptx::block_index() - 1;
  Scheduler<kSchedule>(p).for_each_front([&](const Segment& whole, u32 chunks) {
#pragma unroll 1
    for (; turn < chunks * Sets::kCount; turn += ptx::block_count() - 1) {
      const u32 stream = whole.sequence * Chunk::kHeads + Sets::first(p, turn % Sets::kCount);
      const Chunk first{stream, whole.first, whole.length};
      prepare_chunk<C>(p, first.moved_by(static_cast<int>(turn / Sets::kCount) * kChunk));
    }
    turn -= chunks * Sets::kCount;
  });
}

template <PrefillConfig C>
LATHE_INLINE void prepare(const PrefillParams& p) {
  using Sets = SharingHeads<C>;
  if (ptx::block_index() == 0) return schedule<kSchedule>(p);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if constexpr (C.sums_values()) {
    prepare_fronts<C>(p);
  } else {
    // From the end, where L2 still has what the kernel before wrote.
    const u32 number = ptx::block_count() - 1 - ptx::block_index();
    const Chunk chunk = chunk_with(p, number / Sets::kCount, Sets::first(p, number % Sets::kCount));
    if (chunk.left > 0) prepare_chunk<C>(p, chunk);
  }
}

}  // namespace lathe::delta
