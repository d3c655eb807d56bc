#include "ops/delta/rule.h"

#include <cmath>

#include "delta/prefill/prefill.h"
#include "ops/delta/ring.h"

namespace lathe::delta {
namespace {

using namespace ops::arguments;
using Args = lathe_gated_delta_args;
using ops::Tensor;

constexpr int kStates = 1;
constexpr Variants kDecodeOnly(Form::decode);
constexpr Variants kPrefillOnly(Form::prefill);

static_assert(kCheckpointGrain % kChunk == 0);
static_assert(static_cast<int>(GateForm::linear) == LATHE_GATES_LINEAR &&
              static_cast<int>(GateForm::raw) == LATHE_GATES_RAW &&
              static_cast<int>(GateForm::bounded) == LATHE_GATES_BOUNDED);

// clang-format off
constexpr auto kArguments = LATHE_ARGUMENTS(lathe_gated_delta_args,
    input(LATHE_MEMBER(q), kFloats).required(),
    input(LATHE_MEMBER(k), kFloats).required(),
    input(LATHE_MEMBER(v), kFloats).required(),
    output(LATHE_MEMBER(out), kFloats).required(),
    input(LATHE_MEMBER(g), kFloats),
    input(LATHE_MEMBER(beta), kFloats),
    input(LATHE_MEMBER(A_log), kFloats),
    input(LATHE_MEMBER(dt_bias), kFloats),
    input(LATHE_MEMBER(cu_seqlens), kIndices),
    input(LATHE_MEMBER(initial_state), kFloats).in_place(kStates),
    output(LATHE_MEMBER(final_state), kFloats).in_place(kStates),
    updated(LATHE_MEMBER(pool), kFloats),
    input(LATHE_MEMBER(indices), kIndices),
    input(LATHE_MEMBER(write_indices), kIndices),
    input(LATHE_MEMBER(accepted), kIndices),
    input(LATHE_MEMBER(has_initial_state), kFlags),
    number(LATHE_MEMBER(first_valid_slot)),
    choice(LATHE_MEMBER(gate_form), kGateForms),
    flag(LATHE_MEMBER(double_beta)),
    flag(LATHE_MEMBER(l2norm)),
    choice(LATHE_MEMBER(head_map), kHeadMaps),
    reserved(LATHE_MEMBER(reserved)),
    number(LATHE_MEMBER(scale)).zero_for_default(),
    config(LATHE_MEMBER(config)),
    input(LATHE_MEMBER(checkpoint_cu_starts), kIndices),
    output(LATHE_MEMBER(checkpoints), kFloats),
    input(LATHE_MEMBER(checkpoint_indices), kIndices),
    number(LATHE_MEMBER(checkpoint_interval)),
    flag(LATHE_MEMBER(batch_invariant)),
    workspace(LATHE_MEMBER(workspace)).only(kPrefillOnly),
    workspace_bytes(LATHE_MEMBER(workspace_bytes)).only(kPrefillOnly),
    updated(LATHE_MEMBER(draft_pool), kFloats).only(kDecodeOnly),
    input(LATHE_MEMBER(checkpoint_offsets), kIndices),
    LATHE_REPLAY_ARGUMENTS(kDecodeOnly),
    number(LATHE_MEMBER(lower_bound)).zero_for_default());
// clang-format on

// Models keep it flat.
void take_channel_bias(ops::Call& call, const Tensor& bias, const RuleShape& shape,
                       GateView& gate) {
  if (!bias.present()) return;
  if (bias.rank() == 1) {
    ops::require_shape(bias, {}, {shape.heads() * shape.key_dim},
                       "heads x K, as g has a last axis of K");
  } else {
    ops::require_shape(bias, {}, {shape.heads(), shape.key_dim}, "heads, K");
  }
  ops::require_contiguous(bias, 1);
  gate.view.head_stride =
      (bias.rank() == 1 ? shape.key_dim : bias.view.strides[0]) * size_of(bias.dtype());
  gate.dtype = bias.dtype();
  call.point(gate.view.data, bias);
}

void check_bound(const RuleShape& shape, const RuleOptions& options) {
  const auto bound = static_cast<float>(options.lower_bound);
  if (options.gate_form != LATHE_GATES_BOUNDED) {
    if (options.lower_bound != 0) reject("lower_bound needs the gate_form bounded");
  } else if (!std::isfinite(bound) || bound >= 0) {
    reject("bounded gates need a finite lower_bound below 0, got ", options.lower_bound);
  } else if (shape.channel_decay == 0) {
    reject("with a lower_bound, g must have a last axis of K");
  }
}

void take_checkpoints(const ops::Call& call, const Args& args, CheckedRule& rule,
                      RuleParams& params) {
  auto& [batch, shape] = rule;
  const Tensor starts = call[args.checkpoint_cu_starts];
  const Tensor states = call[args.checkpoints];
  const Tensor indices = call[args.checkpoint_indices];
  if (ops::is_present(args.checkpoint_offsets)) {
    if (args.checkpoint_interval != 0 || starts.present() || states.present())
      reject("checkpoint_offsets goes with checkpoint_indices alone, and with no interval");
    return batch.take_checkpoint_offsets(params.checkpoints, params.sequences);
  }
  for (const Tensor& tensor : {starts, states, indices}) {
    if (tensor.present() && args.checkpoint_interval == 0)
      reject(tensor.name, " needs checkpoint_interval");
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
  if (params.sequences.per_token != 0) reject("checkpoints do not go with a state for each draft");
  const std::int64_t bounds = batch.problem().sequences + 1;
  ops::require_shape(starts, {&bounds, 1}, "one more than the sequences");

  const ops::StateTensors& others = batch.states();
  if (states.present()) {
    ops::require_rank(states, 4, 4, "[rows, heads, V, K]");
    ops::require_shape(states, states.shape().first(1),
                       {shape.heads(), shape.value_dim, shape.key_dim}, "rows, heads, V, K");
    if (!others.source().present() && !others.destination().present()) shape.state = states.dtype();
    ops::require_dtype(states, shape.state, "that of the states");
    check_state_layout(batch, states);
  } else {
    if (!others.pool.present()) reject("checkpoint_indices needs pool");
    ops::require_rank(indices, 1, 1, "[rows]");
  }
  Checkpoints& points = params.checkpoints;
  batch.take_state(points.states, states.present() ? states : others.pool);
  batch.take_indices(points.starts, starts);
  batch.take_indices(points.indices, indices);
  const std::int64_t rows = (states.present() ? states : indices).view.shape[0];
  points.rows = static_cast<int>(smaller(rows, ops::kMaxSlots));
  points.interval = args.checkpoint_interval;
}

}  // namespace

std::span<const ops::Argument> rule_arguments() { return kArguments; }

void check_heads(const RuleShape& shape) {
  for (const int count : {shape.query_heads, shape.key_heads, shape.value_heads}) {
    if (shape.heads() % count != 0) {
      reject(
          "the heads do not divide: each count must divide the larger of the query and the value "
          "heads, got ",
          shape.query_heads, " query, ", shape.key_heads, " key and ", shape.value_heads,
          " value heads");
    }
  }
}

void check_gate_form(const GateTensors& gates, const RuleOptions& options) {
  if (options.gate_form == LATHE_GATES_RAW || options.gate_form == LATHE_GATES_BOUNDED) {
    if (!gates.g.present() || !gates.A_log.present())
      reject(kGateForms[options.gate_form], " gates need g and A_log");
    if (options.double_beta && !gates.beta.present()) reject("double_beta needs beta");
  } else if (gates.A_log.present() || gates.dt_bias.present() || options.double_beta) {
    reject("A_log, dt_bias and double_beta need the gate_form raw or bounded");
  }
}

RuleShape take_tokens(const TokenTensors& tensors, ops::Batch& batch, RuleParams& params) {
  const auto& [q, k, v, out] = tensors;
  const RuleShape shape{
      .query_heads = ops::bounded(batch.own_size(q, 0), kMaxHeads, "q", "heads"),
      .key_heads = ops::bounded(batch.own_size(k, 0), kMaxHeads, "k", "heads"),
      .value_heads = ops::bounded(batch.own_size(v, 0), kMaxHeads, "v", "heads"),
      .key_dim = ops::bounded(batch.own_size(q, 1), kMaxKeyDim, "q", "elements in a head"),
      .value_dim = ops::bounded(batch.own_size(v, 1), kMaxValueDim, "v", "elements in a head"),
      .dtype = v.dtype(),
      .state = DType::f32,
      .keys = q.dtype(),
      .out = out.dtype()};
  ops::require_dtype(k, q.dtype(), "that of q");
  check_heads(shape);
  const auto take = [&](TokenView& view, const Tensor& tensor, int heads, int size,
                        const char* reason) {
    batch.take_tokens(view, tensor, {heads, size}, reason);
    ops::require_contiguous(tensor, 1);
  };
  take(params.q, q, shape.query_heads, shape.key_dim, "its own");
  take(params.k, k, shape.key_heads, shape.key_dim, "the tokens and the K of q");
  take(params.v, v, shape.value_heads, shape.value_dim, "the tokens of q");
  take(params.out, out, shape.heads(), shape.value_dim, "tokens, heads, V");
  batch.needs_alignment(q);
  batch.needs_alignment(k);
  return shape;
}

void check_state_layout(ops::Batch& batch, const Tensor& state) {
  if (!state.present() || state.view.shape[0] == 0) return;
  ops::require_contiguous(state, 3);
  batch.needs_alignment(state);
}

void take_gates(ops::Call& call, const GateTensors& tensors, CheckedRule& rule, Gates& gates) {
  const std::int64_t heads = rule.shape.heads();
  const auto take_gate = [&](GateView& gate, const Tensor& tensor) {
    rule.batch.take_tokens(gate.view, tensor, {heads}, "tokens, heads");
    gate.dtype = tensor.dtype();
  };
  const auto take_parameter = [&](GateView& gate, const Tensor& tensor) {
    if (!tensor.present()) return;
    ops::require_shape(tensor, {&heads, 1}, "the heads");
    gate.view.head_stride = heads > 1 ? tensor.view.strides[0] * size_of(tensor.dtype()) : 0;
    gate.dtype = tensor.dtype();
    call.point(gate.view.data, tensor);
  };
  GateView& g = gates.views[Gates::kG];
  rule.shape.channel_decay = tensors.g.present() && tensors.g.rank() == rule.batch.token_axes() + 2;
  if (rule.shape.channel_decay != 0) {
    rule.batch.take_tokens(g.view, tensors.g, {heads, rule.shape.key_dim}, "tokens, heads, K");
    if (ops::count_elements(tensors.g) > 0) ops::require_contiguous(tensors.g, 1);
    g.dtype = tensors.g.dtype();
    take_channel_bias(call, tensors.dt_bias, rule.shape, gates.views[Gates::kDtBias]);
  } else {
    take_gate(g, tensors.g);
    take_parameter(gates.views[Gates::kDtBias], tensors.dt_bias);
  }
  take_gate(gates.views[Gates::kBeta], tensors.beta);
  take_parameter(gates.views[Gates::kALog], tensors.A_log);
}

void take_states(CheckedRule& rule, Sequences& all) {
  RuleShape& shape = rule.shape;
  const ops::StateTensors& states = rule.batch.states();
  const DType dtype = rule.batch.take_sequences(
      all, {shape.heads(), shape.value_dim, shape.key_dim}, "states, heads, V, K");
  if (dtype != DType::none) shape.state = dtype;
  if (states.accepted.present() && states.indices.rank() != 2)
    reject("accepted needs indices with the axes [sequences, drafts]");
  if (states.draft_pool.present()) {
    rule.batch.take_draft_pool(all, 2, {shape.heads(), shape.value_dim, shape.key_dim},
                               "[slots, drafts, heads, V, K]");
  }
  check_state_layout(rule.batch, states.source());
  check_state_layout(rule.batch, states.destination());
}

void take_options(const CheckedRule& rule, const RuleOptions& options, RuleParams& params) {
  constexpr std::int64_t kMaxStateRows = (std::int64_t{1} << 31) - 1;
  if (!std::isfinite(static_cast<float>(options.scale)))
    reject("scale must be finite, got ", options.scale);
  const RuleShape& shape = rule.shape;
  const std::int64_t rows = rule.batch.problem().sequences * shape.heads() * shape.value_dim;
  if (rows > kMaxStateRows)
    reject("sequences x heads x V may be up to ", kMaxStateRows, ", got ", rows);
  params.scale =
      static_cast<float>(options.scale == 0 ? 1 / std::sqrt(shape.key_dim) : options.scale);
  check_bound(shape, options);
  params.gates.lower_bound = static_cast<float>(options.lower_bound);
  params.l2norm = options.l2norm;
  params.cyclic = options.head_map == LATHE_HEADS_CYCLIC;
  params.gates.form = static_cast<GateForm>(options.gate_form);
  params.gates.beta_scale = options.double_beta ? 2 : 1;
}

void need_aligned_channel_gates(ops::Batch& batch, const RuleShape& shape, const Tensor& g,
                                const Tensor& dt_bias) {
  if (shape.channel_decay == 0) return;
  batch.needs_alignment(g);
  batch.needs_alignment(dt_bias);
}

void need_chunks(CheckedRule& rule, const Tensor& v, const Tensor& out, const GateTensors& gates) {
  if (v.rank() == 3 && !rule.batch.states().cu_seqlens.present())
    reject("q must have the axes [sequences, length, heads, K], or come with cu_seqlens");
  rule.batch.needs_alignment(v);
  rule.batch.needs_alignment(out);
  need_aligned_channel_gates(rule.batch, rule.shape, gates.g, gates.dt_bias);
}

CheckedRule check_rule(ops::Call& call, const Args& args, RuleParams& params) {
  CheckedRule rule{{call, call[args.q], 2, kAxesOfQ, ops::StateTensors::of(call, args)}, {}};
  const GateTensors gates{call[args.g], call[args.beta], call[args.A_log], call[args.dt_bias]};
  const RuleOptions options{args.gate_form, args.double_beta != 0, args.l2norm != 0, args.head_map,
                            args.scale,     args.lower_bound};
  check_gate_form(gates, options);
  rule.shape =
      take_tokens({call[args.q], call[args.k], call[args.v], call[args.out]}, rule.batch, params);
  take_gates(call, gates, rule, params.gates);
  take_states(rule, params.sequences);
  take_checkpoints(call, args, rule, params);
  take_options(rule, options, params);
  return rule;
}

ops::Output shape_rule_output(const ops::Tensors& call, const Args& args,
                              const lathe_tensor& output) {
  if (&output == &args.final_state && ops::is_present(args.initial_state))
    return ops::Output::like(call[args.initial_state]);
  if (&output != &args.out) ops::refuse_to_shape(call[output]);
  const Tensor q = call[args.q];
  const Tensor v = call[args.v];
  const int heads = v.rank() - 2;
  // With the wrong axes, any shape will do: the launch names the fault.
  if (heads < 0 || q.rank() != v.rank() || q.view.shape[heads] <= v.view.shape[heads])
    return ops::Output::like(v);
  return ops::Output(q, heads + 1).then_size(v.shape().back()).of(v.dtype());
}

}  // namespace lathe::delta
