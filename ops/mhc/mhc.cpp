#include "ops/mhc/mhc.h"

#include <cfloat>

#include "ops/core/quantised.h"

namespace lathe::mhc {
namespace {

using namespace fields;
using namespace ops::arguments;
using ops::Tensor;

constexpr int kMaxHidden = 1 << 16;
constexpr std::int64_t kMaxTokens = 1 << 25;
constexpr std::array kNames{"mhc_pre", "mhc_post", "mhc_fused", "mhc_head"};
constexpr Variants kMixing(Kind::post, Kind::fused);
constexpr Variants kProjecting(Kind::pre, Kind::fused, Kind::head);
constexpr Variants kGating(Kind::pre, Kind::fused);
constexpr Variants kCombing(Kind::pre, Kind::post, Kind::fused);
constexpr std::array kPreForms{"own", "shifted", "mean"};
constexpr std::array kCombForms{"sinkhorn", "transposed", "none"};
enum InPlace { kResidual = 1, kX, kPost, kComb };

// clang-format off
constexpr auto kArguments = LATHE_ARGUMENTS(lathe_mhc_args,
    input(LATHE_MEMBER(residual), kHalves).required().in_place(kResidual),
    input(LATHE_MEMBER(x), kHalves).only(kMixing).required().in_place(kX),
    input(LATHE_MEMBER(post), kSingles).only(kMixing).required().in_place(kPost),
    input(LATHE_MEMBER(comb), kSingles).only(kMixing).in_place(kComb),
    output(LATHE_MEMBER(residual_out), kHalves).only(kMixing).required().in_place(kResidual),
    input(LATHE_MEMBER(fn), kFloats).only(kProjecting),
    input(LATHE_MEMBER(base), kSingles).only(kProjecting),
    input(LATHE_MEMBER(scale), kSingles).only(kProjecting),
    input(LATHE_MEMBER(weight), kHalves).only(kProjecting),
    output(LATHE_MEMBER(out), kHalves).only(kProjecting).in_place(kX),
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
    flag(LATHE_MEMBER(eps_outside)).only(kProjecting));

constexpr auto kShapeFields = LATHE_FIELDS(Shape,
    variant(LATHE_MEMBER(kind), kNames, "mhc::Kind"),
    key(LATHE_MEMBER(hidden), "elements in a row, a multiple of 8").up_to(kMaxHidden),
    key(LATHE_MEMBER(streams), "residual streams: 2 or 4").between(2, 4).by_default(4),
    key(LATHE_MEMBER(dtype), "dtype of the inputs").of(kHalves),
    key(LATHE_MEMBER(fn), "dtype of fn, for the ops that take it").named("fn_dtype").of(kFloats).by_default(DType::f32),
    nested(LATHE_MEMBER(quant), ops::kQuantFields),
    key(LATHE_MEMBER(pre_form), "the gates that sum the streams").choice(kPreForms, "mhc::PreForm"),
    key(LATHE_MEMBER(comb_form), "how the streams mix").choice(kCombForms, "mhc::CombForm"),
    key(LATHE_MEMBER(eps_outside), "rms_eps is added after the root").flag());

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

constexpr jit::KernelTemplate kernel(const char* stage, const char* header, const char* function,
                                     const char* config_type, std::span<const Field> list) {
  return {.stage = stage,
          .header = header,
          .function = function,
          .config_type = config_type,
          .fields = list,
          .params_type = "mhc::Params",
          .params_bytes = sizeof(Params)};
}

void check_sizes(std::int64_t hidden, std::int64_t streams) {
  if (hidden < kWordColumns || hidden > kMaxHidden || hidden % kWordColumns != 0)
    reject("the hidden size must be a multiple of 8 from 8 to ", kMaxHidden, ", got ", hidden);
  if (streams != 2 && streams != 4) reject("there must be 2 or 4 streams, got ", streams);
}

int count_token_axes(const Tensor& residual) {
  ops::require_rank(residual, 2, LATHE_MAX_RANK, "[tokens..., streams, hidden]");
  return residual.rank() - 2;
}

bool has_column_axis(const lathe_tensor& post, std::int64_t token_axes) {
  return post.rank == token_axes + 2;
}

// Checks each tensor against the residual. One that is absent leaves its place in the params empty.
class Checker {
 public:
  using Sizes = std::initializer_list<std::int64_t>;

  Checker(ops::Call& call, const Tensor& residual, DType fn)
      : call_(call), token_axes_(residual.shape().first(count_token_axes(residual))) {
    const std::int64_t streams = residual.shape()[token_axes_.size()];
    check_sizes(residual.shape().back(), streams);
    shape = {static_cast<Kind>(call.variant()), static_cast<int>(residual.shape().back()),
             static_cast<int>(streams), residual.dtype(), fn};
    tokens = ops::count_positions(residual, residual.rank() - 2);
    if (tokens > kMaxTokens) reject("there may be up to ", kMaxTokens, " tokens, got ", tokens);
  }

