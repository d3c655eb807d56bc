#include "ops/conv/conv.h"

namespace lathe::conv {
namespace {

using namespace fields;
using namespace ops::arguments;

enum InPlace { kTokens = 1, kStates };

// clang-format off
constexpr auto kArguments = LATHE_ARGUMENTS(lathe_causal_conv1d_args,
    input(LATHE_MEMBER(x), kFloats).required().in_place(kTokens),
    output(LATHE_MEMBER(out), kFloats).required().in_place(kTokens),
    input(LATHE_MEMBER(weight), kFloats).required(),
    input(LATHE_MEMBER(bias), kFloats),
    input(LATHE_MEMBER(cu_seqlens), kIndices),
    input(LATHE_MEMBER(initial_state), kFloats).in_place(kStates),
    output(LATHE_MEMBER(final_state), kFloats).in_place(kStates),
    updated(LATHE_MEMBER(pool), kFloats),
    input(LATHE_MEMBER(indices), kIndices),
    input(LATHE_MEMBER(write_indices), kIndices),
    input(LATHE_MEMBER(accepted), kIndices),
    input(LATHE_MEMBER(has_initial_state), kFlags),
    number(LATHE_MEMBER(first_valid_slot)),
    flag(LATHE_MEMBER(silu)),
    config(LATHE_MEMBER(config)),
    updated(LATHE_MEMBER(draft_pool), kFloats),
    input(LATHE_MEMBER(checkpoint_offsets), kIndices),
    input(LATHE_MEMBER(checkpoint_indices), kIndices));

constexpr auto kProblemFields = LATHE_FIELDS(ConvProblem,
    nested(LATHE_MEMBER(batch), ops::kBatchFields<ops::Counted::sequences, ops::kMaxTokens>),
    nested(LATHE_MEMBER(shape), kShapeFields),
    derived(LATHE_MEMBER(per_token)));

constexpr auto kConfigFields = LATHE_FIELDS(ConvConfig,
    nested(LATHE_MEMBER(shape), kShapeFields),
    derived(LATHE_MEMBER(aligned)).flag(),
    knob(LATHE_MEMBER(threads)),
    knob(LATHE_MEMBER(items)),
    knob(LATHE_MEMBER(vector)),
    knob(LATHE_MEMBER(tile)),
    knob(LATHE_MEMBER(prefetch)));
// clang-format on

bool has_channels_first(const ops::Tensor& rows) {
  return rows.rank() > 0 && rows.shape().back() > 1 && rows.view.strides[rows.rank() - 1] != 1;
}

// How many drafts' windows fit into a slot of a pool, each a column after the last.
int windows_in(const ops::Tensor& pool, const ConvShape& shape) {
  return ops::bounded(pool.view.shape[2], ops::kMaxTokens, pool.name, "columns") - shape.window() +
         1;
}

void take_draft_pool(ops::Batch& batch, const ConvShape& shape, Sequences& all) {
  constexpr const char* kAxes =
      "[slots, drafts, channels, width - 1] or [slots, channels, columns]";
  const ops::Tensor& drafts = batch.states().draft_pool;
  if (drafts.rank() != 3)
    return batch.take_draft_pool(all, 2, {shape.channels, shape.window()}, kAxes);
  const std::int64_t columns = larger<std::int64_t>(drafts.view.shape[2], shape.window());
  batch.take_draft_pool(all, 1, {shape.channels, columns}, kAxes);
  ops::spread_drafts(all, windows_in(drafts, shape), all.destination.column_stride);
}

}  // namespace

int check_filters(const ops::Tensor& weight, const ops::Tensor& bias, std::int64_t channels) {
  ops::require_rank(weight, 2, 3, "[channels, width] or [channels, 1, width]");
  const std::int64_t width = weight.shape().back();
  if (width < 2 || width > kMaxWidth) {
    reject("weight must have a width of 2 to ", kMaxWidth, ", got the shape ",
           ops::shape_text(weight.shape()));
  }
  const std::array<std::int64_t, 3> shape{channels, weight.rank() == 3 ? 1 : width, width};
  ops::require_shape(weight, {shape.data(), weight.shape().size()},
                     "the channels of x, and the width");
  ops::require_contiguous(weight, weight.rank());
  if (bias.present()) {
    ops::require_shape(bias, {&channels, 1}, "the channels of x");
    ops::require_contiguous(bias, 1);
  }
  return static_cast<int>(width);
}

void take_windows(ops::Batch& batch, ConvShape& shape, ConvParams& params) {
  const ops::StateTensors& states = batch.states();
  const lathe_tensor& pool = states.pool.view;
  const std::int64_t columns = params.rolls != 0 && pool.rank == 3
                                   ? larger<std::int64_t>(pool.shape[2], shape.window())
                                   : shape.window();
  Sequences& all = params.sequences;
  const DType dtype =
      batch.take_sequences(all, {shape.channels, columns}, "states, channels, width - 1");
  if (dtype != DType::none) shape.state = dtype;
  if (states.draft_pool.present()) {
    take_draft_pool(batch, shape, all);
  } else if (params.rolls != 0 && !states.stores_last) {
    if (states.destination_indices().rank() > states.indices.rank())
      reject("with accepted, write_indices must have one axis, as indices has");
    all.write_indices.column_stride = 0;
    ops::spread_drafts(all, windows_in(states.pool, shape), all.destination.column_stride);
  }
  if (params.rolls != 0) {
    all.indices.columns = windows_in(states.pool, shape);
    all.indices.column_stride = 0;
  }
  if (states.checkpoint_offsets.present()) {
    batch.take_checkpoint_offsets(params.checkpoints, all);
  } else if (states.checkpoint_indices.present()) {
    reject("checkpoint_indices needs checkpoint_offsets");
  }
}

const ops::Tables Conv::kTables{kArguments, kProblemFields, kConfigFields};

const jit::KernelTemplate Conv::kKernel{.op = "causal_conv1d",
                                        .header = "conv/conv.cuh",
                                        .function = "conv::convolve",
                                        .config_type = "conv::ConvConfig",
                                        .fields = kConfigFields,
                                        .params_type = "conv::ConvParams",
                                        .params_bytes = sizeof(ConvParams)};

ConvProblem Conv::check(ops::Call& call, const Args& args, Params& params) {
  const ops::Tensor x = call[args.x];
  const ops::Tensor out = call[args.out];
  const ops::Tensor weight = call[args.weight];
  const ops::Tensor bias = call[args.bias];
  ops::Batch batch(call, x, 1, "[tokens, channels] or [sequences, length, channels]",
                   ops::StateTensors::of(call, args));
  const int channels = ops::bounded(batch.own_size(x, 0), kMaxChannels, "x", "channels");
  ConvShape shape{.channels = channels,
                  .width = check_filters(weight, bias, channels),
                  .dtype = x.dtype(),
                  .weight = weight.dtype(),
                  .bias = bias.dtype(),
                  .state = x.dtype(),
                  .silu = args.silu != 0};
  call.point(params.weight, weight);
  call.point(params.bias, bias);

  batch.take_tokens(params.x, x, {channels}, "its own");
  batch.take_tokens(params.out, out, {channels}, "that of x");
  ops::require_dtype(out, x.dtype(), "that of x");
  for (const ops::Tensor& rows : {x, out}) {
    if (batch.problem().all_tokens() > 0 && has_channels_first(rows)) shape.channels_first = 1;
    batch.needs_alignment(rows);
  }
  if (call.has_data() && batch.problem().tokens > 1 && ops::is_same_view(args.x, args.out))
    reject("out may be x only where the shape shows that each sequence has one token");
  params.rolls = ops::is_present(args.accepted) && args.indices.rank == 1;
  take_windows(batch, shape, params);

  ConvProblem problem{batch.problem(), shape, params.sequences.per_token};
  if ((weight.address() | bias.address()) % kWordBytes != 0) problem.batch.aligned = 0;
  return problem;
}

ops::Output Conv::shape_output(const ops::Tensors& call, const Args& args,
                               const lathe_tensor& output) {
  if (&output == &args.final_state && ops::is_present(args.initial_state))
    return ops::Output::like(call[args.initial_state]);
  if (&output != &args.out) ops::refuse_to_shape(call[output]);
  const ops::Tensor x = call[args.x];
  ops::Output like_x = ops::Output::like(x);
  return has_channels_first(x) ? like_x.keeping_layout() : like_x;
}

void Conv::settle(Problem& problem) {
  problem.batch.settle();
  // One kernel serves any alignment of these.
  if (problem.shape.channels_first != 0) problem.batch.aligned = 1;
}

}  // namespace lathe::conv
