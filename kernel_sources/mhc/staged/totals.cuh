// Adds up the sums of 32 tokens over the splits, for the block's first warp to take a token a lane.
#pragma once

#include "mhc/gates.cuh"
#include "mhc/staged/staged.h"

namespace lathe::mhc {

template <StagedConfig C>
class Totals {
 public:
  // The whole block calls it. `first` counts from the start of the pass, which has this many
  // tokens.
  LATHE_INLINE Totals(const Params& p, u32 first, u32 tokens) : p_(p) {
    const u32 token = first + ptx::thread_index() % kWarpSize;
    const auto* partials = reinterpret_cast<const float*>(p.partials) + token;
#pragma unroll 2
    for (u32 i = ptx::thread_index() / kWarpSize; i < C.sums(); i += C.kThreads / kWarpSize) {
      float sum = 0;
#pragma unroll 8
      for (u32 split = 0; split < C.splits(); ++split)
        sum += token < tokens ? ptx::load(partials + u64{split * C.sums() + i} * tokens) : 0;
      at(i) = sum;
    }
    ptx::sync_block();
    rho_ = rho_for<C.shape>(squares(), p);
  }

  LATHE_INLINE static float& at(u32 sum) {
    return reinterpret_cast<float*>(
        ptx::shared_memory())[sum * kWarpSize + ptx::thread_index() % kWarpSize];
  }

  LATHE_INLINE static float projected(int row) { return at(row); }
  LATHE_INLINE static float squares() { return at(C.shape.rows()); }
  LATHE_INLINE float logit(int row) const {
    const float scale = ptx::load(p_.scale + smaller(row / C.shape.streams, 2));
    return ptx::fma(rho_ * at(row), scale, ptx::load(p_.base + row));
  }

  // Those that sum the streams.
  LATHE_INLINE float pre(int stream, u32 token) const {
    return C.shape.pre_form == PreForm::own ? sigmoid(logit(stream)) + p_.pre_eps
                                            : given_pre<C.shape>(p_, stream, token);
  }

 private:
  const Params& p_;
  float rho_;
};

// Where the workspace has those of a token of the pass.
template <StagedConfig C>
LATHE_INLINE float* staged_pre(const Params& p, u32 token, u32 tokens) {
  return reinterpret_cast<float*>(p.partials) + u64{tokens} * C.splits() * C.sums() +
         token * C.shape.streams;
}

}  // namespace lathe::mhc
