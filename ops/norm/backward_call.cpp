#include "norm/sum_partials.h"
#include "ops/common/serving.h"
#include "ops/norm/calls.h"
#include "ops/norm/rows.h"

namespace lathe::norm {
namespace {

// A call's tensors, checked.
struct Examined {
  Examined(Kind kind, const lathe_norm_backward_args& args, ops::Data data);

  ops::Argument x;
  ops::Argument dy;
  ops::Argument dresidual;
  ops::Argument dx;
  ops::Argument weight;
  ops::Argument dweight;
  ops::Argument dbias;
  Rows rows;
  BackwardParams params{};
  BackwardProblem problem{};
};

void read_statistics(Kind kind, const lathe_norm_backward_args& args, Rows& rows,
                     BackwardParams& params) {
  const ops::Argument rstd{"rstd", args.rstd};
  const ops::Argument mean{"mean", args.mean};
  const ops::Argument variance{"variance", args.variance};
  params.mean = rows.statistic(mean, Access::read);
  const void* rstd_data = rows.statistic(rstd, Access::read);
  const void* variance_data = rows.statistic(variance, Access::read);
  if (kind == Kind::rms) {
    if (mean.present() || variance.present()) {
      reject("mean and variance belong to LayerNorm; RMSNorm takes rstd");
    }
    ops::require(rstd);
  } else {
    ops::require(mean);
    if (rstd.present() == variance.present()) reject("give either rstd or variance");
  }
  params.spread = rstd.present() ? rstd_data : variance_data;
  params.spread_is_variance = variance.present();
}

Examined::Examined(Kind kind, const lathe_norm_backward_args& args, ops::Data data)
    : x{"x", args.x},
      dy{"dy", args.dy},
      dresidual{"dresidual", args.dresidual},
      dx{"dx", args.dx},
      weight{"weight", args.weight},
      dweight{"dweight", args.dweight},
      dbias{"dbias", args.dbias},
      rows(x, args.axes, data, {dy, dresidual, dx}, {weight, dweight, dbias}) {
  ops::require(dy);
  check_eps(args.eps);
  if (args.reserved != 0) reject("reserved must be zero");
  if (args.weight_offset != 0 && !weight.present()) reject("weight_offset needs weight");
  if (dresidual.present() && !dx.present()) reject("dresidual needs dx");
  const ops::Argument& model = weight.present() ? weight : dweight;
  for (const ops::Argument* gradient : {&dweight, &dbias}) {
    if (gradient->present() && model.present()) {
      ops::require_shape(*gradient, model.shape(), "that of the other parameters");
    }
  }

  params.x = rows.like_x(x, Access::read);
  params.dy = rows.like_x(dy, Access::read);
  params.dresidual = rows.like_x(dresidual, Access::read);
  params.weight = rows.parameter(weight, Access::read);
  read_statistics(kind, args, rows, params);
  params.dx = rows.like_x(dx, Access::write);
  rows.parameter(dweight, Access::write);
  rows.parameter(dbias, Access::write);
  problem = {rows.problem(args.batch_invariant != 0),
             {.centred = kind == Kind::layer,
              .weight = weight.dtype(),
              .weight_offset = args.weight_offset != 0,
              .residual = dresidual.present(),
              .dx = dx.present(),
              .dweight = dweight.present(),
              .dbias = dbias.present()},
             dweight.dtype(),
             dbias.dtype(),
             rows.weight_heads()};
  params.eps = args.eps;
  params.rows_per_weight = static_cast<u32>(problem.rows / problem.weight_heads);
  params.heads = rows.heads();
  params.weight_heads = static_cast<u32>(problem.weight_heads);
}

}  // namespace

BackwardProblem describe(Kind kind, const lathe_norm_backward_args& args) {
  return Examined(kind, args, ops::Data::ignored).problem;
}

void launch(jit::Runtime& runtime, Kind kind, const lathe_norm_backward_args& args,
            CUstream stream) {
  Examined call(kind, args, ops::Data::needed);
  const BackwardProblem& problem = call.problem;
  const BackwardOptions& options = problem.options;
  void* first_gradient = options.dweight != 0 ? args.dweight.data : args.dbias.data;
  const bool writes_gradients = ops::check_optional(call.dweight, ops::Data::needed) > 0 ||
                                ops::check_optional(call.dbias, ops::Data::needed) > 0;
  if (!writes_gradients && (options.dx == 0 || problem.rows == 0)) return;

  const jit::DeviceScope scope(stream, problem.rows > 0 ? args.x.data : first_gradient);
  const ops::PlannedCall planned(runtime, scope, problem, args.config);
  const BackwardConfig& config = planned.config();
  call.rows.overlaps().add_workspace(args.workspace, args.workspace_bytes,
                                     planned.workspace_bytes());

  const u32 parts = count_parts(problem, config, planned.target());
  const SumParams sum{.partials = static_cast<Word*>(args.workspace),
                      .first = static_cast<char*>(first_gradient),
                      .second = static_cast<char*>(args.dbias.data),
                      .parts = parts,
                      .block_bits = sum_block_bits(problem, parts, planned.target()),
                      .words = static_cast<u32>(partial_words(problem)),
                      .hidden = static_cast<u32>(problem.hidden),
                      .padded_hidden = static_cast<u32>(config.layout.padded_hidden())};
  call.params.parts = sum.parts;
  call.params.partial_dweight = args.workspace;
  call.params.partial_dbias =
      static_cast<Word*>(args.workspace) + u64{sum.parts} * sum.words * options.dweight;
  // With no rows, the plan is the sum alone, which then writes zeros.
  ops::ReadyLaunches launches;
  planned.make_ready(launches);
  if (planned.launch_count() == 2) launches[0](&call.params, stream);
  launches.at(planned.launch_count() - 1)(
      writes_gradients ? static_cast<const void*>(&sum) : &call.params, stream);
}

}  // namespace lathe::norm
