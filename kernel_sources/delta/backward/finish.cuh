// The backward pass's last kernel but the sums: it clears what no chunk writes, and runs the marked
// sequences again.
#pragma once

#include "delta/backward/exact.cuh"

namespace lathe::delta {

template <BackwardConfig B>
LATHE_INLINE void clear_token(const BackwardParams& p, u32 token) {
  constexpr RuleShape kShape = B.shape;
  const auto clear = [&](const TokenView& view, u32 heads, u32 width, DType dtype) {
    for (u32 i = ptx::thread_index(); i < heads * width && view.data != nullptr; i += B.kThreads)
      store_as(dtype, view.at(0, token, i / width) + i % width * (dtype == DType::f32 ? 4 : 2), 0);
  };
  const Gates& gates = p.scans.rule.gates;
  clear(p.dq, kShape.query_heads, kShape.key_dim, kShape.keys);
  clear(p.dk, kShape.key_heads, kShape.key_dim, kShape.keys);
  clear(p.dv, kShape.value_heads, kShape.value_dim, kShape.dtype);
  clear(p.dg, kShape.heads(), kShape.decays(), gates.views[Gates::kG].dtype);
  clear(p.dbeta, kShape.heads(), 1, gates.views[Gates::kBeta].dtype);
}

// Calls visit(i) with the whole block, for each of its share of the numbers below `count` for which
// is_wanted(i). The threads look at many at once, since most are not.
template <class Wanted, class Visit>
LATHE_INLINE void for_each_wanted(u32 count, u32 threads, const Wanted& is_wanted,
                                  const Visit& visit) {
  const u32 step = ptx::block_count();
#pragma unroll 1
  for (u32 first = ptx::block_index(); first < count; first += threads * step) {
    const u32 own = first + ptx::thread_index() * step;
    const bool wants = own < count && is_wanted(own);
    if (!ptx::any_on(1, threads, wants)) continue;
#pragma unroll 1
    for (u32 i = 0; i < threads && first + i * step < count; ++i) {
      if (ptx::any_on(1, threads, wants && i == ptx::thread_index())) visit(first + i * step);
    }
  }
}

template <BackwardConfig B>
LATHE_INLINE void finish_backward(const BackwardParams& p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const Sequences& all = p.scans.rule.sequences;
  if (all.cu_seqlens.columns != 0) {
    const u32 begin = start_of(all, 0);
    const u32 end = larger<u32>(start_of(all, all.count), begin);
    for (u32 i = ptx::block_index(); i < all.tokens - (end - begin); i += ptx::block_count())
      clear_token<B>(p, i < begin ? i : i - begin + end);
  }
  const auto clear = [](float* first, u32 count) {
    for (u32 i = ptx::thread_index(); i < count; i += B.kThreads) ptx::store(first + i, 0.0F);
  };
  for_each_wanted(
      p.chunk_count, B.kThreads,
      [&](u32 record) { return all.count == 0 || chunk_with(p.scans, record, 0).left == 0; },
      [&](u32 record) {
        clear(partial_rate<B>(p, record, 0, 0), B.rate_parts() * B.rate_row());
        clear(partial_bias<B>(p, record, 0, 0), B.bias_parts() * B.bias_row());
      });
  for_each_wanted(
      all.count * B.shape.key_heads, B.kThreads,
      [&](u32 i) { return p.marks == nullptr || ptx::load(p.marks + i) != 0; },
      [&](u32 i) { ExactBackward<B>(p).run(i / B.shape.key_heads, i % B.shape.key_heads); });
}

}  // namespace lathe::delta
