// One head's decay and write strength, from any of the gate forms.
#pragma once

#include "common/numbers.cuh"
#include "delta/rule.h"

namespace lathe::delta {

// Reading and using it are two steps, so that other work fits between them.
struct GateValue {
  u32 bits = 0;

  LATHE_INLINE static GateValue at(const GateView& gate, u32 sequence, u32 token, u32 head) {
    return from(gate, gate.view.at(sequence, token, head));
  }

  LATHE_INLINE static GateValue from(const GateView& gate, const char* address) {
    if (gate.dtype == DType::f32) return {ptx::load(reinterpret_cast<const u32*>(address))};
    if (gate.dtype == DType::none) return {};
    return {ptx::load(reinterpret_cast<const u16*>(address))};
  }

  LATHE_INLINE float value(const GateView& gate) const {
    const float wide = ptx::float_from_bits(gate.dtype == DType::f32 ? bits : bits << 16);
    return gate.dtype == DType::f16 ? unpack<DType::f16>(&bits, 0) : wide;
  }
};

// The hardware's exp is off by up to 2e-7 near 1, which would pile up in a state that decays
// slowly.
LATHE_INLINE float exp_of_decay(float g) {
  constexpr float kSeriesBelow = 1.0F / 32;
  const float tail = ptx::fma(g, ptx::fma(g, 1.0F / 24, 1.0F / 6), 0.5F);
  return g > -kSeriesBelow && g < kSeriesBelow ? ptx::fma(g, ptx::fma(g, tail, 1.0F), 1.0F)
                                               : ptx::exp(g);
}

LATHE_INLINE float softplus(float value) {
  constexpr float kLinearAbove = 20;
  return value > kLinearAbove ? value : ptx::log1p(ptx::exp(value));
}

constexpr float kLog2E = 1.442695041F;

// What was read for one token of one head. An absent value is zero.
struct GateValues {
  float given[Gates::kCount];

  LATHE_INLINE float alpha(const Gates& gates) const {
    if (gates.form != GateForm::linear) return exp_of_decay(log_alpha(gates));
    return gates.views[Gates::kG].dtype == DType::none ? 1 : given[Gates::kG];
  }

  LATHE_INLINE float beta(const Gates& gates) const {
    const float b = given[Gates::kBeta];
    if (gates.views[Gates::kBeta].dtype == DType::none) return 1;
    return gates.are_raw() ? gates.beta_scale * sigmoid(b) : b;
  }

  // It avoids the hardware's logarithm, whose error near 1 would pile up in a slow state.
  LATHE_INLINE float log2_alpha(const Gates& gates) const {
    return kLog2E * (gates.form == GateForm::linear ? ptx::log(alpha(gates)) : log_alpha(gates));
  }

  // The linear form has no logarithm here, so its callers must not use this.
  LATHE_INLINE float log_alpha(const Gates& gates) const {
    return log_alpha(gates.form, gates.lower_bound);
  }

  LATHE_INLINE float log_alpha(GateForm form, float lower_bound) const {
    if (form == GateForm::log) return given[Gates::kG];
    const float a = given[Gates::kG] + given[Gates::kDtBias];
    const float rate = ptx::exp(given[Gates::kALog]);
    return form == GateForm::raw ? -rate * softplus(a) : lower_bound * sigmoid(rate * a);
  }
};

}  // namespace lathe::delta
