// The small inputs of 32 tokens, in shared memory, for a warp that takes a token in each lane.
#pragma once

#include "common/panel.cuh"
#include "mhc/backward/backward.h"
#include "mhc/gates.cuh"

namespace lathe::mhc {

template <BackwardConfig C>
class TokenInputs {
  static constexpr Shape kShape = C.shape;
  static constexpr int kN = kShape.streams;

 public:
  // Where each begins. What is absent is zero.
  static constexpr int kProjection = 0;
  static constexpr int kBase = kProjection + C.rows() + 1;
  static constexpr int kScale = kBase + C.rows();
  static constexpr int kProducts = kScale + 3;
  static constexpr int kPre = kProducts + C.products();
  static constexpr int kPost = kPre + kN;
  static constexpr int kComb = kPost + kN;
  static constexpr int kDpreOut = kComb + kN * kN;
  static constexpr int kDpostOut = kDpreOut + kN;
  static constexpr int kDcombOut = kDpostOut + kN;
  static constexpr int kKeptSums = kDcombOut + kN * kN;  // Sinkhorn's own
  static_assert(kKeptSums == C.token_inputs());

  // The whole block fetches them at once, since one after the other they would be most of its time.
  LATHE_INLINE TokenInputs(const BackwardParams& p, u32 token) : p_(p.forward) {
    const auto fetch = [&](int place, int count, const void* floats) {
#pragma unroll 1
      for (u32 i = ptx::thread_index() / kWarpSize; static_cast<int>(i) < count;
           i += C.kThreads / kWarpSize) {
        if (floats == nullptr) at(place + i) = 0;
        ptx::copy_float_async(&at(place + i), static_cast<const float*>(floats) + i,
                              floats != nullptr);
      }
    };
    const auto own = [&](const Tokens& all) {
      return all.data != nullptr ? all.at(token) : nullptr;
    };
    fetch(kProjection, C.rows() + 1, own(p_.projection));
    fetch(kBase, C.rows(), p_.base);
    fetch(kScale, kShape.scales(), p_.scale);
    if (C.has_first_pass()) fetch(kProducts, C.products(), p.products + u64{token} * C.products());
    fetch(kPre, kN, own(p_.pre));
    fetch(kPost, kN, own(p_.post));
    fetch(kComb, kN * kN, own(p_.comb));
    fetch(kDpreOut, kN, own(p_.pre_out));
    fetch(kDpostOut, kN, own(p_.post_out));
    fetch(kDcombOut, kN * kN, own(p_.comb_out));
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::sync_block();
    rho_ = rho_for<kShape>(squares(), p_);
  }

  LATHE_INLINE static float& at(u32 place) {
    return reinterpret_cast<float*>(ptx::shared_memory())[place * kWarpSize + lane_index()];
  }

  LATHE_INLINE static float product(int a, int b) {
    return at(kProducts + C.product_of(smaller(a, b), larger(a, b)));
  }
  LATHE_INLINE static float squares() { return at(kProjection + C.rows()); }
  LATHE_INLINE static float scale(int row) { return at(kScale + smaller(row / kN, 2)); }
  LATHE_INLINE float rho() const { return rho_; }
  LATHE_INLINE float z(int row) const { return rho_ * at(kProjection + row); }
  LATHE_INLINE float logit(int row) const { return ptx::fma(z(row), scale(row), at(kBase + row)); }

  // Those that sum the streams.
  LATHE_INLINE float pre(int stream) const {
    if (kShape.pre_form == PreForm::own) return sigmoid(logit(stream)) + p_.pre_eps;
    if (kShape.pre_form == PreForm::mean) return 1.0F / kN;
    return p_.pre.data != nullptr ? at(kPre + stream) : first_site_pre(stream);
  }

 private:
  const Params& p_;
  float rho_;
};

}  // namespace lathe::mhc
