#include "ops/norm/calls.h"
#include "ops/norm/rows.h"

namespace lathe::norm {
namespace {

static_assert(static_cast<int>(Gate::silu) == LATHE_GATE_SILU &&
              static_cast<int>(Gate::sigmoid) == LATHE_GATE_SIGMOID &&
              static_cast<int>(Gate::silu_before) == LATHE_GATE_SILU_BEFORE);

void check_options(Kind kind, const lathe_norm_args& args) {
  const auto given = [](const lathe_tensor& tensor) { return tensor.dtype != LATHE_DTYPE_NONE; };
  check_eps(args.eps);
  if (args.gate_mode < LATHE_GATE_NONE || args.gate_mode > LATHE_GATE_SILU_BEFORE) {
    reject("gate_mode must be a lathe_gate, got ", args.gate_mode);
  }
  if (args.rounding != LATHE_ROUND_ONCE && args.rounding != LATHE_ROUND_TWICE) {
    reject("rounding must be a lathe_rounding, got ", args.rounding);
  }
  if (args.reserved != 0) reject("reserved must be zero");
  if (given(args.gate) != (args.gate_mode != LATHE_GATE_NONE)) {
    reject("gate and gate_mode must be given together");
  }
  if (given(args.residual_out) && !given(args.residual)) reject("residual_out needs residual");
  if (args.weight_offset != 0 && !given(args.weight)) reject("weight_offset needs weight");
  if (kind == Kind::rms && (given(args.mean) || given(args.variance))) {
    reject("mean and variance belong to LayerNorm; RMSNorm saves rstd");
  }
}

ForwardProblem examine(Kind kind, const lathe_norm_args& args, ops::Data data, ForwardParams& params) {
  const ops::Argument x{"x", args.x};
  const ops::Argument y{"y", args.y};
  const ops::Argument residual{"residual", args.residual};
  const ops::Argument residual_out{"residual_out", args.residual_out};
  const ops::Argument gate{"gate", args.gate};
  const ops::Argument weight{"weight", args.weight};
  const ops::Argument bias{"bias", args.bias};
  Rows rows(x, args.axes, data, {y, residual, residual_out, gate}, {weight, bias});
  ops::require(y);
  check_options(kind, args);

  params.x = rows.like_x(x, Access::read);
  params.residual = rows.like_x(residual, Access::read);
  params.gate = rows.like_x(gate, Access::read);
  params.weight = rows.parameter(weight, Access::read);
  params.bias = rows.parameter(bias, Access::read);
  params.y = rows.like_x(y, Access::write);
  params.residual_out = rows.like_x(residual_out, Access::write);
  params.rstd = rows.statistic({"rstd", args.rstd}, Access::write);
  params.mean = rows.statistic({"mean", args.mean}, Access::write);
  params.variance = rows.statistic({"variance", args.variance}, Access::write);
  params.eps = args.eps;
  params.heads = rows.heads();
  return {rows.problem(args.batch_invariant != 0),
          {.centred = kind == Kind::layer,
           .weight = weight.dtype(),
           .bias = bias.dtype(),
           .weight_offset = args.weight_offset != 0,
           .residual = residual.present(),
           .gate = static_cast<Gate>(args.gate_mode),
           .round_twice = args.rounding == LATHE_ROUND_TWICE}};
}

}  // namespace

ForwardProblem describe(Kind kind, const lathe_norm_args& args) {
  ForwardParams unused{};
  return examine(kind, args, ops::Data::ignored, unused);
}

void launch(jit::Runtime& runtime, Kind kind, const lathe_norm_args& args, CUstream stream) {
  ForwardParams params{};
  const ForwardProblem problem = examine(kind, args, ops::Data::needed, params);
  if (problem.rows == 0) return;
  const jit::DeviceScope scope(stream, args.x.data);
  const jit::Target target = scope.device().target();
  const ForwardConfig config = config_for(problem, *target.architecture, args.config);
  params.rows = static_cast<u32>(problem.rows);
  params.early_blocks = target.resident_blocks(config.layout.block_threads());
  const void* erased = &params;
  runtime.launch(plan(problem, config, target).launches(), &erased, scope.device(), stream);
}

}  // namespace lathe::norm