  // The last `dense` of a token's own axes must be contiguous.
  void take_tokens(Tokens& view, const lathe_tensor& member, Sizes own, int dense,
                   int alignment = kWordBytes) const {
    const Tensor tensor = call_[member];
    if (!tensor.present()) return;
    check_dtype(tensor);
    ops::require_shape(tensor, token_axes_, own, "from residual");
    if (tokens == 0) return;
    ops::require_contiguous(tensor, dense);
    const int element = size_of(tensor.dtype());
    const std::int64_t stride =
        ops::merged_stride(tensor, static_cast<int>(token_axes_.size())) * element;
    if (stride > UINT32_MAX) reject(tensor.name, " must have its tokens less than 4 GiB apart");
    ops::require_aligned(tensor, dense, alignment);
    view.stream_stride = std::ssize(own) > dense ? member.strides[token_axes_.size()] * element : 0;
    view.token_stride = static_cast<u32>(stride);
    call_.point(view.data, tensor);
  }

  // vLLM gives them a last axis of one element.
  void take_post_gates(Tokens& view, const lathe_tensor& member) const {
    // A token's gates are loaded as one vector.
    const int alignment = size_of(DType::f32) * shape.streams;
    if (has_column_axis(member, std::ssize(token_axes_))) {
      take_tokens(view, member, {shape.streams, 1}, 2, alignment);
    } else {
      take_tokens(view, member, {shape.streams}, 1, alignment);
    }
  }

  template <class T>
  void take_parameter(const T*& slot, const lathe_tensor& member, Sizes sizes,
                      int alignment) const {
    const Tensor tensor = call_[member];
    if (!tensor.present()) return;
    check_dtype(tensor);
    ops::require_shape(tensor, sizes, "from residual");
    ops::require_contiguous(tensor, tensor.rank());
    ops::require_aligned(tensor, tensor.rank(), alignment);
    call_.point(slot, tensor);
  }

  Shape shape{};
  std::int64_t tokens = 0;

 private:
  void check_dtype(const Tensor& tensor) const {
    if (!call_.argument_of(tensor.view).dtypes.holds(DType::f32))
      ops::require_dtype(tensor, shape.dtype, "that of residual");
  }

