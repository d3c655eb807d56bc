// What the host and the delta rule's kernels agree on.
#pragma once

#include "common/sequences.h"

namespace lathe::delta {

// The values are those of lathe_gate_form.
enum class GateForm : int { log, linear, raw, bounded };

// A model's constants.
struct RuleShape {
  int query_heads;
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  DType dtype = DType::none;  // of v
  DType state;
  DType keys = dtype;  // of q and k
  DType out = dtype;
  int channel_decay = 0;  // each column of the state has an alpha of its own

  constexpr int heads() const { return larger(query_heads, value_heads); }
  constexpr int decays() const { return channel_decay != 0 ? key_dim : 1; }
  constexpr int state_row_bytes() const { return key_dim * size_of(state); }
};

template <RuleShape kShape>
constexpr char* state_row(const StateView& states, u32 slot, u32 head, u32 row) {
  return states.data + slot * states.slot_stride +
         u64{head * kShape.value_dim + row} * kShape.state_row_bytes();
}

// A gate is read once a token, so its dtype and form need not be compiled in.
struct GateView {
  TokenView view;
  DType dtype;
};

struct Gates {
  enum { kG, kBeta, kALog, kDtBias, kCount };

  GateView views[kCount];
  GateForm form;
  float beta_scale;
  float lower_bound;

  constexpr bool are_raw() const { return form >= GateForm::raw; }
};

struct RuleParams {
  TokenView q;
  TokenView k;
  TokenView v;
  TokenView out;
  Gates gates;
  Sequences sequences;
  Checkpoints checkpoints;
  float scale;
  int l2norm;
  int cyclic;

  // Which of `count` heads serves this one of `heads`.
  constexpr u32 head_in(u32 count, u32 head, u32 heads) const {
    return cyclic != 0 ? head % count : head / (heads / count);
  }
};

constexpr float kL2NormEps = 1e-6F;

}  // namespace lathe::delta
