#include "ops/conv/backward.h"

namespace lathe::conv {
namespace {

using namespace fields;
using namespace ops::arguments;
using ops::Tensor;

// clang-format off
constexpr auto kBackwardArguments = LATHE_ARGUMENTS(lathe_causal_conv1d_backward_args,
    input(LATHE_MEMBER(x), kFloats).required(),
    input(LATHE_MEMBER(dy), kFloats).required(),
    input(LATHE_MEMBER(weight), kFloats).required(),
    input(LATHE_MEMBER(bias), kFloats),
    input(LATHE_MEMBER(cu_seqlens), kIndices),
    input(LATHE_MEMBER(initial_state), kFloats),
    input(LATHE_MEMBER(dfinal_state), kFloats),
    output(LATHE_MEMBER(dx), kFloats),
    output(LATHE_MEMBER(dweight), kFloats),
    output(LATHE_MEMBER(dbias), kFloats),
    output(LATHE_MEMBER(dinitial_state), kFloats),
    flag(LATHE_MEMBER(silu)),
    config(LATHE_MEMBER(config)),
    workspace(LATHE_MEMBER(workspace)),
    workspace_bytes(LATHE_MEMBER(workspace_bytes)));

constexpr auto kBackwardProblemFields = LATHE_FIELDS(BackwardProblem,
    nested(LATHE_MEMBER(batch), ops::kBatchFields<ops::Counted::tokens, ops::kMaxTokens>),
    nested(LATHE_MEMBER(shape), kShapeFields),
    key(LATHE_MEMBER(frozen), "the weight and the bias get no gradient").flag());

constexpr auto kBackwardConfigFields = LATHE_FIELDS(BackwardConfig,
    nested(LATHE_MEMBER(shape), kShapeFields),
    derived(LATHE_MEMBER(aligned)).flag(),
    knob(LATHE_MEMBER(threads)),
    knob(LATHE_MEMBER(vector)),
    knob(LATHE_MEMBER(ahead)));
// clang-format on

void take_gradient(ops::Call& call, char*& place, const Tensor& gradient, const Tensor& parameter) {
  if (!gradient.present()) return;
  ops::require_shape(gradient, parameter.shape(), "that of its parameter");
  ops::require_dtype(gradient, parameter.dtype(), "that of its parameter");
  ops::require_contiguous(gradient, gradient.rank());
  call.point(place, gradient);
}

void take_windows(ops::Batch& batch, const Tensor& dfinal, ConvShape& shape,
                  BackwardParams& params) {
  constexpr const char* kAxes = "sequences, channels, width - 1";
  const DType dtype =
      batch.take_sequences(params.sequences, {shape.channels, shape.window()}, kAxes);
  if (dtype != DType::none) shape.state = dtype;
  if (!dfinal.present()) return;
  ops::require_shape(dfinal, {}, {batch.problem().sequences, shape.channels, shape.window()},
                     kAxes);
  if (dtype != DType::none) ops::require_dtype(dfinal, dtype, "that of the other windows");
  shape.state = dfinal.dtype();
  batch.take_state(params.dfinal, dfinal);
}

}  // namespace

const ops::Tables Backward::kTables{kBackwardArguments, kBackwardProblemFields,
                                    kBackwardConfigFields};

const jit::KernelTemplate Backward::kKernel{.op = "causal_conv1d_backward",
                                            .header = "conv/backward.cuh",
                                            .function = "conv::backward",
                                            .config_type = "conv::BackwardConfig",
                                            .fields = kBackwardConfigFields,
                                            .params_type = "conv::BackwardParams",
                                            .params_bytes = sizeof(BackwardParams)};

BackwardProblem Backward::check(ops::Call& call, const Args& args, Params& all) {
  BackwardParams& params = all.tokens;
  const Tensor x = call[args.x];
  const Tensor weight = call[args.weight];
  const Tensor bias = call[args.bias];
  ops::Batch batch(call, x, 1, "[tokens, channels] or [sequences, length, channels]",
                   {.cu_seqlens = call[args.cu_seqlens],
                    .initial_state = call[args.initial_state],
                    .final_state = call[args.dinitial_state]});
  // With no sequences, there are still zeros to write.
  call.skip_if(false);
  const int channels = ops::bounded(batch.own_size(x, 0), kMaxChannels, "x", "channels");
  ConvShape shape{channels,      check_filters(weight, bias, channels),
                  x.dtype(),     weight.dtype(),
                  bias.dtype(),  x.dtype(),
                  args.silu != 0};
  call.point(params.weight, weight);
  call.point(params.bias, bias);
  const auto take_tokens = [&](TokenView& view, const Tensor& tensor) {
    if (!tensor.present()) return;
    batch.take_tokens(view, tensor, {channels}, "that of x");
    ops::require_dtype(tensor, x.dtype(), "that of x");
    if (batch.problem().all_tokens() > 0) ops::require_contiguous(tensor, 1);
    batch.needs_alignment(tensor);
  };
  take_tokens(params.x, x);
  take_tokens(params.dy, call[args.dy]);
  take_tokens(params.dx, call[args.dx]);
  take_windows(batch, call[args.dfinal_state], shape, params);

  const bool has_dweight = ops::is_present(args.dweight);
  if (ops::is_present(args.dbias) != (has_dweight && bias.present()))
    reject("dbias must be given just where there are both a bias and dweight");
  take_gradient(call, all.dweight.first, call[args.dweight], weight);
  take_gradient(call, all.dbias.first, call[args.dbias], bias);
  BackwardProblem problem{batch.problem(), shape, !has_dweight};
  if ((weight.address() | bias.address()) % kWordBytes != 0) problem.batch.aligned = 0;
  params.all_tokens = static_cast<int>(problem.batch.all_tokens());
  return problem;
}

ops::Output Backward::shape_output(const ops::Tensors& call, const Args& args,
                                   const lathe_tensor& output) {
  const lathe_tensor& input = &output == &args.dx        ? args.x
                              : &output == &args.dweight ? args.weight
                              : &output == &args.dbias   ? args.bias
                                                         : args.initial_state;
  ops::require(call[input]);
  return ops::Output::like(call[input]);
}

void Backward::settle(Problem& problem) {
  problem.batch.settle_packed();
  if (problem.shape.channels_first != 0) reject("the backward pass needs contiguous channels");
}

}  // namespace lathe::conv
