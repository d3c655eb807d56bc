#include "ops/delta/layer.h"

#include "ops/core/quantised.h"
#include "ops/delta/panel_maps.h"
#include "ops/norm/rows.h"

namespace lathe::delta {
namespace {

using namespace fields;
using namespace ops::arguments;
using LayerArgs = lathe_gated_delta_layer_args;
using ops::Tensor;

constexpr int kMaxNormed = kWarpSize * kQuantColumns;
constexpr const char* kAxesOfX = "[tokens, channels] or [sequences, length, channels]";
constexpr std::array kGates{"none", "silu", "sigmoid"};
constexpr std::array kRoundings{"once", "twice"};

// clang-format off
constexpr auto kLayerArguments = LATHE_ARGUMENTS(lathe_gated_delta_layer_args,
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
    number(LATHE_MEMBER(lower_bound)).zero_for_default(),
    input(LATHE_MEMBER(is_prompt), kFlags),
    input(LATHE_MEMBER(checkpoint_offsets), kIndices),
    input(LATHE_MEMBER(checkpoint_indices), kIndices),
    workspace(LATHE_MEMBER(workspace)),
    workspace_bytes(LATHE_MEMBER(workspace_bytes)));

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

constexpr auto kLayerProblemFields = LATHE_FIELDS(LayerProblem,
    nested(LATHE_MEMBER(batch), ops::kBatchFields<ops::Counted::sequences, 1>),
    nested(LATHE_MEMBER(shape), kLayerShapeFields),
    nested(LATHE_MEMBER(options), kOptionFields),
    key(LATHE_MEMBER(prompts), "the batch may have prompts").flag(),
    key(LATHE_MEMBER(batch_invariant), kInvariantHelp).flag(),
    derived(LATHE_MEMBER(only_prompts)),
    derived(LATHE_MEMBER(most_tokens)));

constexpr auto kNormFields = LATHE_FIELDS(HeadNormConfig,
    nested(LATHE_MEMBER(shape), kShapeFields),
    nested(LATHE_MEMBER(options), kOptionFields));

constexpr auto kNormalisedPrefillFields = LATHE_FIELDS(NormalisedPrefillConfig,
    nested(LATHE_MEMBER(rule), kPipelineFields),
    nested(LATHE_MEMBER(options), kOptionFields));

constexpr auto kLayerConfigFields = LATHE_FIELDS(LayerConfig,
    nested(LATHE_MEMBER(rule), kDecodeFields),
    nested(LATHE_MEMBER(options), kOptionFields),
    knob(LATHE_MEMBER(heads)),
    knob(LATHE_MEMBER(early)));
// clang-format on

// With no indices, a pool is the dense states, in place. With replay, drafts have no states of
// their own, so what places those is for the windows alone.
ops::Batch batch_of(ops::Call& call, const LayerArgs& args, const lathe_tensor& pool,
                    const lathe_tensor& drafts, bool of_prompts) {
  const auto given_if = [&](bool is_wanted, const lathe_tensor& view) {
    return is_wanted ? call[view] : ops::kAbsent;
  };
  const bool is_dense = !ops::is_present(args.indices);
  const bool has_drafts = &pool == &args.windows || args.ring_drafts == 0;
  const bool is_moved = (has_drafts && !of_prompts) || !ops::is_present(args.draft_windows);
  return {call,
          call[args.x],
          1,
          kAxesOfX,
          {.cu_seqlens = call[args.cu_seqlens],
           .initial_state = given_if(is_dense, pool),
           .final_state = given_if(is_dense, pool),
           .pool = given_if(!is_dense, pool),
           .indices = call[args.indices],
           .write_indices = given_if(is_moved, args.write_indices),
           .accepted = given_if(has_drafts, args.accepted),
           .has_initial_state = call[args.has_initial_state],
           .draft_pool = given_if(!of_prompts, drafts),
           .checkpoint_offsets = given_if(of_prompts, args.checkpoint_offsets),
           .checkpoint_indices = given_if(of_prompts, args.checkpoint_indices),
           .first_valid_slot = args.first_valid_slot,
           .stores_last = of_prompts}};
}

void check_drafts(const LayerArgs& args) {
  using ops::is_present;
  if (args.ring_drafts == 0) {
    if (is_present(args.draft_windows) != is_present(args.draft_pool))
      reject("draft_windows and draft_pool must be given together");
  } else if (!is_present(args.draft_windows) && !is_present(args.accepted)) {
    reject("with ring_drafts, the windows need accepted or draft_windows");
  }
}

void check_combination(const ops::Call& call, const LayerArgs& args) {
  check_drafts(args);
  ops::require_rank(call[args.x], 2, 3, kAxesOfX);
  for (const Tensor& tensor : {call[args.write_indices], call[args.accepted],
                               call[args.draft_windows], call[args.checkpoint_offsets]}) {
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
LayerShape shape_of(const ops::Call& call, const LayerArgs& args) {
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

conv::ConvShape take_convolution(ops::Call& call, const LayerArgs& args, conv::ConvParams& params,
                                 bool of_prompts) {
  const Tensor x = call[args.x];
  const Tensor weight = call[args.conv_weight];
  const Tensor bias = call[args.conv_bias];
  ops::Batch batch = batch_of(call, args, args.windows, args.draft_windows, of_prompts);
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

// All of the rule's Params but q, k, v and out.
CheckedRule take_rule(ops::Call& call, const LayerArgs& args, const LayerShape& shape,
                      RuleParams& params, bool of_prompts) {
  CheckedRule rule{batch_of(call, args, args.pool, args.draft_pool, of_prompts), shape.rule()};
  take_gates(call, {call[args.g], call[args.beta], call[args.A_log], call[args.dt_bias]}, rule,
             params.gates);
  take_states(rule, params.sequences);
  if (rule.batch.problem().aligned == 0) reject("each state must be aligned to 16 bytes");
  const int form = args.lower_bound != 0 ? LATHE_GATES_BOUNDED : LATHE_GATES_RAW;
  take_options(rule,
               {form, args.double_beta != 0, true, args.head_map, args.scale, args.lower_bound},
               params);
  return rule;
}

// Decides which sequences go to prefill.
void take_prompts(ops::Call& call, const LayerArgs& args, CheckedRule& rule, LayerProblem& problem,
                  LayerAndPromptParams& params) {
  const Tensor flags = call[args.is_prompt];
  const bool has_drafts = params.layer.decode.rule.sequences.per_token != 0;
  const bool has_checkpoints =
      ops::is_present(args.checkpoint_offsets) || ops::is_present(args.checkpoint_indices);
  need_aligned_channel_gates(rule.batch, rule.shape, call[args.g], call[args.dt_bias]);
  problem.batch = rule.batch.problem();
  const bool can_prefill = can_be_chunked(problem.chunks()) && problem.shape.record == DType::none;
  if ((flags.present() || has_checkpoints) && !can_prefill) {
    reject(
        "is_prompt and checkpoints need the sizes and alignment that prefill takes in chunks, "
        "and do not go with replay");
  }
  if (has_checkpoints && has_drafts && !flags.present())
    reject("beside drafts, checkpoints need is_prompt");
  // For the same bits in any batch, each sequence's own length decides.
  const bool by_length = args.batch_invariant != 0;
  // Among many single tokens, a whole prompt could hide in a small mean.
  const std::int64_t sequences = problem.batch.sequences;
  const bool may_be_long = problem.batch.tokens > kBriefTokens;
  const bool is_long =
      may_be_long && (by_length || problem.batch.all_tokens() >
                                       smaller(kBriefTokens * sequences, sequences + kChunk));
  problem.prompts = flags.present() || has_checkpoints || (is_long && can_prefill && !has_drafts);
  params.layer.prompts.least_length = std::numeric_limits<int>::max();
  problem.batch.aligned = 1;
  if (problem.prompts == 0) return;

  problem.batch_invariant = by_length;
  problem.only_prompts = !flags.present() && !by_length;
  for (Prompts* prompts :
       {&params.layer.prompts, &params.convolution.prompts, &params.rule.prompts}) {
    rule.batch.take_per_sequence(prompts->flags, flags, 1);
    prompts->least_length = by_length ? kBriefTokens + 1 : 0;
  }
  take_convolution(call, args, params.convolution, true);
  RuleParams& chunked = params.rule.rule;
  ops::Batch batch = take_rule(call, args, problem.shape, chunked, true).batch;
  if (has_checkpoints) batch.take_checkpoint_offsets(chunked.checkpoints, chunked.sequences);
  batch.needs_alignment(call[args.x]);
  batch.needs_alignment(call[args.conv_bias]);
  problem.batch = batch.problem();
}

ops::Quantised quantised_of(const ops::Tensors& call, const LayerArgs& args) {
  const Tensor z = call[args.z];
  ops::require_rank(z, 3, 4, "[tokens..., heads, V]");
  return {call, args, {z, z.rank() - 2, 2}};
}

}  // namespace

const ops::Tables Layer::kTables{kLayerArguments, kLayerProblemFields, kLayerConfigFields};

const jit::KernelTemplate Layer::kKernel{.op = "gated_delta_layer",
                                         .header = "delta/layer/layer.cuh",
                                         .function = "delta::layer",
                                         .config_type = "delta::LayerConfig",
                                         .fields = kLayerConfigFields,
                                         .params_type = "delta::LayerParams",
                                         .params_bytes = sizeof(LayerParams)};

const jit::KernelTemplate Layer::kNormKernel{.op = "gated_delta_layer",
                                             .stage = "_norm",
                                             .header = "delta/layer/prompt_norm.cuh",
                                             .function = "delta::normalise_prompts",
                                             .config_type = "delta::HeadNormConfig",
                                             .fields = kNormFields,
                                             .params_type = "delta::LayerParams",
                                             .params_bytes = sizeof(LayerParams)};

const jit::KernelTemplate Layer::kNormalisedPrefillKernel{
    .op = "gated_delta_layer",
    .stage = "_prefill",
    .header = "delta/layer/normalised_prefill.cuh",
    .function = "delta::normalised_prefill",
    .config_type = "delta::NormalisedPrefillConfig",
    .fields = kNormalisedPrefillFields,
    .params_type = "delta::LayerAndPromptParams",
    .params_bytes = sizeof(LayerAndPromptParams)};

LayerProblem Layer::check(ops::Call& call, const Args& args, Params& all) {
  LayerParams& params = all.layer;
  check_combination(call, args);
  LayerShape shape = shape_of(call, args);
  CheckedRule rule = take_rule(call, args, shape, params.decode.rule, false);
  take_heads(rule.batch, params.z, call[args.z], shape);
  take_heads(rule.batch, params.decode.rule.out, call[args.out], shape);
  shape.channel_decay = rule.shape.channel_decay;
  shape.record = take_replay(call, RingTensors::of(call, args), FlushRule::of(call, args), rule,
                             params.decode.ring);
  const conv::ConvShape filters = take_convolution(call, args, params.convolution, false);

  const Tensor weight = call[args.norm_weight];
  ops::require_shape(weight, {}, {shape.value_dim}, "the V of pool");
  ops::require_contiguous(weight, 1);
  ops::require_aligned(weight, 1, kWordBytes);
  call.point(params.norm_weight, weight);
  const ops::Quantised quantised = quantised_of(call, args);
  quantised.take(call, params.quant);
  if (args.quant == LATHE_QUANT_NONE) ops::require(call[args.out]);

  params.eps = static_cast<float>(args.eps);
  params.sigmoid_gate = args.gate_mode == LATHE_GATE_SIGMOID;
  params.round_twice = args.rounding == LATHE_ROUND_TWICE;
  params.has_drafts = ops::is_present(args.accepted) || ops::is_present(args.draft_windows);
  LayerProblem problem{};
  problem.shape = shape;
  problem.options = {filters.width, filters.weight, filters.bias,
                     filters.state, weight.dtype(), quantised.config()};
  take_prompts(call, args, rule, problem, all);
  problem.most_tokens = larger<std::int64_t>(problem.batch.all_tokens(), 1);
  return problem;
}

ops::Output Layer::shape_output(const ops::Tensors& call, const Args& args,
                                const lathe_tensor& output) {
  if (&output == &args.out) return ops::Output::like(call[args.z]);
  return quantised_of(call, args).shape_of(output);
}

void Layer::settle(Problem& problem) {
  const LayerShape& shape = problem.shape;
  problem.batch.settle();
  if (problem.most_tokens == 0) {
    // It is a tool's, and no call's.
    problem.most_tokens = ops::kMaxTokens;
    if (problem.batch.length > kBriefTokens) problem.prompts = 1;
  }
  if (shape.value_heads % shape.key_heads != 0)
    reject("the ", shape.key_heads, " key heads must divide the ", shape.value_heads,
           " value heads");
  if (shape.key_dim % kQuantColumns != 0 || shape.value_dim % kQuantColumns != 0)
    reject("K and V must be multiples of 8, got ", shape.key_dim, " and ", shape.value_dim);
  if (shape.record != DType::none) check_replayable(shape.rule());
  ops::settle(problem.options.quant, shape.value_dim);
  if (problem.options.quant.is_per_token())
    reject("a token's one scale would span all key heads; use the separate norm with quant_axes");
  ChunkProblem chunks = problem.chunks();
  chunks.batch.aligned = 1;
  if (!can_be_chunked(chunks) || shape.record != DType::none) problem.prompts = 0;
}

void Layer::launch(Params& params, ops::Launches launches, CUstream stream) {
  if (params.rule.mapped != 0) move_panel_maps(params.rule);
  ops::launch_in_turn(params, launches, stream);
}

}  // namespace lathe::delta
