// Sums a token's streams, in one block. With a norm, each thread reads its own sums back.
#pragma once

#include "mhc/staged/totals.cuh"

namespace lathe::mhc {

template <StagedConfig C>
LATHE_INLINE void staged_collapse(const Params& p) {
  constexpr int kColumns = Streams<C.shape>::kColumns;
  using Columns = Packed<C.shape.dtype, kColumns>;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const u32 tokens = smaller(p.pass_tokens, p.tokens - p.first_token);
  if (ptx::block_index() >= tokens) return;
  const u32 token = p.first_token + ptx::block_index();
  float pre[C.shape.streams];
#pragma unroll
  for (int s = 0; s < C.shape.streams; ++s)
    pre[s] = C.shape.projects() ? ptx::load(staged_pre<C>(p, ptx::block_index(), tokens) + s)
                                : given_pre<C.shape>(p, s, token);
  const auto for_each_word = [&](const auto& visit) {
#pragma unroll 2
    for (u32 column = ptx::thread_index() * kColumns; column < C.shape.hidden;
         column += C.kThreads * kColumns)
      visit(column, p.out.at(token) + column * size_of(C.shape.dtype));
  };

  float squares = 0;
  for_each_word([&](u32 column, char* out) {
    const Word u =
        Streams<C.shape>::load(C.shape.mixes() ? p.residual_out : p.residual, token, column)
            .collapse(pre);
    ptx::store_word(out, u);
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      squares =
          ptx::fma(unpack<C.shape.dtype>(u.part, i), unpack<C.shape.dtype>(u.part, i), squares);
  });
  if (p.weight == nullptr) return;

  auto* of_warps = reinterpret_cast<float*>(ptx::shared_memory());
  squares = sum_over_lanes<kWarpSize>(squares);
  if (ptx::thread_index() % kWarpSize == 0) of_warps[ptx::thread_index() / kWarpSize] = squares;
  ptx::sync_block();
  squares = sum_over_lanes<C.kThreads / kWarpSize>(
      of_warps[ptx::thread_index() % (C.kThreads / kWarpSize)]);
  const float factor = ptx::rsqrt(ptx::fma(squares, 1.0F / C.shape.hidden, p.norm_eps));
  for_each_word([&](u32 column, char* out) {
    const Columns u = Columns::load(out);
    const Columns weight = Columns::load(p.weight + column * size_of(C.shape.dtype));
    float values[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) values[i] = u[i] * factor * weight[i];
    Columns::round(values).store(out);
  });
}

}  // namespace lathe::mhc
