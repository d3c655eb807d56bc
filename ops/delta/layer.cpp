#include "ops/delta/layer.h"

#include "ops/conv/conv.h"
#include "ops/core/quantised.h"
#include "ops/norm/rows.h"

namespace lathe::delta {
namespace {

using namespace fields;
using namespace ops::arguments;
using Args = lathe_gated_delta_layer_args;
using ops::Tensor;

constexpr int kMaxNormed = kWarpSize * kQuantColumns;
constexpr std::array kGates{"none", "silu", "sigmoid"};
constexpr std::array kRoundings{"once", "twice"};

// clang-format off
constexpr auto kArguments = LATHE_ARGUMENTS(lathe_gated_delta_layer_args,
    input(LATHE_MEMBER(x), kHalves).required(),
    input(LATHE_MEMBER(z), kHalves).required(),
    input(LATHE_MEMBER(g), kFloats).required(),
    input(LATHE_MEMBER(beta), kFloats).required(),
    output(LATHE_MEMBER(out), kHalves),
    input(LATHE_MEMBER(conv_weight), kFloats).required(),
    input(LATHE_MEMBER(conv_bias), kFloats),
    input(LATHE_MEMBER(A_log), kFloats).required(),
    input(LATHE_MEMBER(dt_bias), kFloats),
    input(LATHE_MEMBER(norm_weight), kFloats).required(),
    updated(LATHE_MEMBER(windows), kFloats).required(),
    updated(LATHE_MEMBER(pool), kFloats).required(),
    updated(LATHE_MEMBER(draft_windows), kFloats),
    updated(LATHE_MEMBER(draft_pool), kFloats),
    input(LATHE_MEMBER(cu_seqlens), kIndices),
    input(LATHE_MEMBER(indices), kIndices),
    input(LATHE_MEMBER(write_indices), kIndices),
    input(LATHE_MEMBER(accepted), kIndices),
    input(LATHE_MEMBER(has_initial_state), kFlags),
    number(LATHE_MEMBER(first_valid_slot)),
    flag(LATHE_MEMBER(double_beta)),
    choice(LATHE_MEMBER(head_map), kHeadMaps),
    choice(LATHE_MEMBER(gate_mode), kGates),
    choice(LATHE_MEMBER(rounding), kRoundings),
    number(LATHE_MEMBER(scale)).zero_for_default(),
    number(LATHE_MEMBER(eps)),
    config(LATHE_MEMBER(config)),
    LATHE_QUANT_ARGUMENTS(Variants()),
    LATHE_REPLAY_ARGUMENTS(Variants()),
    flag(LATHE_MEMBER(batch_invariant)),
    number(LATHE_MEMBER(lower_bound)).zero_for_default());

constexpr Field dtype_of(Member member, const char* help) {
  return key(member, help).of(kFloats).same_as("dtype");
}

constexpr auto kLayerShapeFields = LATHE_FIELDS(LayerShape,
    key(LATHE_MEMBER(key_heads), "heads of k").up_to(kMaxHeads),
    key(LATHE_MEMBER(value_heads), "heads of v").up_to(kMaxHeads),
    key(LATHE_MEMBER(key_dim), "elements in a head of q and k").up_to(kMaxKeyDim),
    key(LATHE_MEMBER(value_dim), "elements in a head of v").up_to(kMaxNormed),
    key(LATHE_MEMBER(dtype), "dtype of the inputs").of(kHalves),
    dtype_of(LATHE_MEMBER(state), "dtype of the states").named("state_dtype").by_default(DType::f32),
    record_key(LATHE_MEMBER(record)).or_none().by_default(DType::none),
    channel_decay_key(LATHE_MEMBER(channel_decay)));

constexpr auto kOptionFields = LATHE_FIELDS(LayerOptions,
    key(LATHE_MEMBER(width), "tokens that a filter sees").between(2, conv::kMaxWidth)
        .by_default(conv::kUsualWidth),
    dtype_of(LATHE_MEMBER(conv_weight), "dtype of the filters"),
    dtype_of(LATHE_MEMBER(conv_bias), "dtype of their bias").or_none().by_default(DType::none),
    dtype_of(LATHE_MEMBER(window), "dtype of the windows").named("window_dtype"),
    dtype_of(LATHE_MEMBER(norm_weight), "dtype of the norm's weight"),
    nested(LATHE_MEMBER(quant), ops::kQuantFields));

constexpr auto kProblemFields = LATHE_FIELDS(LayerProblem,
    size(LATHE_MEMBER(sequences), "sequence count").up_to(ops::kMaxSequences).tuned_up_to(256)
        .as_count(),
    size(LATHE_MEMBER(length), "tokens in each sequence").up_to(ops::kMaxTokens).tuned_up_to(1),
    nested(LATHE_MEMBER(shape), kLayerShapeFields),
    nested(LATHE_MEMBER(options), kOptionFields));

constexpr auto kConfigFields = LATHE_FIELDS(LayerConfig,
    nested(LATHE_MEMBER(rule), kDecodeFields),
    nested(LATHE_MEMBER(options), kOptionFields),
    knob(LATHE_MEMBER(heads)),
    knob(LATHE_MEMBER(early)));
// clang-format on

// With no indices, a pool is the dense states, in place. With replay, drafts have no states of
// their own, so what places those is for the windows alone.
ops::Batch batch_of(ops::Call& call, const Args& args, const lathe_tensor& pool,
                    const lathe_tensor& drafts) {
  const auto given_if = [&](bool is_wanted, const lathe_tensor& view) {
    return is_wanted ? call[view] : ops::kAbsent;
  };
  const bool is_dense = !ops::is_present(args.indices);
  const bool has_drafts = &pool == &args.windows || args.ring_drafts == 0;
  const bool is_moved = has_drafts || !ops::is_present(args.draft_windows);
  return {call,
          call[args.x],
          1,
          "[tokens, channels] or [sequences, length, channels]",
          {.cu_seqlens = call[args.cu_seqlens],
           .initial_state = given_if(is_dense, pool),
           .final_state = given_if(is_dense, pool),
           .pool = given_if(!is_dense, pool),
           .indices = call[args.indices],
           .write_indices = given_if(is_moved, args.write_indices),
           .accepted = given_if(has_drafts, args.accepted),
           .has_initial_state = call[args.has_initial_state],
           .draft_pool = call[drafts],
           .first_valid_slot = args.first_valid_slot}};
}

void check_drafts(const Args& args) {
  using ops::is_present;
  if (args.ring_drafts == 0) {
    if (is_present(args.draft_windows) != is_present(args.draft_pool))
      reject("draft_windows and draft_pool must be given together");
  } else if (!is_present(args.draft_windows) && !is_present(args.accepted)) {
    reject("with ring_drafts, the windows need accepted or draft_windows");
  }
}

void check_combination(const ops::Call& call, const Args& args) {
  check_drafts(args);
  for (const Tensor& tensor :
       {call[args.write_indices], call[args.accepted], call[args.draft_windows]}) {
    if (tensor.present() && !ops::is_present(args.indices)) reject(tensor.name, " needs indices");
  }
  ops::require_rank(call[args.pool], 4, 4, "[slots, heads, V, K]");
  ops::require_rank(call[args.windows], 3, 3, "[slots, channels, width - 1]");
  if (args.windows.shape[0] != args.pool.shape[0]) {
    reject("windows must have the ", args.pool.shape[0], " slots of pool, got ",
           args.windows.shape[0]);
  }
  norm::check_eps(args.eps);
}

// The key heads are what the value heads leave of the channels.
LayerShape shape_of(const ops::Call& call, const Args& args) {
  const std::int64_t* sizes = args.pool.shape;
  const int heads = ops::bounded(sizes[1], kMaxHeads, "pool", "heads");
  const int value_dim = ops::bounded(sizes[2], kMaxNormed, "pool", "rows in a head");
  const int key_dim = ops::bounded(sizes[3], kMaxKeyDim, "pool", "columns in a head");
  const std::int64_t channels = call[args.x].shape().back();
  const std::int64_t of_keys = channels - std::int64_t{heads} * value_dim;
  const std::int64_t pair = std::int64_t{2} * key_dim;
  if (of_keys < pair || of_keys % pair != 0) {
    reject("x must have heads of q and k of ", key_dim, " channels each, and then ", heads,
           " heads of v of ", value_dim, ", as pool has; got ", channels, " channels");
  }
  return {ops::bounded(of_keys / pair, kMaxHeads, "x", "key heads"),
          heads,
          key_dim,
          value_dim,
          call[args.x].dtype(),
          call[args.pool].dtype()};
}

void take_heads(ops::Batch& batch, TokenView& view, const Tensor& tensor, const LayerShape& shape) {
  if (!tensor.present()) return;
  ops::require_dtype(tensor, shape.dtype, "that of x");
  batch.take_tokens(view, tensor, {shape.value_heads, shape.value_dim}, "tokens, heads, V");
  if (ops::count_elements(tensor) == 0) return;
  ops::require_contiguous(tensor, 1);
  ops::require_aligned(tensor, 1, kWordBytes);
}

conv::ConvShape take_convolution(ops::Call& call, const Args& args, conv::ConvParams& params) {
  const Tensor x = call[args.x];
  const Tensor weight = call[args.conv_weight];
  const Tensor bias = call[args.conv_bias];
  ops::Batch batch = batch_of(call, args, args.windows, args.draft_windows);
  const auto channels = static_cast<int>(x.shape().back());
  conv::ConvShape shape{channels,
                        conv::check_filters(weight, bias, channels),
                        x.dtype(),
                        weight.dtype(),
                        bias.dtype(),
                        x.dtype(),
                        1};
  batch.take_tokens(params.x, x, {channels}, "its own");
  if (batch.problem().all_tokens() > 0) ops::require_contiguous(x, 1);
  ops::require_aligned(weight, weight.rank(), kWordBytes);
  call.point(params.weight, weight);
  call.point(params.bias, bias);
  params.rolls = ops::is_present(args.accepted) && args.windows.shape[2] > shape.window();
  if (args.ring_drafts != 0 && ops::is_present(args.accepted) && params.rolls == 0)
    reject("with ring_drafts and accepted, windows needs a column more for each draft");
  conv::take_windows(batch, shape, params);
  return shape;
}

ops::Quantised quantised_of(const ops::Tensors& call, const Args& args) {
  const Tensor z = call[args.z];
  ops::require_rank(z, 3, 4, "[tokens..., heads, V]");
  return {call, args, {z, z.rank() - 2, 2}};
}

}  // namespace

const ops::Tables Layer::kTables{kArguments, kProblemFields, kConfigFields};

const jit::KernelTemplate Layer::kKernel{.op = "gated_delta_layer",
                                         .header = "delta/layer/layer.cuh",
                                         .function = "delta::layer",
                                         .config_type = "delta::LayerConfig",
                                         .fields = kConfigFields,
                                         .params_type = "delta::LayerParams",
                                         .params_bytes = sizeof(LayerParams)};

LayerProblem Layer::check(ops::Call& call, const Args& args, Params& params) {
  check_combination(call, args);
  CheckedRule rule{batch_of(call, args, args.pool, args.draft_pool), {}};
  LayerShape shape = shape_of(call, args);
  rule.shape = shape.rule();
  take_heads(rule.batch, params.z, call[args.z], shape);
  take_heads(rule.batch, params.decode.rule.out, call[args.out], shape);
  take_gates(call, {call[args.g], call[args.beta], call[args.A_log], call[args.dt_bias]}, rule,
             params.decode.rule.gates);
  shape.channel_decay = rule.shape.channel_decay;
  take_states(rule, params.decode.rule.sequences);
  if (rule.batch.problem().aligned == 0) reject("each state must be aligned to 16 bytes");
  shape.record = take_replay(call, RingTensors::of(call, args), FlushRule::of(call, args), rule,
                             params.decode.ring);
  const conv::ConvShape filters = take_convolution(call, args, params.convolution);

  const Tensor weight = call[args.norm_weight];
  ops::require_shape(weight, {}, {shape.value_dim}, "the V of pool");
  ops::require_contiguous(weight, 1);
  ops::require_aligned(weight, 1, kWordBytes);
  call.point(params.norm_weight, weight);
  const ops::Quantised quantised = quantised_of(call, args);
  quantised.take(call, params.quant);
  if (args.quant == LATHE_QUANT_NONE) ops::require(call[args.out]);

  const int form = args.lower_bound != 0 ? LATHE_GATES_BOUNDED : LATHE_GATES_RAW;
  take_options(rule,
               {form, args.double_beta != 0, true, args.head_map, args.scale, args.lower_bound},
               params.decode.rule);
  params.eps = static_cast<float>(args.eps);
  params.sigmoid_gate = args.gate_mode == LATHE_GATE_SIGMOID;
  params.round_twice = args.rounding == LATHE_ROUND_TWICE;
  params.has_drafts = ops::is_present(args.accepted) || ops::is_present(args.draft_windows);
  ops::BatchProblem batch = rule.batch.problem();
  batch.settle();
  return {batch.sequences,
          batch.length,
          shape,
          {filters.width, filters.weight, filters.bias, filters.state, weight.dtype(),
           quantised.config()}};
}

ops::Output Layer::shape_output(const ops::Tensors& call, const Args& args,
                                const lathe_tensor& output) {
  if (&output == &args.out) return ops::Output::like(call[args.z]);
  return quantised_of(call, args).shape_of(output);
}

void Layer::settle(Problem& problem) {
  const LayerShape& shape = problem.shape;
  if (shape.value_heads % shape.key_heads != 0)
    reject("the ", shape.key_heads, " key heads must divide the ", shape.value_heads,
           " value heads");
  if (shape.key_dim % kQuantColumns != 0 || shape.value_dim % kQuantColumns != 0)
    reject("K and V must be multiples of 8, got ", shape.key_dim, " and ", shape.value_dim);
  if (shape.record != DType::none) check_replayable(shape.rule());
  ops::settle(problem.options.quant, shape.value_dim);
  if (problem.options.quant.is_per_token())
    reject("a token's one scale would span all key heads; use the separate norm with quant_axes");
}

}  // namespace lathe::delta
