// The gated delta rule in chunks of 64 tokens. docs/delta.md has the formulas.
//
// Groups of four warps form a pipeline, and a chunk moves on by one place at each barrier:
//
//   second helper   fetches Q, K and the gates
//   first helper    converts them, and multiplies K K^T and Q K^T
//   second helper   inverts
//   each other      takes 64 rows of the state through it, with their columns of V and O
//
// Where registers or shared memory are short, one helper does the work of both. For chunks that the
// first launch has prepared, one helper only fetches and converts.
//
// Operands are fp16 even for bf16 data: on repeated keys, the terms of a chunk cancel, and U alone
// in bf16 would cost 1% of the result.
#pragma once

#include "delta/prefill_carry.cuh"
#include "delta/prefill_convert.cuh"
#include "delta/prefill_inverse.cuh"
#include "delta/prefill_load.cuh"
#include "delta/prefill_products.cuh"
#include "delta/prefill_summary.cuh"

namespace lathe::delta {

// At the end, each helper also meets the last barrier that the state's groups have arrived at.
template <PrefillConfig C>
LATHE_INLINE void multiply_chunks(const RuleParams& p) {
  const GroupPlace place{static_cast<u32>(C.groups)};
  Stage<C> stage;
  sync_helpers();
#pragma unroll 1
  for (; stage.exists(); stage = stage.template after<1>()) {
    convert_keys(stage, p.l2norm != 0);
    multiply_keys(stage, static_cast<int>(ptx::hidden(place.warp)));
    stage.wait_until_free();
  }
  stage.wait_until_free();
  if (C.stages > 1) stage.template after<1>().wait_until_free();
}

// The first fetches stand apart from the loop, so that no barrier in it is under a condition:
// compute-sanitizer misreads those.
template <PrefillConfig C>
LATHE_INLINE void load_and_invert_chunks(const PrefillParams& p) {
  constexpr u32 kGroup = C.groups + C.helpers - 1;
  const GroupPlace place{kGroup};
  Loader<C> loader(p, place);
  Stage<C> stage;
  Stage<C> first;
#pragma unroll
  for (int early = C.lead(); early > 0; --early, first = first.template after<1>()) {
    if (C.helpers == 2 && early == 1) sync_helpers();
    loader.fetch_keys(first);
    loader.finish_chunk(first);
    loader.wait_for_keys();
  }
#pragma unroll 1
  for (;; stage = stage.template after<1>()) {
    const Stage<C> loading = stage.template after<C.lead()>();
    stage.wait_until_free();
    if constexpr (C.lead() == 0) {
      loader.fetch_keys(loading);
      loader.finish_chunk(loading);
      loader.wait_for_keys();
      sync_group(kGroup);
    }
    if (!loader.fetched(larger(C.lead() - 1, 0))) break;
    if constexpr (C.lead() > 0) loader.fetch_keys(loading);

    if (C.helpers == 1) convert_keys(stage, p.rule.l2norm != 0);
    constexpr bool kInverts = C.prepared == 0;
    if (kInverts && C.helpers == 1) multiply_keys(stage, place.warp);
    Tile diagonal{};
    if (kInverts)
      diagonal = invert_diagonal<C.wgmma != 0>(stage.inverse(), place, stage.vectors().beta);
    // Here the warps that have the gates would be waiting for the others.
    if constexpr (C.lead() > 0) loader.finish_chunk(loading);
    if (kInverts) {
      substitute<C.wgmma != 0>(stage.inverse(), place, diagonal);
      Products<C.wgmma != 0>::publish();
    }
#pragma unroll
    for (int group = 0; group < C.groups; ++group) stage.mark_ready(group);
    loader.wait_for_keys();
  }
  if (C.stages > 1) stage.template after<1>().wait_until_free();
}

template <PrefillConfig C>
LATHE_INLINE void prefill(const PrefillParams& p) {
  // All groups start with the same share of the 512 registers that a lane has on an SM.
  constexpr int kGroups = C.groups + C.helpers;
  constexpr bool kRebalances = C.wgmma != 0 && kGroups > 2;
  const u32 group = uniform(ptx::thread_index() / kGroupThreads);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (group < C.groups) {
    if constexpr (kRebalances)
      ptx::take_registers<kGroups == 4 ? 192 : C.groups == 2 ? 216 + 8 * C.summarises : 240>();
    if constexpr (C.summarises != 0) {
      summarise_segments<C>(p, group);
    } else {
      carry_states<C>(p, group);
    }
  } else if (C.helpers == 2 && group == C.groups) {
    if constexpr (kRebalances) ptx::give_up_registers<kGroups == 4 ? 80 : 136>();
    multiply_chunks<C>(p.rule);
  } else {
    if constexpr (kRebalances)
      ptx::give_up_registers<kGroups == 4 ? 48 : C.groups == 2 ? 72 - 16 * C.summarises : 128>();
    load_and_invert_chunks<C>(p);
  }
  // compute-sanitizer loses track of named barriers once some of a block's warps have exited.
  ptx::sync_block();
}

}  // namespace lathe::delta
