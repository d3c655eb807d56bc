// How one token's decays, one for each key channel, reach shared memory. A warp does the work.
#pragma once

#include "delta/decode.h"
#include "delta/gates.cuh"

namespace lathe::delta {

template <DecodeConfig C>
class ChannelGates {
  static constexpr int kEach = C.decay_columns() / kWarpSize;

 public:
  LATHE_INLINE void start(const Gates& gates, u32 sequence, u32 token, u32 head, int lane) {
    const auto load = [&](const GateView& gate, GateValue* values) {
      const char* first = gate.view.at(sequence, token, head);
      const int size = gate.dtype == DType::f32 ? 4 : 2;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int column = i * kWarpSize + lane;
        if (column < C.shape.key_dim) values[i] = GateValue::from(gate, first + column * size);
      }
    };
    load(gates.views[Gates::kG], g_);
    load(gates.views[Gates::kDtBias], dt_bias_);
  }

  // `gates` has the head's A_log. For replay, the alphas are followed by their logarithms.
  LATHE_INLINE void finish(const RuleParams& p, GateValues gates, float* alphas, int lane) const {
    const auto in_form = [&](GateForm form) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        gates.given[Gates::kG] = g_[i].value(p.gates.views[Gates::kG]);
        gates.given[Gates::kDtBias] = dt_bias_[i].value(p.gates.views[Gates::kDtBias]);
        const float log_alpha = gates.log_alpha(form, p.gates.lower_bound);
        const int column = i * kWarpSize + lane;
        alphas[column] =
            form == GateForm::linear ? gates.given[Gates::kG] : exp_of_decay(log_alpha);
        if constexpr (C.replays()) alphas[C.decay_columns() + column] = log_alpha;
      }
    };
    // With no branch between them, the columns' chains of exponentials overlap.
    if (p.gates.form == GateForm::bounded) {
      in_form(GateForm::bounded);
    } else if (p.gates.form == GateForm::raw) {
      in_form(GateForm::raw);
    } else {
      in_form(p.gates.form == GateForm::log ? GateForm::log : GateForm::linear);
    }
  }

 private:
  GateValue g_[larger(kEach, 1)];
  GateValue dt_bias_[larger(kEach, 1)];
};

}  // namespace lathe::delta
