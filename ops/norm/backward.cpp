#include "ops/norm/backward.h"

#include "ops/norm/rows.h"

namespace lathe::norm {
namespace {

using namespace fields;
using namespace ops::arguments;

constexpr std::array kBackwardNames{"rms_norm_backward", "layer_norm_backward"};
constexpr int kLikeDx = 1;

// clang-format off
constexpr auto kBackwardArguments = LATHE_ARGUMENTS(lathe_norm_backward_args,
    input(LATHE_MEMBER(x), kReals).required().in_place(kLikeDx),
    input(LATHE_MEMBER(dy), kReals).required().in_place(kLikeDx),
    input(LATHE_MEMBER(dresidual), kReals).in_place(kLikeDx),
    input(LATHE_MEMBER(weight), kReals),
    input(LATHE_MEMBER(rstd), kReals),
    input(LATHE_MEMBER(mean), kReals),
    input(LATHE_MEMBER(variance), kReals),
    output(LATHE_MEMBER(dx), kReals).in_place(kLikeDx),
    output(LATHE_MEMBER(dweight), kReals),
    output(LATHE_MEMBER(dbias), kReals),
    number(LATHE_MEMBER(eps)),
    number(LATHE_MEMBER(axes)).zero_for_default(),
    flag(LATHE_MEMBER(weight_offset)),
    flag(LATHE_MEMBER(batch_invariant)),
    reserved(LATHE_MEMBER(reserved)),
    config(LATHE_MEMBER(config)),
    workspace(LATHE_MEMBER(workspace)),
    workspace_bytes(LATHE_MEMBER(workspace_bytes)),
    input(LATHE_MEMBER(gate), kReals),
    input(LATHE_MEMBER(bias), kReals),
    output(LATHE_MEMBER(dgate), kReals),
    choice(LATHE_MEMBER(gate_mode), kGates));

constexpr auto kBackwardOptionFields = LATHE_FIELDS(BackwardOptions,
    variant(LATHE_MEMBER(centred), kBackwardNames),
    key(LATHE_MEMBER(weight), "dtype of the weight").of(kReals).or_none().same_as("dtype"),
    key(LATHE_MEMBER(weight_offset), "scale by 1 + weight").flag().same_speed(),
    key(LATHE_MEMBER(residual), "fused residual add").flag(),
    key(LATHE_MEMBER(dx), "compute the input's gradient").flag().by_default(true),
    derived(LATHE_MEMBER(dweight)).flag(),
    derived(LATHE_MEMBER(dbias)).flag(),
    key(LATHE_MEMBER(gate), "the gate's activation").choice(kGates, "norm::Gate")
        .also_named("gate_mode"),
    key(LATHE_MEMBER(bias), "dtype of the bias, for the gate's gradient").of(kReals).or_none()
        .same_as("dtype").by_default(DType::none));
// clang-format on

constexpr Field bias_gradient(Member member) {
  return key(member, "dtype of the bias's gradient")
      .of(kReals)
      .or_none()
      .same_as("weight", "dtype");
}

// clang-format off
constexpr auto kBackwardProblemFields = LATHE_FIELDS(BackwardProblem,
    nested(LATHE_MEMBER(rows), kRowFields),
    nested(LATHE_MEMBER(options), kBackwardOptionFields),
    key(LATHE_MEMBER(dweight), "dtype of the weight's gradient").of(kReals).or_none()
        .same_as("weight"),
    bias_gradient(LATHE_MEMBER(dbias)).by_default(DType::none).only(Kind::rms),
    bias_gradient(LATHE_MEMBER(dbias)).only(Kind::layer),
    derived(LATHE_MEMBER(weight_heads)));

constexpr auto kBackwardConfigFields = LATHE_FIELDS(BackwardConfig,
    nested(LATHE_MEMBER(layout), kLayoutFields),
    nested(LATHE_MEMBER(options), kBackwardOptionFields),
    knob(LATHE_MEMBER(stages)),
    knob(LATHE_MEMBER(resident)));
// clang-format on

void check_gate(const lathe_norm_backward_args& args) {
  check_gate_mode(args.gate, args.gate_mode);
  if (ops::is_present(args.dgate) != (ops::is_present(args.gate) && ops::is_present(args.dx)))
    reject("dgate must be given just where there are both a gate and dx");
}

void take_statistics(ops::Call& call, const lathe_norm_backward_args& args, const Rows& rows,
                     BackwardParams& params) {
  const ops::Tensor rstd = call[args.rstd];
  const ops::Tensor mean = call[args.mean];
  const ops::Tensor variance = call[args.variance];
  for (const ops::Tensor& statistic : {mean, rstd, variance}) rows.check_statistic(statistic);
  if (static_cast<Kind>(call.variant()) == Kind::rms) {
    if (mean.present() || variance.present())
      reject("mean and variance belong to LayerNorm; RMSNorm takes rstd");
    ops::require(rstd);
  } else {
    ops::require(mean);
    if (rstd.present() == variance.present()) reject("give either rstd or variance");
  }
  call.point(params.mean, mean);
  call.point(params.spread, rstd.present() ? rstd : variance);
  params.spread_is_variance = variance.present();
}

void take_parameter_gradients(ops::Call& call, const lathe_norm_backward_args& args,
                              SumParams& params) {
  const ops::Tensor dweight = call[args.dweight];
  const ops::Tensor dbias = call[args.dbias];
  const ops::Tensor model = ops::is_present(args.weight) ? call[args.weight] : dweight;
  for (const ops::Tensor& gradient : {dweight, dbias}) {
    if (!gradient.present()) continue;
    if (model.present())
      ops::require_shape(gradient, model.shape(), "that of the other parameters");
    ops::require_contiguous(gradient, gradient.rank());
  }
  call.point(params.first, dweight.present() ? dweight : dbias);
  call.point(params.second, dbias);
}

}  // namespace

const ops::Tables Backward::kTables{kBackwardArguments, kBackwardProblemFields,
                                    kBackwardConfigFields};

const jit::KernelTemplate Backward::kKernel{.header = "norm/backward.cuh",
                                            .function = "norm::backward",
                                            .config_type = "norm::BackwardConfig",
                                            .fields = kBackwardConfigFields,
                                            .params_type = "norm::BackwardParams",
                                            .params_bytes = sizeof(BackwardParams)};

BackwardProblem Backward::check(ops::Call& call, const Args& args, Params& all) {
  BackwardParams& params = all.rows;
  const ops::Tensor dweight = call[args.dweight];
  const ops::Tensor dbias = call[args.dbias];
  Rows rows(call, call[args.x], args.axes,
            {call[args.dy], call[args.dresidual], call[args.dx], call[args.gate], call[args.dgate]},
            {call[args.weight], dweight, dbias, call[args.bias]});
  check_eps(args.eps);
  if (ops::is_present(args.dresidual) && !ops::is_present(args.dx)) reject("dresidual needs dx");
  check_gate(args);

  rows.take_like_x(params.x, call[args.x]);
  rows.take_like_x(params.dy, call[args.dy]);
  rows.take_like_x(params.dresidual, call[args.dresidual]);
  rows.take_like_x(params.dx, call[args.dx]);
  rows.take_like_x(params.gate, call[args.gate]);
  rows.take_like_x(params.dgate, call[args.dgate]);
  rows.take_parameter(params.bias, call[args.bias]);
  rows.take_parameter(params.weight, call[args.weight]);
  take_statistics(call, args, rows, params);
  take_parameter_gradients(call, args, all.sum);

  BackwardProblem problem{rows.problem(args.batch_invariant != 0),
                          {},
                          dweight.dtype(),
                          dbias.dtype(),
                          static_cast<int>(rows.weight_heads())};
  problem.options.centred = call.variant();
  problem.options.weight = call[args.weight].dtype();
  problem.options.weight_offset = args.weight_offset != 0;
  problem.options.residual = ops::is_present(args.dresidual);
  problem.options.dx = ops::is_present(args.dx);
  problem.options.gate = static_cast<Gate>(args.gate_mode);
  problem.options.bias = call[args.bias].dtype();
  params.eps = args.eps;
  params.rows_per_weight = static_cast<u32>(problem.rows.count / problem.weight_heads);
  params.axes = rows.axes();
  params.weight_heads = problem.weight_heads;
  // With no rows, the parameters' gradients are still set to zero.
  call.skip_if(ops::count_elements(call[args.dx]) == 0 && ops::count_elements(dweight) == 0 &&
               ops::count_elements(dbias) == 0);
  return problem;
}

ops::Output Backward::shape_output(const ops::Tensors& call, const Args& args,
                                   const lathe_tensor& output) {
  const ops::Tensor x = call[args.x];
  if (&output == &args.dx || &output == &args.dgate) return ops::Output::like(x);
  if (ops::is_present(args.weight)) return ops::Output::like(call[args.weight]);
  ops::Output row(x, 0);
  for (int axis = count_row_axes(x, args.axes); axis < x.rank(); ++axis) row.then_axis(axis);
  return row;
}

void Backward::settle(Problem& problem) {
  BackwardOptions& options = problem.options;
  problem.rows.settle();
  options.dweight = problem.dweight != DType::none;
  options.dbias = problem.dbias != DType::none;
  if (options.weight_offset != 0 && options.weight == DType::none)
    reject("weight_offset needs a weight");
  if (options.residual != 0 && options.dx == 0) reject("residual needs dx");
  if (options.bias != DType::none && !(options.gates_output() && options.dx != 0))
    reject("bias is only for the gradient of a gate on the output");
  // Only a call knows the weight's heads. It may ask for no gradient, and then does nothing.
  if (problem.weight_heads > 0) return;
  problem.weight_heads = 1;
  if (options.dx + options.parameter_gradients() == 0)
    reject("there is no gradient to compute: set dx, dweight or dbias");
}

}  // namespace lathe::norm
