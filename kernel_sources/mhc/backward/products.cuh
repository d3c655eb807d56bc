// The first of two passes. A warp multiplies a token's streams, as pre saw them, with each other
// and with dout weight.
#pragma once

#include "common/packed.cuh"
#include "common/panel.cuh"
#include "mhc/backward/backward.h"

namespace lathe::mhc {

template <BackwardConfig C>
LATHE_INLINE void backward_products(const BackwardParams& p) {
  constexpr Shape kShape = C.shape;
  constexpr int kN = kShape.streams;
  constexpr int kColumns = kWordBytes / size_of(kShape.dtype);
  using Columns = Packed<kShape.dtype, kColumns>;
  const Params& forward = p.forward;
  const Tokens& streams = kShape.mixes() ? forward.residual_out : forward.residual;
  const u32 token = ptx::block_index() * (C.kThreads / kWarpSize) + ptx::thread_index() / kWarpSize;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (token >= forward.tokens) return;

  float sums[C.products()] = {};
#pragma unroll 2
  for (u32 byte = lane_index() * kWordBytes; byte < kShape.hidden * size_of(kShape.dtype);
       byte += kWarpSize * kWordBytes) {
    Columns rows[kN + 1];
#pragma unroll
    for (int s = 0; s < kN; ++s) rows[s] = Columns::load(streams.at(token, s) + byte);
    rows[kN] = Columns::load(forward.out.at(token) + byte, forward.out.data != nullptr);
    const Columns weight = Columns::load(forward.weight + byte, forward.weight != nullptr);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
#pragma unroll
      for (int b = 0; b <= kN; ++b) {
        const float value =
            b == kN && forward.weight != nullptr ? rows[b][i] * weight[i] : rows[b][i];
#pragma unroll
        for (int a = 0; a < kN; ++a) {
          if (a <= b)
            sums[C.product_of(a, b)] = ptx::fma(rows[a][i], value, sums[C.product_of(a, b)]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < C.products(); ++i) {
    const float sum = sum_over_lanes<kWarpSize>(sums[i]);
    if (lane_index() == 0) ptx::store(p.products + u64{token} * C.products() + i, sum);
  }
}

}  // namespace lathe::mhc
