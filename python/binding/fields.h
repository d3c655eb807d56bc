// Each op's arguments, in the order that the extension's functions take them. Where a family has
// wanted(args, output), that gives the shape and dtype of an output to allocate, or an absent
// tensor.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "lathe/lathe.h"

namespace lathe::python {

struct Field {
  enum class Kind { tensor, output, real, integer, text, workspace };

  const char* name;
  Kind kind;
  std::size_t offset;
};

#define FIELD(kind, name) \
  Field { #name, Field::Kind::kind, offsetof(Args, name) }

struct Norm {
  using Args = lathe_norm_args;
  static constexpr std::array kFields{FIELD(tensor, x),
                                      FIELD(output, out),
                                      FIELD(tensor, weight),
                                      FIELD(tensor, bias),
                                      FIELD(tensor, residual),
                                      FIELD(output, residual_out),
                                      FIELD(tensor, gate),
                                      FIELD(output, rstd),
                                      FIELD(output, mean),
                                      FIELD(output, variance),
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
                                      FIELD(output, dx),
                                      FIELD(output, dweight),
                                      FIELD(output, dbias),
                                      FIELD(real, eps),
                                      FIELD(integer, axes),
                                      FIELD(integer, weight_offset),
                                      FIELD(integer, batch_invariant),
                                      FIELD(text, config),
                                      FIELD(workspace, workspace)};
};

#define STATE_FIELDS                                                                   \
  FIELD(tensor, cu_seqlens), FIELD(tensor, initial_state), FIELD(output, final_state), \
      FIELD(output, pool), FIELD(tensor, indices), FIELD(tensor, write_indices),       \
      FIELD(tensor, accepted), FIELD(tensor, has_initial_state), FIELD(integer, first_valid_slot)

struct GatedDelta {
  using Args = lathe_gated_delta_args;
  static constexpr std::array kFields{FIELD(tensor, q),
                                      FIELD(tensor, k),
                                      FIELD(tensor, v),
                                      FIELD(output, out),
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
                                      FIELD(output, checkpoints),
                                      FIELD(tensor, checkpoint_indices),
                                      FIELD(integer, checkpoint_interval),
                                      FIELD(integer, batch_invariant),
                                      FIELD(workspace, workspace)};

  static lathe_tensor wanted(const Args& args, const lathe_tensor& output) {
    if (&output != &args.out) return {};
    lathe_tensor out = args.v;
    out.dtype = args.q.dtype;
    const int heads = out.rank - 2;
    if (heads >= 0) out.shape[heads] = std::max(out.shape[heads], args.q.shape[heads]);
    return out;
  }
};

// It never needs a workspace, and so is spared asking.
struct GatedDeltaDecode : GatedDelta {
  static constexpr bool kNeedsNoWorkspace = true;
};

struct CausalConv {
  using Args = lathe_causal_conv1d_args;
  static constexpr std::array kFields{
      FIELD(tensor, x), FIELD(output, out),   FIELD(tensor, weight), FIELD(tensor, bias),
      STATE_FIELDS,     FIELD(integer, silu), FIELD(text, config)};

  static lathe_tensor wanted(const Args& args, const lathe_tensor& output) {
    return &output == &args.out ? args.x : lathe_tensor{};
  }
};

template <bool kMixes, bool kProjects, bool kHasGates>
struct Mhc {
  using Args = lathe_mhc_args;
  static constexpr std::array kFields{FIELD(tensor, residual),
                                      FIELD(tensor, x),
                                      FIELD(tensor, post),
                                      FIELD(tensor, comb),
                                      FIELD(tensor, fn),
                                      FIELD(tensor, base),
                                      FIELD(tensor, scale),
                                      FIELD(tensor, weight),
                                      FIELD(output, residual_out),
                                      FIELD(output, post_out),
                                      FIELD(output, comb_out),
                                      FIELD(output, out),
                                      FIELD(real, rms_eps),
                                      FIELD(real, pre_eps),
                                      FIELD(real, sinkhorn_eps),
                                      FIELD(real, norm_eps),
                                      FIELD(real, post_mult),
                                      FIELD(integer, sinkhorn_iters),
                                      FIELD(integer, batch_invariant),
                                      FIELD(text, config),
                                      FIELD(workspace, workspace)};

  static lathe_tensor wanted(const Args& args, const lathe_tensor& output) {
    lathe_tensor made = args.residual;
    const int streams = made.rank - 2;
    bool is_used = kHasGates;
    if (&output == &args.residual_out) is_used = kMixes;
    if (&output == &args.out) is_used = kProjects;
    if (!is_used || streams < 0) return {};
    if (&output == &args.residual_out) return made;
    if (&output == &args.out) {
      made.shape[streams] = made.shape[streams + 1];
    } else {
      made.dtype = LATHE_FP32;
      made.shape[streams + 1] = made.shape[streams];
    }
    if (&output != &args.comb_out) --made.rank;
    return made;
  }
};

using MhcPre = Mhc<false, true, true>;
using MhcPost = Mhc<true, false, false>;
using MhcFused = Mhc<true, true, true>;
using MhcHead = Mhc<false, true, false>;

struct TopK {
  using Args = lathe_log_softmax_topk_args;
  static constexpr std::array kFields{FIELD(tensor, logits),      FIELD(tensor, bias),
                                      FIELD(output, log_probs),   FIELD(output, tokens),
                                      FIELD(output, log_sum_exp), FIELD(integer, bias_place),
                                      FIELD(text, config),        FIELD(workspace, workspace)};
};

#define SLOT_FIELDS(kind) \
  FIELD(kind, state), FIELD(tensor, slots), FIELD(integer, beams), FIELD(integer, max_length)

struct BeamReset {
  using Args = lathe_beam_reset_args;
  static constexpr std::array kFields{
      SLOT_FIELDS(output),           FIELD(tensor, end_ids),        FIELD(tensor, max_new_tokens),
      FIELD(tensor, length_penalty), FIELD(tensor, early_stopping), FIELD(tensor, diversity_rate),
      FIELD(tensor, prompt_lengths), FIELD(integer, without_pool),  FIELD(output, indirection)};
};

struct BeamStep {
  using Args = lathe_beam_step_args;
  static constexpr std::array kFields{
      SLOT_FIELDS(output),        FIELD(tensor, logits),        FIELD(tensor, bias),
      FIELD(tensor, stop),        FIELD(output, tokens),        FIELD(output, parents),
      FIELD(output, log_probs),   FIELD(output, cum_log_probs), FIELD(output, done),
      FIELD(output, indirection), FIELD(integer, bias_place),   FIELD(text, config),
      FIELD(workspace, workspace)};
};

struct BeamFinalize {
  using Args = lathe_beam_finalize_args;
  static constexpr std::array kFields{SLOT_FIELDS(tensor),      FIELD(output, tokens),
                                      FIELD(output, log_probs), FIELD(output, lengths),
                                      FIELD(output, scores),    FIELD(output, cum_log_probs),
                                      FIELD(output, counts),    FIELD(integer, pad_id)};
};

#undef SLOT_FIELDS
#undef STATE_FIELDS
#undef FIELD

}  // namespace lathe::python
