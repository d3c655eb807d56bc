#include "ops/delta/replay.h"

namespace lathe::delta {
namespace {

using namespace fields;
using namespace ops::arguments;
using ops::Tensor;

// clang-format off
constexpr auto kFlushArguments = LATHE_ARGUMENTS(lathe_gated_delta_flush_args,
    updated(LATHE_MEMBER(pool), kFloats).required(),
    input(LATHE_MEMBER(indices), kIndices).required(),
    input(LATHE_MEMBER(write_indices), kIndices),
    number(LATHE_MEMBER(first_valid_slot)),
    choice(LATHE_MEMBER(head_map), kHeadMaps),
    config(LATHE_MEMBER(config)),
    flag(LATHE_MEMBER(batch_invariant)),
    reserved(LATHE_MEMBER(reserved)),
    LATHE_RING_ARGUMENTS(input, Variants()));

constexpr auto kFlushFields = LATHE_FIELDS(FlushProblem,
    size(LATHE_MEMBER(sequences), "sequence count").up_to(ops::kMaxSequences).as_count(),
    key(LATHE_MEMBER(key_heads), "heads of ring_k").up_to(kMaxHeads),
    key(LATHE_MEMBER(heads), "heads of a state").named("value_heads").up_to(kMaxHeads),
    key(LATHE_MEMBER(key_dim), "columns of a head").up_to(kMaxKeyDim),
    key(LATHE_MEMBER(value_dim), "rows of a head").up_to(kMaxValueDim),
    key(LATHE_MEMBER(state), "dtype of the states").named("state_dtype").of(kFloats)
        .by_default(DType::f32),
    record_key(LATHE_MEMBER(record)).by_default(DType::f32),
    channel_decay_key(LATHE_MEMBER(channel_decay)));

constexpr auto kAdvanceArguments = LATHE_ARGUMENTS(lathe_gated_delta_advance_args,
    updated(LATHE_MEMBER(cursors), kIndices).required(),
    updated(LATHE_MEMBER(ring_starts), kIndices),
    input(LATHE_MEMBER(indices), kIndices),
    input(LATHE_MEMBER(cu_seqlens), kIndices),
    input(LATHE_MEMBER(accepted), kIndices),
    input(LATHE_MEMBER(force_flush), kForcedFlags),
    number(LATHE_MEMBER(first_valid_slot)),
    number(LATHE_MEMBER(tokens)).zero_for_default(),
    number(LATHE_MEMBER(ring_rows)),
    number(LATHE_MEMBER(ring_length)).zero_for_default(),
    config(LATHE_MEMBER(config)));

constexpr auto kAdvanceFields = LATHE_FIELDS(AdvanceProblem,
    size(LATHE_MEMBER(sequences), "sequence count").up_to(ops::kMaxSequences).as_count());

constexpr auto kAdvanceConfigFields = LATHE_FIELDS(AdvanceConfig,
    derived(LATHE_MEMBER(threads)));
// clang-format on

// With no tokens, one axis of `counted` tells the sequences.
ops::Batch batch_of(ops::Call& call, const Tensor& counted, const ops::StateTensors& states) {
  ops::require_rank(counted, 1, 1, "[sequences]");
  return {call, counted, 0, "[sequences]", states};
}

}  // namespace

const ops::Tables Flush::kTables{kFlushArguments, kFlushFields, kDecodeFields};
const ops::Tables Advance::kTables{kAdvanceArguments, kAdvanceFields, kAdvanceConfigFields};

const jit::KernelTemplate Flush::kKernel{.op = "gated_delta_flush",
                                         .header = "delta/replay/flush.cuh",
                                         .function = "delta::flush",
                                         .config_type = "delta::DecodeConfig",
                                         .fields = kDecodeFields,
                                         .params_type = "delta::DecodeParams",
                                         .params_bytes = sizeof(DecodeParams)};

const jit::KernelTemplate Advance::kKernel{.op = "gated_delta_advance",
                                           .header = "delta/replay/advance.cuh",
                                           .function = "delta::advance",
                                           .config_type = "delta::AdvanceConfig",
                                           .fields = kAdvanceConfigFields,
                                           .params_type = "delta::AdvanceParams",
                                           .params_bytes = sizeof(AdvanceParams)};

FlushProblem Flush::check(ops::Call& call, const Args& args, Params& params) {
  ops::require_rank(call[args.pool], 4, 4, "[slots, heads, V, K]");
  ops::require(call[args.cursors]);
  const std::int64_t* sizes = args.pool.shape;
  const int heads = ops::bounded(sizes[1], kMaxHeads, "pool", "heads");
  const int key_heads =
      args.ring_k.rank == 4 ? ops::bounded(args.ring_k.shape[1], heads, "ring_k", "heads") : heads;
  CheckedRule rule{
      batch_of(call, call[args.indices],
               {.pool = call[args.pool],
                .indices = call[args.indices],
                .write_indices = call[args.write_indices],
                .first_valid_slot = args.first_valid_slot}),
      {heads, key_heads, heads, ops::bounded(sizes[3], kMaxKeyDim, "pool", "columns in a head"),
       ops::bounded(sizes[2], kMaxValueDim, "pool", "rows in a head"), DType::f32, DType::f32}};
  rule.shape.channel_decay = args.ring_g.rank == 4;
  check_heads(rule.shape);
  take_states(rule, params.rule.sequences);
  if (rule.batch.problem().aligned == 0) reject("each state must be aligned to 16 bytes");
  const DType record = take_ring(call, RingTensors::of(call, args), rule, params.ring);
  take_options(rule, {LATHE_GATES_LOG, false, false, args.head_map, 0}, params.rule);
  const RuleShape& shape = rule.shape;
  return {rule.batch.problem().sequences,
          key_heads,
          heads,
          shape.key_dim,
          shape.value_dim,
          shape.state,
          record,
          shape.channel_decay};
}

void Flush::settle(Problem& problem) {
  const RuleShape shape = problem.as_decode().shape;
  if (shape.heads() != problem.heads) reject("there are more key heads than value heads");
  check_heads(shape);
  check_replayable(shape);
}

// A flush is rare, so one kernel serves every batch.
DecodeConfig Flush::choose(const Problem& problem, const ops::Card& card) {
  Problem many = problem;
  many.sequences = ops::kMaxSequences;
  return Decode::choose(many.as_decode(), card);
}

ops::Plan Flush::plan(const Problem& problem, const Config& config, const jit::Target& /*target*/) {
  ops::Plan result;
  result.add({kKernel, config, {.threads = config.threads, .shared_bytes = config.shared_bytes()}},
             problem.sequences * config.blocks_per_sequence());
  return result;
}

AdvanceProblem Advance::check(ops::Call& call, const Args& args, Params& params) {
  const Tensor cursors = call[args.cursors];
  const Tensor indices = call[args.indices];
  const Tensor starts = call[args.cu_seqlens];
  ops::require_rank(cursors, 1, 1, "[sequences], or [slots] with indices");
  ops::Batch batch = batch_of(call, indices.present() ? indices : cursors, {});
  const std::int64_t sequences = batch.problem().sequences;
  const std::int64_t slots = cursors.view.shape[0];
  if (slots > ops::kMaxSlots) reject("cursors may have up to ", ops::kMaxSlots, " slots");
  if (args.first_valid_slot < 0 || (args.first_valid_slot > 0 && !indices.present()))
    reject("first_valid_slot needs indices, and must not be negative; got ", args.first_valid_slot);
  if (args.tokens < 0 || args.tokens > ops::kMaxTokens)
    reject("tokens must be from 1 to ", ops::kMaxTokens, ", got ", args.tokens);
  if (args.tokens != 0 && starts.present()) reject("give either tokens or cu_seqlens");
  if (ops::is_present(args.ring_starts) && !ops::is_present(args.accepted))
    reject("ring_starts moves only with drafts, which need accepted");

  const auto take = [&](IndexView& view, const Tensor& tensor, std::int64_t size, const char* why) {
    if (tensor.present()) ops::require_shape(tensor, {}, {size}, why);
    batch.take_indices(view, tensor);
  };
  Sequences& all = params.sequences;
  take(all.indices, indices, sequences, "its own");
  take(all.cu_seqlens, starts, sequences + 1, "one more than the sequences");
  take(all.accepted, call[args.accepted], sequences, "the sequences");
  take(params.cursors.counts, cursors, slots, "its own");
  take(params.cursors.starts, call[args.ring_starts], slots, "that of cursors");
  all.first_slot = args.first_valid_slot;
  all.slots = static_cast<int>(slots);
  all.count = static_cast<int>(sequences);
  all.tokens = starts.present() ? static_cast<int>(ops::kMaxTokens) : larger(args.tokens, 1);
  params.cursors.by_slot = 1;
  if (args.ring_rows < 1 || args.ring_rows > kMaxRingRows)
    reject("ring_rows must be from 1 to ", kMaxRingRows, ", got ", args.ring_rows);
  params.cursors.rows = args.ring_rows;
  take_flush_rule({call[args.force_flush], args.ring_length, ops::is_present(args.accepted)}, batch,
                  params.cursors);
  return {sequences};
}

ops::Plan Advance::plan(const Problem& problem, const Config& config,
                        const jit::Target& /*target*/) {
  ops::Plan result;
  result.add({kKernel, config, {.threads = config.threads}},
             ceil_div<std::int64_t>(problem.sequences, config.threads));
  return result;
}

}  // namespace lathe::delta
