// The second launch of log_softmax_topk. A block has one row.
#pragma once

#include "beam/search.cuh"

namespace lathe::beam {

struct ByLogit {
  LATHE_INLINE static auto scorer(u32 /*beam*/) {
    return [](float value) { return value; };
  }
  LATHE_INLINE static bool excludes(u32 /*token*/) { return false; }
};

template <SearchConfig C>
LATHE_INLINE void top(const StepParams& p) {
  using Key = KeyOf<C>;
  const u32 thread = ptx::thread_index();
  const u32 row = ptx::block_index();
  auto& normaliser = *reinterpret_cast<Normaliser*>(ptx::shared_memory() + C.selector_bytes());
  KeySelector<C> selector;
  ptx::sync_block();  // the selector is ready
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (thread >= C.threads - kWarpSize) {
    const Normaliser found = normaliser_of<C.scan>(p.summaries + u64{row} * C.scan.segments());
    if (thread == C.threads - 1) {
      normaliser = found;
      write(p.log_sum_exp, found.most + found.log_sum, row);
    }
  }
  const u32 count = search(selector, p, row, 1, ByLogit{}, [](const Key& /*floor*/) {});
  if (thread >= C.k) return;
  const bool exists = thread < count && normaliser.log_sum >= 0;
  const Key key = exists ? selector.list(1)[thread] : Key{};
  write(p.log_probs, exists ? normaliser.log_prob(key.value()) : lowest(), row, thread);
  write_index(p.tokens, exists ? i64{key.token()} : -1, row, thread);
}

}  // namespace lathe::beam
