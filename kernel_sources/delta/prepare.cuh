// Prepares one chunk in each block, for the heads that share its Q and K. This is for prefills
// whose sequences are too few to fill the chip. The first block makes the schedule instead.
#pragma once

#include "delta/prefill_convert.cuh"
#include "delta/prefill_gates.cuh"
#include "delta/prefill_inverse.cuh"
#include "delta/prefill_products.cuh"
#include "delta/schedule.cuh"

namespace lathe::delta {

// The chunk that has this record. It has no tokens if there is none.
LATHE_INLINE Chunk chunk_with(const PrefillParams& p, u32 record, u32 head) {
  const Sequences& all = p.rule.sequences;
  const auto first_record = [&](int n) {
    return n * p.sequence_records + static_cast<u32>(start_of(all, n)) / kChunk;
  };
  const int n = last_that(0, all.count, [&](int middle) { return first_record(middle) <= record; });
  const Span span = span_of(all, n);
  const i64 done = (i64{record} - first_record(n)) * kChunk;
  if (done < 0 || done >= span.length) return {};
  return {n * Chunk::kHeads + head, span.first + static_cast<int>(done),
          span.length - static_cast<int>(done)};
}

template <PrefillConfig C>
LATHE_INLINE void prepare(const PrefillParams& p) {
  if (ptx::block_index() == 0) {
    if (ptx::thread_index() < kWarpSize) schedule<ScheduleConfig{kShortestSegment}>(p);
    return;
  }
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  constexpr u32 kSets = C.shape.heads() / C.sharing_heads();
  const u32 number = ptx::block_index() - 1;
  const u32 head_step = p.rule.cyclic != 0 ? kSets : 1;
  Chunk chunk =
      chunk_with(p, number / kSets, number % kSets * (p.rule.cyclic != 0 ? 1 : C.sharing_heads()));
  if (chunk.left == 0) return;

  const RuleParams& rule = p.rule;
  const Stage<C> stage;
  const auto fetch = [&](Panel to, const TokenView& view, u32 heads) {
    char* from = PanelWords::own(view, chunk.sequence(), chunk.first,
                                 rule.head_in(heads, chunk.head(), C.shape.heads()));
    PanelWords::fetch<C.key_panels()>(to, from, view.token_stride, chunk.left, C.shape.key_dim);
  };
  fetch(stage.k(), rule.k, C.shape.key_heads);
  fetch(stage.q(), rule.q, C.shape.query_heads);
  ptx::commit_copies();
  ChunkGates gates(rule.gates);
  gates.fetch(chunk);
  gates.finish(stage.vectors());
  ptx::wait_for_copies<0>();
  convert_keys(stage, rule.l2norm != 0);

#pragma unroll 1
  for (int left = C.sharing_heads(); left > 0; --left) {
    Word* record = chunk.record<C>(p);
    chunk.stream += head_step;
    if (left > 1) gates.fetch(chunk);
    multiply_keys(stage);
    invert_diagonal<C.wgmma != 0>(stage.inverse(), 0, stage.vectors().beta);
    substitute<C.wgmma != 0>(stage.inverse(), 0);
    sync_group(0);
    for_each_recorded(record, stage,
                      [](Word* to, const Word* from) { ptx::store_word(to, *from); });
    // The warp that has read the decays out is the one that writes them.
    ptx::sync_warp();
    if (left > 1) gates.finish(stage.vectors());
  }
}

}  // namespace lathe::delta
