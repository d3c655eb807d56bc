#include "ops/delta/backward.h"

#include "ops/delta/panel_maps.h"

namespace lathe::delta {
namespace {

using namespace fields;
using namespace ops::arguments;
using ops::Tensor;

// clang-format off
constexpr auto kBackwardArguments = LATHE_ARGUMENTS(lathe_gated_delta_backward_args,
    input(LATHE_MEMBER(q), kFloats).required(),
    input(LATHE_MEMBER(k), kFloats).required(),
    input(LATHE_MEMBER(v), kFloats).required(),
    input(LATHE_MEMBER(g), kFloats),
    input(LATHE_MEMBER(beta), kFloats),
    input(LATHE_MEMBER(A_log), kFloats),
    input(LATHE_MEMBER(dt_bias), kFloats),
    input(LATHE_MEMBER(cu_seqlens), kIndices),
    input(LATHE_MEMBER(initial_state), kFloats),
    input(LATHE_MEMBER(dout), kFloats).required(),
    input(LATHE_MEMBER(dfinal_state), kFloats),
    output(LATHE_MEMBER(dq), kFloats).required(),
    output(LATHE_MEMBER(dk), kFloats).required(),
    output(LATHE_MEMBER(dv), kFloats).required(),
    output(LATHE_MEMBER(dg), kFloats),
    output(LATHE_MEMBER(dbeta), kFloats),
    output(LATHE_MEMBER(dA_log), {DType::f32}),
    output(LATHE_MEMBER(ddt_bias), {DType::f32}),
    output(LATHE_MEMBER(dinitial_state), kFloats),
    choice(LATHE_MEMBER(gate_form), kGateForms),
    flag(LATHE_MEMBER(double_beta)),
    flag(LATHE_MEMBER(l2norm)),
    choice(LATHE_MEMBER(head_map), kHeadMaps),
    flag(LATHE_MEMBER(batch_invariant)),
    number(LATHE_MEMBER(scale)).zero_for_default(),
    number(LATHE_MEMBER(lower_bound)).zero_for_default(),
    config(LATHE_MEMBER(config)),
    workspace(LATHE_MEMBER(workspace)),
    workspace_bytes(LATHE_MEMBER(workspace_bytes)));

constexpr auto kBackwardProblemFields = LATHE_FIELDS(BackwardProblem,
    nested(LATHE_MEMBER(batch), ops::kBatchFields<ops::Counted::tokens, ops::kMaxTokens>),
    nested(LATHE_MEMBER(shape), kShapeFields),
    key(LATHE_MEMBER(batch_invariant), kInvariantHelp).flag(),
    derived(LATHE_MEMBER(is_call)),
    derived(LATHE_MEMBER(skips_rates)),
    derived(LATHE_MEMBER(skips_biases)));
// clang-format on

void require_input(const Tensor& gradient, const Tensor& input) {
  if (!input.present()) reject(gradient.name, " needs ", input.name);
  ops::require_shape(gradient, input.shape(), "that of its input");
}

void take_token_gradient(ops::Batch& batch, TokenView& view, const Tensor& gradient,
                         const Tensor& input) {
  if (!gradient.present()) return;
  require_input(gradient, input);
  ops::require_dtype(gradient, input.dtype(), "that of its input");
  const std::int64_t heads = input.view.shape[batch.token_axes()];
  if (input.rank() == batch.token_axes() + 1)
    return batch.take_tokens(view, gradient, {heads}, "its own");
  batch.take_tokens(view, gradient, {heads, input.shape().back()}, "its own");
  if (ops::count_elements(gradient) > 0) ops::require_contiguous(gradient, 1);
  batch.needs_alignment(gradient);
}

void take_parameter_gradient(ops::Call& call, norm::SumParams& sums, const Tensor& gradient,
                             const Tensor& input) {
  if (!gradient.present()) return;
  require_input(gradient, input);
  ops::require_contiguous(gradient, gradient.rank());
  call.point(sums.first, gradient);
}

void take_state_gradient(const ops::Call& call, const Backward::Args& args, CheckedRule& rule,
                         StateView& view) {
  const Tensor gradient = call[args.dinitial_state];
  if (!gradient.present()) return;
  RuleShape& shape = rule.shape;
  ops::require_shape(
      gradient, {}, {rule.batch.problem().sequences, shape.heads(), shape.value_dim, shape.key_dim},
      "sequences, heads, V, K");
  if (!ops::is_present(args.initial_state) && !ops::is_present(args.dfinal_state))
    shape.state = gradient.dtype();
  ops::require_dtype(gradient, shape.state, "that of the other states");
  check_state_layout(rule.batch, gradient);
  rule.batch.take_state(view, gradient);
}

}  // namespace

const ops::Tables Backward::kTables{kBackwardArguments, kBackwardProblemFields, kKnobFields};

BackwardProblem Backward::check(ops::Call& call, const Args& args, Params& all) {
  BackwardParams& params = all.chunks;
  RuleParams& forward = params.scans.rule;
  CheckedRule rule{{call,
                    call[args.q],
                    2,
                    kAxesOfQ,
                    {.cu_seqlens = call[args.cu_seqlens],
                     .initial_state = call[args.initial_state],
                     .final_state = call[args.dfinal_state]}},
                   {}};
  // With no sequences, there are still zeros to write.
  call.skip_if(false);
  ops::Batch& batch = rule.batch;
  const GateTensors gates{call[args.g], call[args.beta], call[args.A_log], call[args.dt_bias]};
  const RuleOptions options{args.gate_form, args.double_beta != 0, args.l2norm != 0, args.head_map,
                            args.scale,     args.lower_bound};
  check_gate_form(gates, options);
  rule.shape =
      take_tokens({call[args.q], call[args.k], call[args.v], call[args.dout]}, batch, forward);
  take_gates(call, gates, rule, forward.gates);
  take_states(rule, forward.sequences);
  take_options(rule, options, forward);
  need_chunks(rule, call[args.v], call[args.dout], gates);

  take_token_gradient(batch, params.dq, call[args.dq], call[args.q]);
  take_token_gradient(batch, params.dk, call[args.dk], call[args.k]);
  take_token_gradient(batch, params.dv, call[args.dv], call[args.v]);
  take_token_gradient(batch, params.dg, call[args.dg], gates.g);
  take_token_gradient(batch, params.dbeta, call[args.dbeta], gates.beta);
  take_parameter_gradient(call, all.rates, call[args.dA_log], gates.A_log);
  take_parameter_gradient(call, all.biases, call[args.ddt_bias], gates.dt_bias);
  take_state_gradient(call, args, rule, params.dinitial);
  return {batch.problem(),
          rule.shape,
          args.batch_invariant != 0,
          1,
          !ops::is_present(args.dA_log),
          !ops::is_present(args.ddt_bias)};
}

ops::Output Backward::shape_output(const ops::Tensors& call, const Args& args,
                                   const lathe_tensor& output) {
  const lathe_tensor& model = &output == &args.dq         ? args.q
                              : &output == &args.dk       ? args.k
                              : &output == &args.dv       ? args.v
                              : &output == &args.dg       ? args.g
                              : &output == &args.dbeta    ? args.beta
                              : &output == &args.dA_log   ? args.A_log
                              : &output == &args.ddt_bias ? args.dt_bias
                                                          : args.initial_state;
  ops::require(call[model]);
  ops::Output like = ops::Output::like(call[model]);
  return &output == &args.dA_log || &output == &args.ddt_bias ? like.of(DType::f32) : like;
}

void Backward::settle(Problem& problem) {
  const RuleShape& shape = problem.shape;
  problem.batch.settle_packed();
  check_heads(shape);
  for (const int heads : {shape.query_heads, shape.value_heads}) {
    if (heads != shape.key_heads && heads != shape.heads()) {
      reject("q and v must each have the ", shape.key_heads, " heads of k, or the ", shape.heads(),
             " of the outputs; got ", shape.query_heads, " and ", shape.value_heads);
    }
  }
}

void Backward::launch(Params& params, ops::Launches launches, CUstream stream) {
  if (params.chunks.scans.mapped != 0) move_panel_maps(params.chunks.scans);
  ops::launch_in_turn(params, launches, stream);
}

}  // namespace lathe::delta
