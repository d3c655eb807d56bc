// From the gradients of log alpha and of beta to those of the gates as they were given.
#pragma once

#include "common/packed.cuh"
#include "delta/gates.cuh"

namespace lathe::delta {

// Of log alpha. They are zero where alpha is zero in fp32.
struct DecaySlopes {
  float by_gate;  // and so by dt_bias
  float by_a_log;

  // `a` is g plus any dt_bias, and `rate` is exp(A_log).
  LATHE_INLINE static DecaySlopes at(GateForm form, float a, float rate, float lower_bound) {
    constexpr float kFlatBeyond = 87;
    if (form == GateForm::log) return {1, 0};
    if (form == GateForm::linear) return {ptx::size(a) > 0x1p-100F ? ptx::reciprocal(a) : 0, 0};
    if (form == GateForm::raw) {
      const float log_alpha = -rate * softplus(a);
      if (log_alpha < -kFlatBeyond) return {0, 0};
      return {-rate * sigmoid(a), log_alpha};
    }
    const float argument = ptx::clamp_size(rate * a, kFlatBeyond);
    const float slope = lower_bound * sigmoid_slope(argument);
    return {slope * rate, slope * argument};
  }
};

LATHE_INLINE float beta_slope(const Gates& gates, float given) {
  return gates.are_raw() ? gates.beta_scale * sigmoid_slope(given) : 1;
}

// The gates of one head of one token, with one of its decays.
class TokenGates {
 public:
  LATHE_INLINE TokenGates(const Gates& gates, u32 sequence, u32 token, u32 head, u32 channel = 0) {
#pragma unroll
    for (int i = 0; i < Gates::kCount; ++i) {
      const GateView& gate = gates.views[i];
      const bool has_channels = i == Gates::kG || i == Gates::kDtBias;
      loaded_[i] = GateValue::from(
          gate, gate.view.at(sequence, token, head) + (has_channels ? offset(gate, channel) : 0));
    }
  }

  LATHE_INLINE static u32 offset(const GateView& gate, u32 channel) {
    return channel * (gate.dtype == DType::f32 ? 4 : 2);
  }

  LATHE_INLINE GateValues values(const Gates& gates) const {
    GateValues all;
#pragma unroll
    for (int i = 0; i < Gates::kCount; ++i) all.given[i] = loaded_[i].value(gates.views[i]);
    return all;
  }

  LATHE_INLINE DecaySlopes decay_slopes(const Gates& gates) const {
    const GateValues all = values(gates);
    return DecaySlopes::at(gates.form, all.given[Gates::kG] + all.given[Gates::kDtBias],
                           ptx::exp(all.given[Gates::kALog]), gates.lower_bound);
  }

 private:
  GateValue loaded_[Gates::kCount];
};

}  // namespace lathe::delta
