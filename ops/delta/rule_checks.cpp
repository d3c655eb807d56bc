#include "ops/delta/rule_checks.h"

#include <cmath>

namespace lathe::delta {
namespace {

static_assert(static_cast<int>(GateForm::linear) == LATHE_GATES_LINEAR &&
              static_cast<int>(GateForm::raw) == LATHE_GATES_RAW);

void check_options(const lathe_gated_delta_args& args) {
  using ops::is_present;
  if (args.gate_form < LATHE_GATES_LOG || args.gate_form > LATHE_GATES_RAW) {
    reject("gate_form must be a lathe_gate_form, got ", args.gate_form);
  }
  if (args.head_map != LATHE_HEADS_GROUPED && args.head_map != LATHE_HEADS_CYCLIC) {
    reject("head_map must be a lathe_head_map, got ", args.head_map);
  }
  if (args.reserved != 0) reject("reserved must be zero");
  if (!std::isfinite(static_cast<float>(args.scale)))
    reject("scale must be finite, got ", args.scale);
  if (args.gate_form == LATHE_GATES_RAW) {
    if (!is_present(args.g) || !is_present(args.A_log)) reject("raw gates need g and A_log");
    if (args.double_beta != 0 && !is_present(args.beta)) reject("double_beta needs beta");
  } else if (is_present(args.A_log) || is_present(args.dt_bias) || args.double_beta != 0) {
    reject("A_log, dt_bias and double_beta need the gate_form raw");
  }
}

}  // namespace

CheckedRule::CheckedRule(const lathe_gated_delta_args& args, ops::Data data)
    : fields_(args),
      q_{"q", args.q, ops::kFloats},
      batch_(q_, 2, "[tokens, heads, K] or [sequences, length, heads, K]", fields_, data) {
  check_options(args);
  check_tokens(args);
  check_gates(args, data);
  check_states();
  check_checkpoints(args, data);
  params_.scale = static_cast<float>(args.scale == 0 ? 1 / std::sqrt(shape_.key_dim) : args.scale);
  const std::int64_t rows = batch_.problem().sequences * shape_.heads() * shape_.value_dim;
  if (rows > kMaxStateRows)
    reject("sequences x heads x V may be up to ", kMaxStateRows, ", got ", rows);
  params_.l2norm = args.l2norm != 0;
  params_.cyclic = args.head_map == LATHE_HEADS_CYCLIC;
}

void CheckedRule::check_tokens(const lathe_gated_delta_args& args) {
  const ops::Argument k{"k", args.k, ops::kFloats};
  const ops::Argument v{"v", args.v, ops::kFloats};
  const ops::Argument out{"out", args.out, ops::kFloats};
  shape_ = {bounded(batch_.own_size(q_, 0), kMaxHeads, "q", "heads"),
            bounded(batch_.own_size(k, 0), kMaxHeads, "k", "heads"),
            bounded(batch_.own_size(v, 0), kMaxHeads, "v", "heads"),
            bounded(batch_.own_size(q_, 1), kMaxKeyDim, "q", "elements in a head"),
            bounded(batch_.own_size(v, 1), kMaxValueDim, "v", "elements in a head"),
            q_.dtype(),
            DType::f32};
  check_shape(shape_);
  const auto view = [&](const ops::Argument& argument, int heads, int size, const char* reason) {
    const TokenView result = batch_.tokens(argument, {heads, size}, reason);
    ops::require(argument);
    ops::require_dtype(argument, shape_.dtype, "that of q");
    ops::require_contiguous(argument, 1);
    batch_.claim(argument, &argument == &out ? Access::write : Access::read);
    return result;
  };
  params_.q = view(q_, shape_.query_heads, shape_.key_dim, "its own");
  params_.k = view(k, shape_.key_heads, shape_.key_dim, "the tokens and the K of q");
  params_.v = view(v, shape_.value_heads, shape_.value_dim, "the tokens of q");
  params_.out = view(out, shape_.heads(), shape_.value_dim, "tokens, heads, V");
  batch_.needs_alignment(q_);
  batch_.needs_alignment(k);
}

void CheckedRule::check_gates(const lathe_gated_delta_args& args, ops::Data data) {
  const std::int64_t heads = shape_.heads();
  const auto gate = [&](const ops::Argument& argument) {
    const GateView result{batch_.tokens(argument, {heads}, "tokens, heads"), argument.dtype()};
    batch_.claim(argument, Access::read);
    return result;
  };
  const auto parameter = [&](const ops::Argument& argument) -> GateView {
    ops::check_optional(argument, data);
    if (!argument.present()) return {};
    ops::require_shape(argument, {&heads, 1}, "the heads");
    batch_.claim(argument, Access::read);
    const std::int64_t stride = heads > 1 ? argument.tensor.strides[0] : 0;
    return {{static_cast<char*>(argument.tensor.data), 0, 0, stride * size_of(argument.dtype())},
            argument.dtype()};
  };
  params_.gates = {{gate({"g", args.g, ops::kFloats}), gate({"beta", args.beta, ops::kFloats}),
                    parameter({"A_log", args.A_log, ops::kFloats}),
                    parameter({"dt_bias", args.dt_bias, ops::kFloats})},
                   static_cast<GateForm>(args.gate_form),
                   args.double_beta != 0 ? 2.0F : 1.0F};
}

void CheckedRule::check_states() {
  params_.sequences = batch_.states({shape_.heads(), shape_.value_dim, shape_.key_dim},
                                    "states, heads, V, K", DType::f32);
  shape_.state = batch_.state_dtype();
  if (fields_.accepted.present() && fields_.indices.tensor.rank != 2) {
    reject("accepted needs indices with the axes [sequences, drafts]");
  }
  check_state_layout(fields_.source());
  check_state_layout(fields_.destination());
}

void CheckedRule::check_state_layout(const ops::Argument& state) {
  if (!state.present() || state.tensor.shape[0] == 0) return;
  ops::require_contiguous(state, 3);
  batch_.needs_alignment(state);
}

void CheckedRule::check_checkpoints(const lathe_gated_delta_args& args, ops::Data data) {
  const ops::Argument starts{"checkpoint_cu_starts", args.checkpoint_cu_starts, ops::kIndices};
  const ops::Argument states{"checkpoints", args.checkpoints, ops::kFloats};
  const ops::Argument indices{"checkpoint_indices", args.checkpoint_indices, ops::kIndices};
  for (const ops::Argument* argument : {&starts, &states, &indices}) {
    ops::check_optional(*argument, data);
    if (argument->present() && args.checkpoint_interval == 0)
      reject(argument->name, " needs checkpoint_interval");
  }
  if (args.checkpoint_interval == 0) return;
  if (args.checkpoint_interval < 0 || args.checkpoint_interval % kChunk != 0) {
    reject("checkpoint_interval must be a multiple of ", kChunk, ", got ",
           args.checkpoint_interval);
  }
  if (!starts.present() || states.present() == indices.present()) {
    reject(
        "checkpoint_interval needs checkpoint_cu_starts, and either checkpoints or "
        "checkpoint_indices");
  }
  if (params_.sequences.per_token != 0) reject("checkpoints do not go with a state for each draft");
  const std::int64_t bounds = batch_.problem().sequences + 1;
  ops::require_shape(starts, {&bounds, 1}, "one more than the sequences");
  batch_.claim(starts, Access::read);

  const ops::Argument& rows = states.present() ? states : indices;
  if (states.present()) {
    ops::require_rank(states, 4, 4, "[rows, heads, V, K]");
    const std::array<std::int64_t, 4> shape{states.tensor.shape[0], shape_.heads(),
                                            shape_.value_dim, shape_.key_dim};
    ops::require_shape(states, shape, "rows, heads, V, K");
    if (!fields_.source().present() && !fields_.destination().present())
      shape_.state = states.dtype();
    ops::require_dtype(states, shape_.state, "that of the states");
    check_state_layout(states);
  } else {
    if (!fields_.pool.present()) reject("checkpoint_indices needs pool");
    ops::require_rank(indices, 1, 1, "[rows]");
  }
  batch_.claim(rows, states.present() ? Access::write : Access::read);
  params_.checkpoints = {states.present() ? state_view(states) : params_.sequences.destination,
                         index_view(starts), index_view(indices),
                         static_cast<int>(smaller(rows.tensor.shape[0], kMaxSlots)),
                         args.checkpoint_interval};
}

}  // namespace lathe::delta
