// The groups that prepare chunks, and the start of every kernel that has them.
//
// Groups of four warps form a pipeline, and a chunk moves on by one place at each barrier:
//
//   second helper   fetches Q, K and the gates
//   first helper    converts them, and multiplies K K^T and Q K^T
//   second helper   inverts
//   each other      takes 64 rows of the state through it
//
// Where registers or shared memory are short, one helper does the work of both. For chunks that the
// first launch has prepared, one helper only fetches. With a decay for each channel it fetches and
// converts, and the groups of state do the rest.
#pragma once

#include "delta/prefill/channel_products.cuh"
#include "delta/prefill/inverse.cuh"
#include "delta/prefill/load.cuh"

namespace lathe::delta {

// The first helper is the slowest stage. So it releases a chunk to the groups of state only after
// it has started the next chunk's products, which would otherwise queue behind theirs. The fence of
// that chunk's conversion has published the scores by then.
template <PrefillConfig C>
LATHE_INLINE void multiply_chunks(const PrefillParams& p) {
  const GroupPlace place{static_cast<u32>(C.groups)};
  const u32 count = uniform(Work<C>::chunked_count(p));
  if (ptx::block_index() >= count) return;
  ptx::wait_for_phase(&Barriers<C>::get().first, 0);
  const RowWords row;
  Stage<C> stage;
  bool is_first = true;
  const auto release_previous = [&] {
    if (!is_first) stage.template after<-1>().mark_ready();
  };
#pragma unroll 1
  for (u32 work = kSameWork; work == kSameWork || work < count;) {
    convert_keys(stage, p.rule.l2norm != 0, row);
    const u32 next_work = stage.vectors().next_work;
    multiply_keys(stage, static_cast<int>(ptx::hidden(place.warp)), release_previous);
    work = uniform(next_work);
    stage.wait_until_free();
    stage = stage.template after<1>();
    is_first = false;
  }
  Products<C.wgmma != 0>::publish();
  release_previous();
}

// What the only helper does to a chunk before it inverts.
template <PrefillConfig C>
LATHE_INLINE void multiply_alone(const RuleParams& p, Stage<C> stage, const Chunk& chunk,
                                 GroupPlace place) {
  if constexpr (C.prepared != 0) {
    Products<C.wgmma != 0>::publish();
  } else if constexpr (C.shape.channel_decay != 0) {
    convert_keys_and_steps(p, stage, chunk);
  } else {
    convert_keys(stage, p.l2norm != 0);
    multiply_keys(stage, place.warp, [] {});
  }
}

// `stage` is that of the chunk to invert, and `early` counts the rounds until there is one.
template <PrefillConfig C>
LATHE_INLINE void load_and_invert_chunks(const PrefillParams& p) {
  constexpr u32 kGroup = C.groups + C.helpers - 1;
  const GroupPlace place{kGroup};
  Loader<C> loader(p, place);
  Stage<C> stage = Stage<C>().template after<-C.lead()>();
  Chunk fetched{};
#pragma unroll 1
  for (int early = C.lead();; early = larger(early - 1, 0), stage = stage.template after<1>()) {
    const Stage<C> loading = stage.template after<C.lead()>();
    if (C.lead() > 0 && early == 0 && !loader.fetched(C.lead() - 1)) break;
    if (early == 0) {
      stage.wait_until_free();
    } else if (C.sums_values()) {
      sync_group(kGroup);  // for Loader::has_forgotten
    }
    if (C.helpers == 2 && early == 1) ptx::arrive(&Barriers<C>::get().first);
    const Chunk chunk = C.lead() == 0 ? loader.newest() : fetched;
    fetched = loader.newest();
    loader.fetch_keys(loading);
    if constexpr (C.shape.channel_decay != 0 && C.prepared == 0)
      prefetch_channel_gates<C>(p.rule.gates, fetched);
    if constexpr (C.lead() == 0) {
      if (!loader.fetched(0)) break;
      loader.wait_for_keys();
      loader.finish_chunk(loading);
      sync_group(kGroup);
    }

    if (C.helpers == 1 && early == 0) multiply_alone(p.rule, stage, chunk, place);
    const bool inverts = C.prepared == 0 && C.shape.channel_decay == 0 && early == 0;
    Tile diagonal{};
    if (inverts) diagonal = invert_diagonal<C>(stage.inverse(), place, stage.vectors().beta);
    // Here the warps that have the gates would be waiting for the others.
    if constexpr (C.lead() > 0) loader.finish_chunk(loading);
    if (inverts) {
      substitute<C.wgmma != 0>(stage.inverse(), place, diagonal);
      Products<C.wgmma != 0>::publish();
    }
    if (early == 0) stage.mark_ready();
    loader.fetch_gates();
    loader.wait_for_keys();
  }
}

// The registers for each thread of a group. All groups start with the same share of the 512 that a
// lane has on an SM. With three or four groups, the helpers then give some of theirs to the state.
struct RegisterBudget {
  int state;
  int multiplying;
  int loading;
};

constexpr RegisterBudget register_budget(const PrefillConfig& config) {
  if (config.groups == 1) return {.state = 240, .multiplying = 136, .loading = 128};
  if (config.helpers == 2) return {.state = 192, .multiplying = 80, .loading = 48};
  if (config.shape.channel_decay != 0 && config.prepared == 0)
    return {.state = 200, .multiplying = 0, .loading = 104};
  if (config.sums_values()) return {.state = 224, .multiplying = 0, .loading = 56};
  return {.state = 216, .multiplying = 0, .loading = 72};
}

// hold(group) is the work of a group that holds state.
template <PrefillConfig C, class Hold>
LATHE_INLINE void run_pipeline(const PrefillParams& p, const Hold& hold) {
  constexpr bool kRebalances = C.wgmma != 0 && C.groups + C.helpers > 2;
  constexpr RegisterBudget kBudget = register_budget(C);
  const u32 group = uniform(ptx::thread_index() / kGroupThreads);
  Barriers<C>::init();
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (group < C.groups) {
    if constexpr (kRebalances) ptx::take_registers<kBudget.state>();
    hold(group);
  } else if (C.helpers == 2 && group == C.groups) {
    if constexpr (kRebalances && C.helpers == 2) ptx::give_up_registers<kBudget.multiplying>();
    multiply_chunks<C>(p);
  } else {
    if constexpr (kRebalances) ptx::give_up_registers<kBudget.loading>();
    load_and_invert_chunks<C>(p);
  }
}

}  // namespace lathe::delta
