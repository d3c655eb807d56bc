#include "ops/mhc/mhc.h"

#include "ops/mhc/site.h"

namespace lathe::mhc {
namespace {

using namespace fields;
using namespace ops::arguments;
using ops::Tensor;

enum InPlace { kResidual = 1, kX, kPost, kComb };

// clang-format off
constexpr auto kArguments = LATHE_ARGUMENTS(lathe_mhc_args,
    input(LATHE_MEMBER(residual), kFloats).required().in_place(kResidual),
    input(LATHE_MEMBER(x), kFloats).only(kMixing).required().in_place(kX),
    input(LATHE_MEMBER(post), kSingles).only(kMixing).required().in_place(kPost),
    input(LATHE_MEMBER(comb), kSingles).only(kMixing).in_place(kComb),
    output(LATHE_MEMBER(residual_out), kFloats).only(kMixing).required().in_place(kResidual),
    input(LATHE_MEMBER(fn), kFloats).only(kProjecting),
    input(LATHE_MEMBER(base), kSingles).only(kProjecting),
    input(LATHE_MEMBER(scale), kSingles).only(kProjecting),
    input(LATHE_MEMBER(weight), kFloats).only(kProjecting),
    output(LATHE_MEMBER(out), kFloats).only(kProjecting).in_place(kX),
    output(LATHE_MEMBER(post_out), kSingles).only(kGating).required().in_place(kPost),
    output(LATHE_MEMBER(comb_out), kSingles).only(kGating).in_place(kComb),
    number(LATHE_MEMBER(rms_eps)).only(kProjecting),
    number(LATHE_MEMBER(pre_eps)).only(kProjecting),
    number(LATHE_MEMBER(sinkhorn_eps)).only(kGating),
    number(LATHE_MEMBER(norm_eps)).only(kProjecting),
    number(LATHE_MEMBER(post_mult)).only(kGating).zero_for_default(),
    number(LATHE_MEMBER(sinkhorn_iters)).only(kGating).zero_for_default(),
    flag(LATHE_MEMBER(batch_invariant)).only(kProjecting),
    config(LATHE_MEMBER(config)).only(kProjecting),
    workspace(LATHE_MEMBER(workspace)).only(kProjecting),
    workspace_bytes(LATHE_MEMBER(workspace_bytes)).only(kProjecting),
    LATHE_QUANT_ARGUMENTS(kProjecting),
    input(LATHE_MEMBER(pre), kSingles).only(kProjecting),
    output(LATHE_MEMBER(pre_out), kSingles).only(kGating),
    choice(LATHE_MEMBER(pre_form), kPreForms).only(kProjecting),
    choice(LATHE_MEMBER(comb_form), kCombForms).only(kCombing),
    flag(LATHE_MEMBER(eps_outside)).only(kProjecting),
    output(LATHE_MEMBER(projection), kSingles).only(kProjecting));

constexpr auto kProblemFields = LATHE_FIELDS(MhcProblem,
    size(LATHE_MEMBER(tokens), "token count").up_to(kMaxTokens).as_count(),
    nested(LATHE_MEMBER(shape), kShapeFields),
    key(LATHE_MEMBER(batch_invariant), kInvariantHelp).flag());

constexpr auto kProjectFields = LATHE_FIELDS(ProjectConfig,
    nested(LATHE_MEMBER(shape), kShapeFields),
    knob(LATHE_MEMBER(splits)),
    knob(LATHE_MEMBER(single)).flag(),
    knob(LATHE_MEMBER(fma)).flag(),
    knob(LATHE_MEMBER(ahead)),
    derived(LATHE_MEMBER(partial_sets)));

constexpr auto kConfigFields = LATHE_FIELDS(Mhc::Config,
    nested(LATHE_MEMBER(project), kProjectFields),
    knob(LATHE_MEMBER(tile)),
    knob(LATHE_MEMBER(words)));

constexpr auto kFinishFields = LATHE_FIELDS(FinishConfig,
    nested(LATHE_MEMBER(shape), kShapeFields),
    knob(LATHE_MEMBER(words)));

constexpr auto kPostFields = LATHE_FIELDS(PostConfig,
    nested(LATHE_MEMBER(shape), kShapeFields));
// clang-format on

ops::Quantised quantised_of(const ops::Tensors& call, const lathe_mhc_args& args) {
  return {call, args, {call[args.residual], count_token_axes(call[args.residual]), 1}};
}

}  // namespace

const ops::Tables Mhc::kTables{kArguments, kProblemFields, kConfigFields};

const jit::KernelTemplate Mhc::kSingleKernel =
    forward_template("", "mhc/single.cuh", "mhc::single", "mhc::ProjectConfig", kProjectFields);
const jit::KernelTemplate Mhc::kProjectKernel = forward_template(
    "_project", "mhc/project.cuh", "mhc::project", "mhc::ProjectConfig", kProjectFields);
const jit::KernelTemplate Mhc::kFinishKernel = forward_template(
    "_finish", "mhc/finish.cuh", "mhc::finish", "mhc::FinishConfig", kFinishFields);
const jit::KernelTemplate Mhc::kPostKernel =
    forward_template("", "mhc/post.cuh", "mhc::post", "mhc::PostConfig", kPostFields);

MhcProblem Mhc::check(ops::Call& call, const Args& args, Params& params) {
  const Checker all(call, args);
  all.take_site(args, params);
  Shape shape = all.shape;
  if (shape.pre_form != PreForm::shifted && ops::is_present(args.pre_out))
    reject("pre and pre_out need the pre_form shifted");
  if (shape.pre_form == PreForm::shifted && shape.has_gates()) ops::require(call[args.pre_out]);
  all.require_just_if(args.comb_out, shape.has_gates() && shape.has_comb(), "the comb_form none");
  all.take_rows(params.out, args.out);
  all.take_post_gates(params.post_out, args.post_out);
  all.take_comb(params.comb_out, args.comb_out);
  all.take_post_gates(params.pre_out, args.pre_out);
  const ops::Quantised quantised = quantised_of(call, args);
  shape.quant = quantised.config();
  if (shape.kind == Kind::post && shape.quant.is_on()) reject("this op has no result to quantise");
  if (shape.kind != Kind::post && !shape.quant.is_on()) ops::require(call[args.out]);
  quantised.take(call, params.quant);
  call.skip_if(all.tokens == 0);
  return {all.tokens, shape, args.batch_invariant != 0};
}

ops::Output Mhc::shape_output(const ops::Tensors& call, const Args& args,
                              const lathe_tensor& output) {
  const Tensor residual = call[args.residual];
  const int streams = count_token_axes(residual);
  if (&output == &args.residual_out) return ops::Output::like(residual);
  if (&output == &args.codes || &output == &args.scales)
    return quantised_of(call, args).shape_of(output);
  if (&output == &args.out) return ops::Output(residual, streams).then_axis(streams + 1);
  if (&output == &args.projection) {
    ops::require_rank(call[args.fn], 2, 2, "[rows, streams * hidden]");
    return ops::Output(residual, streams).of(DType::f32).then_size(args.fn.shape[0] + 1);
  }
  ops::Output gates = ops::Output(residual, streams + 1).of(DType::f32);
  if (&output == &args.comb_out) return gates.then_axis(streams);
  return has_column_axis(args.post, streams) ? gates.then_size(1) : gates;
}

void Mhc::settle(Problem& problem) {
  Shape& shape = problem.shape;
  settle_shape(shape);
  if (shape.quant.is_on() && !shape.can_be_fused())
    reject("a quantised result needs 2 or 4 streams in fp16 or bf16");
  ops::settle(shape.quant, shape.hidden);
}

// The tokens take several passes where the workspace holds only some of them.
void Mhc::launch(Params& params, ops::Launches launches, CUstream stream) {
  for (params.first_token = 0; params.first_token < params.tokens;
       params.first_token += params.pass_tokens)
    ops::launch_in_turn(params, launches, stream);
}

}  // namespace lathe::mhc
