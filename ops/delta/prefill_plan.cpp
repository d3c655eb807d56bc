#include <algorithm>

#include "ops/delta/decode.h"
#include "ops/delta/panel_maps.h"
#include "ops/delta/prefill.h"

namespace lathe::delta {
namespace {

constexpr int kMaxChunkedKeyDim = 256;

bool can_be_chunked(const PrefillProblem& problem) {
  constexpr int kWordElements = kWordBytes / 2;
  const RuleShape& shape = problem.shape;
  return shape.channel_decay == 0 && problem.batch.aligned != 0 && kHalves.holds(shape.dtype) &&
         kHalves.holds(shape.keys) && kHalves.holds(shape.out) &&
         shape.key_dim <= kMaxChunkedKeyDim && shape.key_dim % kWordElements == 0 &&
         shape.value_dim % kWordElements == 0;
}

// With three or four groups, the state's need registers from the others, which takes sm_90.
bool fits_registers(const PrefillConfig& config) {
  if (config.groups + config.helpers == 2) return true;
  return config.wgmma != 0 && config.key_panels() <= 2 &&
         (config.helpers == 2 || config.prepared != 0);
}

// The most sequences that leave each 64 rows of a state an SM of their own.
std::int64_t few_sequences(const RuleShape& shape, const jit::Architecture& architecture) {
  return architecture.typical_sm_count / (shape.heads() * ceil_div(shape.value_dim, kChunk));
}

bool has_room_for_records(const RuleShape& shape) {
  const int token_bytes = 2 * ((shape.query_heads + shape.key_heads) * shape.key_dim +
                               shape.value_heads * shape.value_dim);
  return shape.heads() * PrefillConfig::kRecordBytes <= kChunk * token_bytes;
}

// About how many segments run at once when each takes a whole state.
std::int64_t segments_at_once(const RuleShape& shape, const jit::Architecture& architecture) {
  return 2 * few_sequences(shape, architecture);
}

// Cutting long sequences takes two more launches, which cost 5 us even if none is cut. The host
// does not know the lengths. So it cuts if that would gain much were all tokens in one sequence.
// With few sequences, it also cuts if that would gain a little were one twice as long as the mean.
// The times are microseconds on an H100.
bool is_faster_cut(const PrefillProblem& problem, const jit::Architecture& architecture, bool few) {
  constexpr double kChunkByRows = 1.6;
  constexpr double kChunkWhenShared = 2;
  constexpr double kChunkWhenCut = 6;
  constexpr double kMuch = 40;
  constexpr double kLittle = 27;
  const auto at_once = static_cast<double>(segments_at_once(problem.shape, architecture));
  if (at_once == 0) return false;
  const auto chunks = static_cast<double>(ceil_div<std::int64_t>(problem.batch.tokens, kChunk));
  const double gain = chunks * ((few ? kChunkByRows : kChunkWhenShared) - kChunkWhenCut / at_once);
  return gain > kMuch || (few && at_once > 4 &&
                          2 * gain > kLittle * static_cast<double>(problem.batch.sequences + 1));
}

// So short on average that starting a block takes as long as its work.
bool is_brief(const PrefillProblem& problem) {
  return problem.batch.tokens <= problem.batch.sequences * 2 * kChunk;
}

// Whether a block should take 64 rows of a state rather than 128.
bool is_faster_by_rows(const PrefillProblem& problem, const jit::Architecture& architecture,
                       bool is_cut, bool is_short) {
  constexpr std::int64_t kLongSegment = 12 * kChunk;
  const RuleShape& shape = problem.shape;
  if (problem.batch.sequences <= few_sequences(shape, architecture)) {
    // Whole states halve the work of cutting, which pays only for long segments.
    return !is_cut || problem.batch.tokens <= problem.batch.sequences *
                                                  segments_at_once(shape, architecture) *
                                                  kLongSegment;
  }
  // Three waves of halves end sooner than two waves of whole states, and five brief ones than
  // three.
  const std::int64_t halves =
      problem.batch.sequences * shape.heads() * ceil_div(shape.value_dim, kChunk);
  const std::int64_t waves = ceil_div<std::int64_t>(halves, architecture.typical_sm_count);
  return (is_short && waves == 3) || (is_brief(problem) && waves == 5);
}

// The more states there are, the longer their launch takes, and the longer the sequences must be.
bool is_worth_preparing(const PrefillProblem& problem) {
  const std::int64_t states = problem.batch.sequences * problem.shape.heads();
  const std::int64_t least_length =
      std::clamp<std::int64_t>(states * states / 2, 2 * kChunk, 8 * kChunk);
  return problem.batch.tokens >
         std::max<std::int64_t>(4 * kChunk, problem.batch.sequences * least_length);
}

int split_limit(const PrefillProblem& problem, const Prefill::Config& config,
                const jit::Target& target) {
  constexpr std::int64_t kShortestCut = 16 * kChunk;
  constexpr std::int64_t kMaxCarryBytes = 30 << 20;
  const PrefillConfig& chunked = config.chunked;
  if (config.split == 0 || problem.batch_invariant != 0 || problem.batch.tokens < kShortestCut)
    return 0;
  const auto limit = static_cast<int>(
      std::min<std::int64_t>(target.sm_count / chunked.blocks_per_segment(),
                             kMaxCarryBytes / chunked.carry_bytes() / chunked.shape.heads()));
  // Warm-up plans for a typical card, and a larger one must not need more kernels than that.
  const int typical = target.architecture->typical_sm_count / chunked.blocks_per_segment();
  return smaller(limit, typical) < 3 ? 0 : limit;
}

// A persistent block's turns are fixed, so more work would queue behind the halves.
int share_limit(const Prefill::Config& config, const jit::Target& target) {
  const PrefillConfig& chunked = config.chunked;
  const int at_once = target.sm_count / chunked.blocks_per_segment();
  return chunked.groups == 2 && config.persistent == 0 && at_once > 1 ? at_once : 0;
}

struct WorkspaceLayout {
  int split_limit;      // how many segments long sequences may be cut into, all together; or zero
  int share_limit;      // how many segments run at once, where sequences may be shared; or zero
  std::size_t carries;  // these three are offsets
  std::size_t records;
  std::size_t end;
};

// Records are sized for the most sequences that get them, so that fewer never need more.
WorkspaceLayout lay_out(const PrefillProblem& problem, const Prefill::Config& config,
                        const jit::Target& target) {
  const PrefillConfig& chunked = config.chunked;
  const std::int64_t heads = problem.shape.heads();
  const int limit = split_limit(problem, config, target);
  const std::int64_t sequences =
      larger(problem.batch.sequences, few_sequences(problem.shape, *target.architecture));
  const std::int64_t segments = sequences + target.sm_count / heads;
  const std::size_t carries =
      round_up<std::size_t>(sizeof(Schedule) + segments * sizeof(Segment), 128);
  const std::size_t records = carries + limit * heads * chunked.carry_bytes();
  const std::int64_t record_count = chunked.prepared * (problem.batch.tokens / kChunk + sequences);
  return {limit, share_limit(config, target), carries, records,
          records + record_count * heads * PrefillConfig::kRecordBytes};
}

// With both helpers and a full pipeline.
PrefillConfig pipelined(const RuleShape& shape, bool wgmma, int groups) {
  return {.shape = shape,
          .wgmma = wgmma,
          .groups = groups,
          .helpers = 2,
          .stages = 2,
          .ahead = 1,
          .prepared = 0,
          .summarises = 0};
}

jit::Kernel chunked_kernel(const PrefillConfig& config) {
  return {Prefill::kChunkedKernel,
          config,
          {.threads = config.threads(), .shared_bytes = config.shared_bytes()}};
}

jit::Kernel preparing_kernel(const PrefillConfig& served) {
  const PrefillConfig config{.shape = served.shape,
                             .wgmma = served.wgmma,
                             .groups = 0,
                             .helpers = 1,
                             .stages = 1,
                             .ahead = 0,
                             .prepared = 0,
                             .summarises = 0};
  // Wider keys need all of a thread's registers.
  const int resident = config.key_panels() > 2 ? 1 : config.wgmma != 0 ? 4 : 3;
  return {Prefill::kPrepareKernel,
          config,
          {.threads = config.threads(),
           .shared_bytes = config.shared_bytes(),
           .resident_blocks = resident}};
}

}  // namespace

// With many sequences, records would cost more in memory traffic than they save. Where a second
// helper can do the same work, they pay only while the states leave half of the chip idle.
Prefill::Config Prefill::choose(const Problem& problem, const ops::Card& card) {
  const jit::Architecture& architecture = card.architecture;
  constexpr std::int64_t kShortSequence = 8 * kChunk;
  const std::int64_t most_few = few_sequences(problem.shape, architecture);
  const bool few = problem.batch.sequences <= most_few;
  const bool is_cut = problem.batch_invariant == 0 && is_faster_cut(problem, architecture, few);
  const bool is_short = problem.batch.tokens <= problem.batch.sequences * kShortSequence;
  PrefillConfig config = pipelined(problem.shape, architecture.has_warp_groups(), 1);
  const bool by_rows = is_faster_by_rows(problem, architecture, is_cut, is_short);
  const bool is_helped =
      by_rows && fits_registers(config) && 2 * problem.batch.sequences > most_few;
  config.prepared =
      few && !is_helped && is_worth_preparing(problem) && has_room_for_records(problem.shape);
  // A single chunk has nothing to overlap with, and is done sooner with no pipeline.
  const bool is_single_chunk = problem.batch.tokens <= problem.batch.sequences * kChunk;
  if (few && is_single_chunk) config.ahead = 0;
  if (config.prepared != 0 || config.ahead == 0 || !fits_registers(config)) config.helpers = 1;
  config.groups = by_rows || config.value_panels() == 1 ? 1 : 2;
  if (!fits_registers(config)) config.groups = 1;
  if (config.shared_bytes() > architecture.max_shared_bytes) config.ahead = 0;
  if (config.shared_bytes() > architecture.max_shared_bytes) config.stages = 1;
  const bool has_waves =
      problem.batch.sequences * config.blocks_per_segment() > architecture.typical_sm_count;
  if (config.groups == 2 && is_single_chunk && !has_waves) config.stages = 1;
  // Blocks that start as others end suit unequal lengths better, at about 2 us for each.
  const bool persistent = !few && (has_waves ? is_short : is_brief(problem) && !is_single_chunk);
  return {.chunked = config,
          .recurrent = !can_be_chunked(problem),
          .split = is_cut,
          .persistent = persistent};
}

// With one sequence, with one wave of whole states, and with more than any card has SMs.
std::vector<PrefillProblem> Prefill::extremes(const Problem& problem) {
  constexpr int kMoreThanSms = 256;
  const auto with = [&](std::int64_t sequences) {
    return Problem{problem.batch.packed(sequences, problem.batch.tokens), problem.shape,
                   problem.batch_invariant};
  };
  // No other architecture has registers for whole states beside two helpers.
  static const int sm_count = jit::architecture_named("sm_90").typical_sm_count;
  const int one_wave = sm_count / pipelined(problem.shape, true, 2).blocks_per_segment();
  return {with(1), with(larger(one_wave, 1)), with(kMoreThanSms)};
}

std::vector<Prefill::Config> Prefill::candidates(const Problem& problem) {
  std::vector<Config> configs;
  if (!can_be_chunked(problem)) return configs;
  // Each of seven knobs has two values.
  for (int bits = 0; bits < 1 << 7; ++bits) {
    const auto bit = [&](int index) { return bits >> index & 1; };
    configs.push_back({.chunked = {.shape = problem.shape,
                                   .wgmma = bit(0),
                                   .groups = 1 + bit(1),
                                   .helpers = 1 + bit(2),
                                   .stages = 1 + bit(3),
                                   .ahead = bit(4),
                                   .prepared = bit(6),
                                   .summarises = 0},
                       .recurrent = 0,
                       .split = problem.batch_invariant == 0,
                       .persistent = bit(5)});
  }
  return configs;
}

const char* Prefill::objection(const Config& config, const jit::Architecture& architecture) {
  const PrefillConfig& chunked = config.chunked;
  if (config.recurrent != 0) return nullptr;
  if (std::max({chunked.wgmma, chunked.ahead, chunked.prepared, config.split, config.persistent}) >
      1) {
    return "wgmma, ahead, prepared, split and persistent must be 0 or 1";
  }
  if (chunked.wgmma != 0 && !architecture.has_warp_groups()) return "wgmma needs sm_90";
  if (chunked.groups < 1 || chunked.groups > smaller(2, chunked.value_panels())) {
    return "groups must be 1, or 2 for a state of over 64 rows";
  }
  if (chunked.stages < 1 || chunked.stages > 2) return "stages must be 1 or 2";
  if (chunked.helpers < 1 || chunked.helpers > 1 + chunked.ahead)
    return "helpers must be 1, or 2 with ahead=1";
  if (chunked.prepared != 0 && chunked.helpers != 1) return "prepared chunks need helpers=1";
  if (!fits_registers(chunked)) return "the state would not fit in the registers";
  if (chunked.shared_bytes() > architecture.max_shared_bytes)
    return "the stages would not fit in shared memory";
  return nullptr;
}

ops::Plan Prefill::plan(const Problem& problem, const Config& config, const jit::Target& target) {
  if (config.recurrent != 0) {
    // The config for one sequence serves any number, so warm-up need not know it.
    const DecodeProblem one{problem.batch.packed(1, problem.batch.tokens), problem.shape};
    return Decode::plan({problem.batch, problem.shape},
                        Decode::choose(one, {*target.architecture, 1}), target);
  }
  const PrefillConfig& chunked = config.chunked;
  const std::int64_t heads = problem.shape.heads();
  const WorkspaceLayout workspace = lay_out(problem, config, target);
  const int limit = workspace.split_limit;
  ops::Plan result;
  result.workspace_bytes = workspace.end;
  if (chunked.prepared != 0) {
    result.add(preparing_kernel(chunked),
               1 + (problem.batch.tokens / kChunk + problem.batch.sequences) *
                       (heads / chunked.sharing_heads()));
  } else {
    result.add({kScheduleKernel, ScheduleConfig{kShortestSegment}, {.threads = kWarpSize}}, 1);
  }
  if (limit > 0) {
    PrefillConfig summary = chunked;
    summary.summarises = 1;
    // Beside two helpers, one group with more of the state leaves them the registers they need.
    summary.groups = chunked.helpers == 2 ? 1 : smaller(chunked.groups, chunked.key_panels());
    const ChainConfig chain{problem.shape};
    result.add(chunked_kernel(summary),
               smaller((limit - 1) * summary.blocks_per_segment(), target.sm_count));
    // A cut sequence has three segments or more.
    result.add(
        {kChainKernel, chain, {.threads = chain.threads(), .shared_bytes = chain.shared_bytes()}},
        limit / 3 * heads * chain.blocks_per_head());
  }
  const std::int64_t shared =
      smaller<std::int64_t>(problem.batch.sequences, workspace.share_limit / 2);
  const std::int64_t most = (problem.batch.sequences + larger<std::int64_t>(limit - 1, shared)) *
                            chunked.blocks_per_segment();
  result.add(chunked_kernel(chunked),
             config.persistent != 0 ? smaller<std::int64_t>(most, target.sm_count) : most);
  return result;
}

void Prefill::bind(ops::Call& call, const Problem& problem, const Config& config,
                   const jit::Target& target, Params& params) {
  if (config.recurrent != 0) return;
  const WorkspaceLayout layout = lay_out(problem, config, target);
  const Sequences& all = params.rule.sequences;
  call.point_into_workspace(params.schedule);
  call.point_into_workspace(params.carries, layout.carries);
  call.point_into_workspace(params.records, layout.records);
  params.sequence_records = all.cu_seqlens.columns != 0 ? 1 : ceil_div(all.tokens, kChunk);
  params.split_limit = layout.split_limit;
  params.share_limit = layout.share_limit;
  if (config.chunked.moves_boxes()) map_panels(params, problem.shape);
}

}  // namespace lathe::delta