  ops::Call& call_;
  std::span<const std::int64_t> token_axes_;
};

ops::Quantised quantised_of(const ops::Tensors& call, const lathe_mhc_args& args) {
  return {call, args, {call[args.residual], count_token_axes(call[args.residual]), 1}};
}

// Each form has just the tensors that it uses.
void check_forms(const ops::Call& call, const lathe_mhc_args& args, const Shape& shape) {
  const auto check = [&](const lathe_tensor& member, bool is_used, const char* form) {
    if (is_used) return ops::require(call[member]);
    if (ops::is_present(member)) reject(call[member].name, " does not go with ", form);
  };
  const bool is_shifted = shape.pre_form == PreForm::shifted;
  if (shape.pre_form == PreForm::mean && shape.kind != Kind::head)
    reject("the pre_form mean is for mhc_head alone");
  if (!is_shifted && (ops::is_present(args.pre) || ops::is_present(args.pre_out)))
    reject("pre and pre_out need the pre_form shifted");
  if (is_shifted && shape.has_gates()) ops::require(call[args.pre_out]);
  check(args.comb, shape.mixes() && shape.has_comb(), "the comb_form none");
  check(args.comb_out, shape.has_gates() && shape.has_comb(), "the comb_form none");
  for (const lathe_tensor* parameter : {&args.fn, &args.base, &args.scale})
    check(*parameter, shape.projects(), "a head whose pre_form is not own");
  if (!shape.has_comb() && args.sinkhorn_iters != 0)
    reject("sinkhorn_iters does not go with the comb_form none");
  if (!shape.projects() && shape.eps_outside != 0) reject("eps_outside needs fn");
}

float checked_number(const char* name, double value) {
  if (!(value >= 0 && value <= FLT_MAX))
    reject(name, " must be a finite number that is not negative, got ", value);
  return static_cast<float>(value);
}

void take_options(const lathe_mhc_args& args, Params& params) {
  constexpr int kDefaultIterations = 20;
  constexpr int kMaxIterations = 1000;
  params.rms_eps = checked_number("rms_eps", args.rms_eps);
  params.pre_eps = checked_number("pre_eps", args.pre_eps);
  params.sinkhorn_eps = checked_number("sinkhorn_eps", args.sinkhorn_eps);
  params.norm_eps = checked_number("norm_eps", args.norm_eps);
  params.post_mult = args.post_mult == 0 ? 2 : checked_number("post_mult", args.post_mult);
  if (args.sinkhorn_iters < 0 || args.sinkhorn_iters > kMaxIterations)
    reject("sinkhorn_iters must be from 0 to ", kMaxIterations, ", got ", args.sinkhorn_iters);
  params.sinkhorn_iters = args.sinkhorn_iters == 0 ? kDefaultIterations : args.sinkhorn_iters;
}

}  // namespace

const ops::Tables Mhc::kTables{kArguments, kProblemFields, kConfigFields};

const jit::KernelTemplate Mhc::kSingleKernel =
    kernel("", "mhc/single.cuh", "mhc::single", "mhc::ProjectConfig", kProjectFields);
const jit::KernelTemplate Mhc::kProjectKernel =
    kernel("_project", "mhc/project.cuh", "mhc::project", "mhc::ProjectConfig", kProjectFields);
const jit::KernelTemplate Mhc::kFinishKernel =
    kernel("_finish", "mhc/finish.cuh", "mhc::finish", "mhc::FinishConfig", kFinishFields);
const jit::KernelTemplate Mhc::kPostKernel =
    kernel("", "mhc/post.cuh", "mhc::post", "mhc::PostConfig", kPostFields);

MhcProblem Mhc::check(ops::Call& call, const Args& args, Params& params) {
  const Checker all(call, call[args.residual], call[args.fn].dtype());
  Shape shape = all.shape;
  shape.pre_form = static_cast<PreForm>(args.pre_form);
  shape.comb_form = static_cast<CombForm>(args.comb_form);
  shape.eps_outside = args.eps_outside != 0;
  check_forms(call, args, shape);
  const std::int64_t n = shape.streams;
  const std::int64_t h = shape.hidden;
  all.take_tokens(params.residual, args.residual, {n, h}, 1);
  all.take_tokens(params.x, args.x, {h}, 1);
  all.take_post_gates(params.post, args.post);
  all.take_tokens(params.comb, args.comb, {n, n}, 2);
  all.take_parameter(params.fn, args.fn, {shape.rows(), n * h}, kWordBytes);
  all.take_parameter(params.base, args.base, {shape.rows()}, sizeof(float));
  all.take_parameter(params.scale, args.scale, {shape.scales()}, sizeof(float));
  all.take_parameter(params.weight, args.weight, {h}, kWordBytes);
  all.take_tokens(params.residual_out, args.residual_out, {n, h}, 1);
  all.take_tokens(params.out, args.out, {h}, 1);
  all.take_post_gates(params.post_out, args.post_out);
  all.take_tokens(params.comb_out, args.comb_out, {n, n}, 2);
  all.take_post_gates(params.pre, args.pre);
  all.take_post_gates(params.pre_out, args.pre_out);
  take_options(args, params);
  const ops::Quantised quantised = quantised_of(call, args);
  shape.quant = quantised.config();
  if (shape.kind == Kind::post && shape.quant.is_on()) reject("this op has no result to quantise");
  if (shape.kind != Kind::post && !shape.quant.is_on()) ops::require(call[args.out]);
  quantised.take(call, params.quant);
  params.tokens = static_cast<u32>(all.tokens);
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
  ops::Output gates = ops::Output(residual, streams + 1).of(DType::f32);
  if (&output == &args.comb_out) return gates.then_axis(streams);
  return has_column_axis(args.post, streams) ? gates.then_size(1) : gates;
}

void Mhc::settle(Problem& problem) {
  Shape& shape = problem.shape;
  check_sizes(shape.hidden, shape.streams);
  // One manifest entry may name all four ops, so each drops the keys that do not change its kernel.
  if (shape.kind == Kind::post) {
    shape = {shape.kind,    shape.hidden,
             shape.streams, shape.dtype,
             DType::f32,    {},
             PreForm::own,  shape.has_comb() ? CombForm::sinkhorn : CombForm::none};
  }
  if (shape.kind == Kind::head) shape.comb_form = CombForm::sinkhorn;
  if (shape.kind != Kind::head && shape.pre_form == PreForm::mean) shape.pre_form = PreForm::own;
  if (!shape.projects()) {
    shape.fn = DType::f32;
    shape.eps_outside = 0;
  }
  ops::settle(shape.quant, shape.hidden);
}

// The tokens take several passes where the workspace holds only some of them.
void Mhc::launch(Params& params, ops::Launches launches, CUstream stream) {
  for (params.first_token = 0; params.first_token < params.tokens;
       params.first_token += params.pass_tokens)
    ops::launch_in_turn(params, launches, stream);
}

}  // namespace lathe::mhc
