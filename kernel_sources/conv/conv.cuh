// The causal depthwise convolution:
//
//   out[t, c] = act(bias[c] + sum_j weight[c, j] x[t - (width - 1) + j, c])
//
// The first blocks take the start of each sequence. The others take the tokens after it, and need
// only x. All add in the same order, so a token's bits do not depend on which of them takes it.
#pragma once

#include "conv/runs.cuh"
#include "conv/start.cuh"
#include "conv/tiles.cuh"

namespace lathe::conv {

template <ConvConfig C>
LATHE_INLINE void convolve(const ConvParams& p) {
  const u32 start_blocks = p.sequences.count * C.blocks_per_start();
  if (ptx::block_index() < start_blocks) {
    convolve_start<C>(p, ptx::block_index());
  } else if constexpr (C.shape.channels_first != 0) {
    convolve_runs<C>(p, ptx::block_index() - start_blocks);
  } else {
    convolve_tile<C>(p, ptx::block_index() - start_blocks);
  }
}

}  // namespace lathe::conv
