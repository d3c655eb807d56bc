#include <bit>

#include "ops/common/remembered_launch.h"
#include "ops/norm/calls.h"
#include "ops/norm/rows.h"

namespace lathe::norm {
namespace {

static_assert(static_cast<int>(Gate::silu) == LATHE_GATE_SILU &&
              static_cast<int>(Gate::sigmoid) == LATHE_GATE_SIGMOID &&
              static_cast<int>(Gate::silu_before) == LATHE_GATE_SILU_BEFORE);

void check_options(Kind kind, const lathe_norm_args& args) {
  using ops::is_present;
  check_eps(args.eps);
  if (args.gate_mode < LATHE_GATE_NONE || args.gate_mode > LATHE_GATE_SILU_BEFORE) {
    reject("gate_mode must be a lathe_gate, got ", args.gate_mode);
  }
  if (args.rounding != LATHE_ROUND_ONCE && args.rounding != LATHE_ROUND_TWICE) {
    reject("rounding must be a lathe_rounding, got ", args.rounding);
  }
  if (args.reserved != 0) reject("reserved must be zero");
  if (is_present(args.gate) != (args.gate_mode != LATHE_GATE_NONE)) {
    reject("gate and gate_mode must be given together");
  }
  if (is_present(args.residual_out) && !is_present(args.residual))
    reject("residual_out needs residual");
  if (args.weight_offset != 0 && !is_present(args.weight)) reject("weight_offset needs weight");
  if (kind == Kind::rms && (is_present(args.mean) || is_present(args.variance))) {
    reject("mean and variance belong to LayerNorm; RMSNorm saves rstd");
  }
}

ForwardProblem examine(Kind kind, const lathe_norm_args& args, ops::Data data,
                       ForwardParams& params) {
  const ops::Argument x{"x", args.x};
  const ops::Argument out{"out", args.out};
  const ops::Argument residual{"residual", args.residual};
  const ops::Argument residual_out{"residual_out", args.residual_out};
  const ops::Argument gate{"gate", args.gate};
  const ops::Argument weight{"weight", args.weight};
  const ops::Argument bias{"bias", args.bias};
  Rows rows(x, args.axes, data, {out, residual, residual_out, gate}, {weight, bias});
  ops::require(out);
  check_options(kind, args);

  params.x = rows.like_x(x, Access::read);
  params.residual = rows.like_x(residual, Access::read);
  params.gate = rows.like_x(gate, Access::read);
  params.weight = rows.parameter(weight, Access::read);
  params.bias = rows.parameter(bias, Access::read);
  params.y = rows.like_x(out, Access::write);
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

ops::Signature signature_of(Kind kind, const lathe_norm_args& a) {
  return {{static_cast<int>(kind), std::bit_cast<std::int64_t>(a.eps), a.axes, a.weight_offset,
           a.gate_mode, a.rounding, a.batch_invariant, a.reserved},
          {&a.x, &a.out, &a.weight, &a.bias, &a.residual, &a.residual_out, &a.gate, &a.rstd,
           &a.mean, &a.variance}};
}

void point_at(const lathe_norm_args& args, ForwardParams& params) {
  params.x.data = static_cast<char*>(args.x.data);
  params.y.data = static_cast<char*>(args.out.data);
  params.weight.data = static_cast<char*>(args.weight.data);
  params.bias.data = static_cast<char*>(args.bias.data);
  params.residual.data = static_cast<char*>(args.residual.data);
  params.residual_out.data = static_cast<char*>(args.residual_out.data);
  params.gate.data = static_cast<char*>(args.gate.data);
  params.rstd = args.rstd.data;
  params.mean = args.mean.data;
  params.variance = args.variance.data;
}

}  // namespace

ForwardProblem describe(Kind kind, const lathe_norm_args& args) {
  ForwardParams unused{};
  return examine(kind, args, ops::Data::ignored, unused);
}

void launch(jit::Runtime& runtime, Kind kind, const lathe_norm_args& args, CUstream stream) {
  ops::launch_remembered<ForwardProblem, ForwardParams>(
      runtime, signature_of(kind, args), {args.config, stream, args.x.data},
      [&](ForwardParams& params) {
        const ForwardProblem problem = examine(kind, args, ops::Data::needed, params);
        params.rows = static_cast<u32>(problem.rows);
        params.tokens_ahead = ceil_div(rows_ahead(problem), larger(params.heads, 1U));
        return problem;
      },
      [&](ForwardParams& params) { point_at(args, params); });
}

}  // namespace lathe::norm
