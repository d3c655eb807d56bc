#include "ops/mhc/backward.h"

#include "ops/mhc/site.h"

namespace lathe::mhc {
namespace {

using namespace fields;
using namespace ops::arguments;
using ops::Tensor;

constexpr std::array kBackwardNames{"mhc_pre_backward", "mhc_post_backward", "mhc_fused_backward",
                                    "mhc_head_backward"};

// clang-format off
constexpr auto kBackwardArguments = LATHE_ARGUMENTS(lathe_mhc_backward_args,
    input(LATHE_MEMBER(residual), kFloats).required(),
    input(LATHE_MEMBER(x), kFloats).only(kMixing).required(),
    input(LATHE_MEMBER(post), kSingles).only(kMixing).required(),
    input(LATHE_MEMBER(comb), kSingles).only(kMixing),
    input(LATHE_MEMBER(residual_out), kFloats).only(Variants(Kind::fused)).required(),
    input(LATHE_MEMBER(fn), kFloats).only(kProjecting),
    input(LATHE_MEMBER(base), kSingles).only(kProjecting),
    input(LATHE_MEMBER(scale), kSingles).only(kProjecting),
    input(LATHE_MEMBER(weight), kFloats).only(kProjecting),
    input(LATHE_MEMBER(pre), kSingles).only(kProjecting),
    input(LATHE_MEMBER(dresidual_out), kFloats),
    input(LATHE_MEMBER(dout), kFloats).only(kProjecting),
    input(LATHE_MEMBER(dpost_out), kSingles).only(kGating),
    input(LATHE_MEMBER(dcomb_out), kSingles).only(kGating),
    input(LATHE_MEMBER(dpre_out), kSingles).only(kGating),
    output(LATHE_MEMBER(dresidual), kFloats).required(),
    output(LATHE_MEMBER(dx), kFloats).only(kMixing).required(),
    output(LATHE_MEMBER(dpost), kSingles).only(kMixing),
    output(LATHE_MEMBER(dcomb), kSingles).only(kMixing),
    output(LATHE_MEMBER(dfn), kFloats).only(kProjecting),
    output(LATHE_MEMBER(dbase), kSingles).only(kProjecting),
    output(LATHE_MEMBER(dscale), kSingles).only(kProjecting),
    output(LATHE_MEMBER(dweight), kFloats).only(kProjecting),
    output(LATHE_MEMBER(dpre), kSingles).only(kProjecting),
    number(LATHE_MEMBER(rms_eps)).only(kProjecting),
    number(LATHE_MEMBER(pre_eps)).only(kProjecting),
    number(LATHE_MEMBER(sinkhorn_eps)).only(kGating),
    number(LATHE_MEMBER(norm_eps)).only(kProjecting),
    number(LATHE_MEMBER(post_mult)).only(kGating).zero_for_default(),
    number(LATHE_MEMBER(sinkhorn_iters)).only(kGating).zero_for_default(),
    choice(LATHE_MEMBER(pre_form), kPreForms).only(kProjecting),
    choice(LATHE_MEMBER(comb_form), kCombForms).only(kCombing),
    flag(LATHE_MEMBER(eps_outside)).only(kProjecting),
    config(LATHE_MEMBER(config)),
    workspace(LATHE_MEMBER(workspace)),
    workspace_bytes(LATHE_MEMBER(workspace_bytes)),
    input(LATHE_MEMBER(projection), kSingles).only(kProjecting));

constexpr auto kBackwardShapeFields = kShapeFieldsOf<kBackwardNames, kNoQuantFields>;

constexpr auto kBackwardProblemFields = LATHE_FIELDS(BackwardProblem,
    size(LATHE_MEMBER(tokens), "token count").up_to(kMaxTokens).as_count(),
    nested(LATHE_MEMBER(shape), kBackwardShapeFields),
    derived(LATHE_MEMBER(skipped)));

constexpr auto kBackwardConfigFields = LATHE_FIELDS(BackwardConfig,
    nested(LATHE_MEMBER(shape), kBackwardShapeFields),
    knob(LATHE_MEMBER(warps)),
    knob(LATHE_MEMBER(stages)),
    knob(LATHE_MEMBER(single)).flag(),
    derived(LATHE_MEMBER(only_fn)).flag());
// clang-format on

constexpr jit::KernelTemplate backward_template(const char* stage, const char* header,
                                                const char* function) {
  return {.stage = stage,
          .header = header,
          .function = function,
          .config_type = "mhc::BackwardConfig",
          .fields = kBackwardConfigFields,
          .params_type = "mhc::BackwardParams",
          .params_bytes = sizeof(BackwardParams)};
}

// The gradients that the last launch adds up, each with its input, in the order of its jobs.
std::array<std::pair<const lathe_tensor*, const lathe_tensor*>, BackwardParams::kJobs> summed_in(
    const Backward::Args& args) {
  return {{{&args.dfn, &args.fn},
           {&args.dweight, &args.weight},
           {&args.dbase, &args.base},
           {&args.dscale, &args.scale},
           {&args.dpost, &args.post},
           {&args.dcomb, &args.comb}}};
}

}  // namespace

const ops::Tables Backward::kTables{kBackwardArguments, kBackwardProblemFields,
                                    kBackwardConfigFields};

const jit::KernelTemplate Backward::kProductsKernel =
    backward_template("_products", "mhc/backward/products.cuh", "mhc::backward_products");
const jit::KernelTemplate Backward::kGatesKernel =
    backward_template("_gates", "mhc/backward/gates.cuh", "mhc::backward_gates");
const jit::KernelTemplate Backward::kStreamsKernel =
    backward_template("", "mhc/backward/streams.cuh", "mhc::backward_streams");

BackwardProblem Backward::check(ops::Call& call, const Args& args, Params& params) {
  const Checker all(call, args);
  mhc::Params& forward = params.forward;
  all.take_site(args, forward);
  const Shape& shape = all.shape;
  if (shape.projects()) ops::require(call[args.projection]);
  if (shape.pre_form != PreForm::shifted &&
      (ops::is_present(args.dpre) || ops::is_present(args.dpre_out)))
    reject("dpre and dpre_out need the pre_form shifted");
  if (!shape.has_comb() && ops::is_present(args.dcomb_out))
    reject("dcomb_out does not go with the comb_form none");
  all.take_streams(params.dresidual_out, args.dresidual_out);
  all.take_rows(forward.out, args.dout);
  all.take_post_gates(forward.post_out, args.dpost_out);
  all.take_comb(forward.comb_out, args.dcomb_out);
  all.take_post_gates(forward.pre_out, args.dpre_out);
  all.take_streams(params.dresidual, args.dresidual);
  all.take_rows(params.dx, args.dx);
  all.take_post_gates(params.dpre, args.dpre);
  int skipped = 0;
  for (int job = 0; const auto& [member, of] : summed_in(args)) {
    const Tensor gradient = call[*member];
    const Tensor input = call[*of];
    SumJob& sums = params.jobs[job];
    skipped |= (gradient.present() ? 0 : 1) << job++;
    if (!gradient.present()) continue;
    if (!input.present()) reject(gradient.name, " needs ", input.name);
    ops::require_shape(gradient, input.shape(), "that of its input");
    ops::require_dtype(gradient, input.dtype(), "that of its input");
    if (ops::count_elements(gradient) > 0) ops::require_contiguous(gradient, gradient.rank());
    call.point(sums.sums, gradient);
  }
  return {all.tokens, shape, skipped};
}

ops::Output Backward::shape_output(const ops::Tensors& call, const Args& args,
                                   const lathe_tensor& output) {
  const lathe_tensor* model = &output == &args.dx     ? &args.x
                              : &output == &args.dpre ? &args.pre
                                                      : &args.residual;
  for (const auto& [gradient, input] : summed_in(args)) model = gradient == &output ? input : model;
  ops::require(call[*model]);
  return ops::Output::like(call[*model]);
}

void Backward::settle(Problem& problem) { settle_shape(problem.shape); }

}  // namespace lathe::mhc
