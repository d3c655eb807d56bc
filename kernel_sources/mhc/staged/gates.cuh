// From the projection's sums to the gates.
#pragma once

#include "mhc/staged/totals.cuh"

namespace lathe::mhc {

template <StagedConfig C>
LATHE_INLINE void staged_gates(const Params& p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const u32 tokens = smaller(p.pass_tokens, p.tokens - p.first_token);
  const Totals<C> totals(p, ptx::block_index() * kWarpSize, tokens);
  const u32 token = ptx::block_index() * kWarpSize + ptx::thread_index();
  if (ptx::thread_index() >= kWarpSize || token >= tokens) return;
#pragma unroll
  for (int s = 0; s < C.shape.streams; ++s)
    ptx::store(staged_pre<C>(p, token, tokens) + s, totals.pre(s, p.first_token + token));
  if (p.projection.data != nullptr) store_projection<C.shape>(totals, p, p.first_token + token);
  if constexpr (C.shape.has_gates())
    store_gates<C.shape>([&](int row) { return totals.logit(row); }, p, p.first_token + token);
}

}  // namespace lathe::mhc
