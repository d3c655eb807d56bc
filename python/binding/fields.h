// Each op's arguments, in the order that the extension's functions take them.
#pragma once

#include <array>
#include <cstddef>

#include "lathe/lathe.h"

namespace lathe::python {

struct Field {
  enum class Kind { tensor, real, integer, text, workspace };

  const char* name;
  Kind kind;
  std::size_t offset;
};

#define FIELD(kind, name) \
  Field { #name, Field::Kind::kind, offsetof(Args, name) }

struct Norm {
  using Args = lathe_norm_args;
  static constexpr std::array kFields{FIELD(tensor, x),
                                      FIELD(tensor, out),
                                      FIELD(tensor, weight),
                                      FIELD(tensor, bias),
                                      FIELD(tensor, residual),
                                      FIELD(tensor, residual_out),
                                      FIELD(tensor, gate),
                                      FIELD(tensor, rstd),
                                      FIELD(tensor, mean),
                                      FIELD(tensor, variance),
                                      FIELD(real, eps),
                                      FIELD(integer, axes),
                                      FIELD(integer, weight_offset),
                                      FIELD(integer, gate_mode),
                                      FIELD(integer, rounding),
                                      FIELD(integer, batch_invariant),
                                      FIELD(text, config)};
};

struct NormBackward {
  using Args = lathe_norm_backward_args;
  static constexpr std::array kFields{FIELD(tensor, x),
                                      FIELD(tensor, dy),
                                      FIELD(tensor, dresidual),
                                      FIELD(tensor, weight),
                                      FIELD(tensor, rstd),
                                      FIELD(tensor, mean),
                                      FIELD(tensor, variance),
                                      FIELD(tensor, dx),
                                      FIELD(tensor, dweight),
                                      FIELD(tensor, dbias),
                                      FIELD(real, eps),
                                      FIELD(integer, axes),
                                      FIELD(integer, weight_offset),
                                      FIELD(integer, batch_invariant),
                                      FIELD(text, config),
                                      FIELD(workspace, workspace)};
};

#define STATE_FIELDS                                                                   \
  FIELD(tensor, cu_seqlens), FIELD(tensor, initial_state), FIELD(tensor, final_state), \
      FIELD(tensor, pool), FIELD(tensor, indices), FIELD(tensor, write_indices),       \
      FIELD(tensor, accepted), FIELD(tensor, has_initial_state), FIELD(integer, first_valid_slot)

struct GatedDelta {
  using Args = lathe_gated_delta_args;
  static constexpr std::array kFields{FIELD(tensor, q),
                                      FIELD(tensor, k),
                                      FIELD(tensor, v),
                                      FIELD(tensor, out),
                                      FIELD(tensor, g),
                                      FIELD(tensor, beta),
                                      FIELD(tensor, A_log),
                                      FIELD(tensor, dt_bias),
                                      STATE_FIELDS,
                                      FIELD(integer, gate_form),
                                      FIELD(integer, double_beta),
                                      FIELD(integer, l2norm),
                                      FIELD(integer, head_map),
                                      FIELD(real, scale),
                                      FIELD(text, config),
                                      FIELD(tensor, checkpoint_cu_starts),
                                      FIELD(tensor, checkpoints),
                                      FIELD(tensor, checkpoint_indices),
                                      FIELD(integer, checkpoint_interval),
                                      FIELD(integer, batch_invariant),
                                      FIELD(workspace, workspace)};
};

struct CausalConv {
  using Args = lathe_causal_conv1d_args;
  static constexpr std::array kFields{
      FIELD(tensor, x), FIELD(tensor, out),   FIELD(tensor, weight), FIELD(tensor, bias),
      STATE_FIELDS,     FIELD(integer, silu), FIELD(text, config)};
};

#undef STATE_FIELDS
#undef FIELD

}  // namespace lathe::python
