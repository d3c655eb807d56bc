#include "ops/delta/planner.h"

namespace lathe::delta {
namespace {

constexpr const char* kOp = "gated_delta_prefill";
constexpr int kMaxChunkedKeyDim = 256;

jit::Specialisation specialise_chunked(const jit::Kernel& kernel) {
  const auto c = kernel.config<PrefillConfig>();
  return {kOp,
          concat(kOp,
                 c.groups == 0       ? "_prepare"
                 : c.summarises != 0 ? "_summarise"
                                     : "",
                 shape_name(c.shape), c.wgmma != 0 ? "_wgmma" : "_mma", "_g", c.groups, "_h",
                 c.helpers, "_s", c.stages, "_a", c.ahead, c.prepared != 0 ? "_prepared" : ""),
          jit::Initializer()
              .add("shape", initializer_of(c.shape))
              .add("wgmma", c.wgmma)
              .add("groups", c.groups)
              .add("helpers", c.helpers)
              .add("stages", c.stages)
              .add("ahead", c.ahead)
              .add("prepared", c.prepared)
              .add("summarises", c.summarises)
              .text(),
          c.groups == 0 && c.key_panels() <= 2 ? 3 + c.wgmma : 1};
}

jit::Specialisation specialise_schedule(const jit::Kernel& kernel) {
  const int shortest = kernel.config<ScheduleConfig>().shortest_segment;
  return {kOp, concat(kOp, "_schedule"),
          jit::Initializer().add("shortest_segment", shortest).text()};
}

jit::Specialisation specialise_chain(const jit::Kernel& kernel) {
  const RuleShape shape = kernel.config<ChainConfig>().shape;
  return {kOp, concat(kOp, "_chain", shape_name(shape)),
          jit::Initializer().add("shape", initializer_of(shape)).text()};
}

constexpr jit::KernelTemplate kChunked{"delta/prefill.cuh",    "delta::prefill",
                                       "delta::PrefillConfig", "delta::PrefillParams",
                                       sizeof(PrefillParams),  specialise_chunked};
constexpr jit::KernelTemplate kSchedule{"delta/schedule.cuh",    "delta::schedule",
                                        "delta::ScheduleConfig", "delta::PrefillParams",
                                        sizeof(PrefillParams),   specialise_schedule};
constexpr jit::KernelTemplate kChain{"delta/chain.cuh",     "delta::chain",
                                     "delta::ChainConfig",  "delta::PrefillParams",
                                     sizeof(PrefillParams), specialise_chain};

constexpr jit::KernelTemplate kPrepare{"delta/prepare.cuh",    "delta::prepare",
                                       "delta::PrefillConfig", "delta::PrefillParams",
                                       sizeof(PrefillParams),  specialise_chunked};

bool can_be_chunked(const PrefillProblem& problem) {
  constexpr int kWordElements = kWordBytes / 2;
  const RuleShape& shape = problem.shape;
  return problem.aligned && size_of(shape.dtype) == 2 && shape.key_dim <= kMaxChunkedKeyDim &&
         shape.key_dim % kWordElements == 0 && shape.value_dim % kWordElements == 0;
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

// Whether to add the two launches for cut sequences, which take 5 us even if none is. Only the
// device knows the lengths, so it is worth that if it gains much should one sequence have all
// tokens, or for few sequences a little should one have twice the mean. The times are an H100's.
bool is_faster_cut(const PrefillProblem& problem, const jit::Architecture& architecture, bool few) {
  constexpr double kChunkByRows = 1.6;  // us
  constexpr double kChunkWhenShared = 2;
  constexpr double kChunkWhenCut = 6;
  constexpr double kMuch = 40;
  constexpr double kLittle = 27;
  const auto at_once = static_cast<double>(segments_at_once(problem.shape, architecture));
  if (at_once == 0) return false;
  const auto chunks = static_cast<double>(ceil_div<std::int64_t>(problem.tokens, kChunk));
  const double gain = chunks * ((few ? kChunkByRows : kChunkWhenShared) - kChunkWhenCut / at_once);
  return gain > kMuch ||
         (few && at_once > 4 && 2 * gain > kLittle * static_cast<double>(problem.sequences + 1));
}

// So short on average that starting a block takes as long as its work.
bool is_brief(const PrefillProblem& problem) {
  return problem.tokens <= problem.sequences * 2 * kChunk;
}

// Whether a block should take 64 rows of a state rather than 128.
bool is_faster_by_rows(const PrefillProblem& problem, const jit::Architecture& architecture,
                       bool is_cut, bool is_short) {
  constexpr std::int64_t kLongSegment = 12 * kChunk;
  const RuleShape& shape = problem.shape;
  if (problem.sequences <= few_sequences(shape, architecture)) {
    // Whole states halve the work of cutting, which pays only for long segments.
    return !is_cut || problem.tokens <=
                          problem.sequences * segments_at_once(shape, architecture) * kLongSegment;
  }
  // Three waves of halves end sooner than two waves of whole states, and five brief ones than
  // three.
  const std::int64_t halves = problem.sequences * shape.heads() * ceil_div(shape.value_dim, kChunk);
  const std::int64_t waves = ceil_div<std::int64_t>(halves, architecture.typical_sm_count);
  return (is_short && waves == 3) || (is_brief(problem) && waves == 5);
}

// The more states there are, the longer their launch takes, and the longer the sequences must be.
bool is_worth_preparing(const PrefillProblem& problem) {
  const std::int64_t states = problem.sequences * problem.shape.heads();
  const std::int64_t least_length =
      std::clamp<std::int64_t>(states * states / 2, 2 * kChunk, 8 * kChunk);
  return problem.tokens > std::max<std::int64_t>(4 * kChunk, problem.sequences * least_length);
}

int split_limit(const PrefillProblem& problem, const PrefillChoice& choice,
                const jit::Target& target) {
  constexpr std::int64_t kShortestCut = 16 * kChunk;
  constexpr std::int64_t kMaxCarryBytes = 30 << 20;
  const PrefillConfig& config = choice.chunked;
  if (choice.split == 0 || problem.batch_invariant || problem.tokens < kShortestCut) return 0;
  const auto limit = static_cast<int>(
      std::min<std::int64_t>(target.sm_count / config.blocks_per_segment(),
                             kMaxCarryBytes / config.carry_bytes() / config.shape.heads()));
  // Warm-up plans for a typical card, and a larger one must not need more kernels than that.
  const int typical = target.architecture->typical_sm_count / config.blocks_per_segment();
  return smaller(limit, typical) < 3 ? 0 : limit;
}

// A persistent block's turns are fixed, so more work would queue behind the halves.
int share_limit(const PrefillChoice& choice, const jit::Target& target) {
  const PrefillConfig& config = choice.chunked;
  const int at_once = target.sm_count / config.blocks_per_segment();
  return config.groups == 2 && choice.persistent == 0 && at_once > 1 ? at_once : 0;
}

}  // namespace

// With many sequences, records would cost more in memory traffic than they save. Where a second
// helper can do the same work, they pay only while the states leave half of the chip idle.
PrefillChoice choose(const PrefillProblem& problem, const jit::Architecture& architecture) {
  constexpr std::int64_t kShortSequence = 8 * kChunk;
  const std::int64_t most_few = few_sequences(problem.shape, architecture);
  const bool few = problem.sequences <= most_few;
  const bool is_cut = !problem.batch_invariant && is_faster_cut(problem, architecture, few);
  const bool is_short = problem.tokens <= problem.sequences * kShortSequence;
  PrefillConfig config{problem.shape, architecture.has_warp_groups(), 1, 2, 2, 1, 0, 0};
  const bool by_rows = is_faster_by_rows(problem, architecture, is_cut, is_short);
  const bool is_helped = by_rows && fits_registers(config) && 2 * problem.sequences > most_few;
  config.prepared =
      few && !is_helped && is_worth_preparing(problem) && has_room_for_records(problem.shape);
  // A single chunk has nothing to overlap with, and is done sooner with no pipeline.
  const bool is_single_chunk = problem.tokens <= problem.sequences * kChunk;
  if (few && is_single_chunk) config.ahead = 0;
  if (config.prepared != 0 || config.ahead == 0 || !fits_registers(config)) config.helpers = 1;
  config.groups = by_rows || config.value_panels() == 1 ? 1 : 2;
  if (!fits_registers(config)) config.groups = 1;
  if (config.shared_bytes() > architecture.max_shared_bytes) config.ahead = 0;
  if (config.shared_bytes() > architecture.max_shared_bytes) config.stages = 1;
  const bool has_waves =
      problem.sequences * config.blocks_per_segment() > architecture.typical_sm_count;
  if (config.groups == 2 && is_single_chunk && !has_waves) config.stages = 1;
  // Blocks that start as others end suit unequal lengths better, at about 2 us for each.
  const bool persistent = !few && (has_waves ? is_short : is_brief(problem) && !is_single_chunk);
  return {config, !can_be_chunked(problem), is_cut, persistent};
}

std::array<PrefillProblem, 3> PrefillProblem::extremes() const {
  const auto with = [&](std::int64_t count) {
    return PrefillProblem{{count, 1, tokens, aligned}, shape, batch_invariant};
  };
  // No other architecture has registers for whole states beside two helpers.
  static const int sm_count = jit::architecture_named("sm_90").typical_sm_count;
  const PrefillConfig whole{shape, 1, 2, 2, 2, 1, 0, 0};
  return {with(1), with(larger(sm_count / whole.blocks_per_segment(), 1)), with(256)};
}

std::vector<PrefillChoice> candidates(const PrefillProblem& problem) {
  std::vector<PrefillChoice> choices;
  if (!can_be_chunked(problem)) return choices;
  for (int bits = 0; bits < 128; ++bits) {
    const auto bit = [&](int index) { return bits >> index & 1; };
    choices.push_back(
        {{problem.shape, bit(0), 1 + bit(1), 1 + bit(2), 1 + bit(3), bit(4), bit(6), 0},
         0,
         !problem.batch_invariant,
         bit(5)});
  }
  return choices;
}

const char* objection(const PrefillChoice& choice, const jit::Architecture& architecture) {
  const PrefillConfig& config = choice.chunked;
  if (choice.recurrent != 0) return nullptr;
  if (std::max({config.wgmma, config.ahead, config.prepared, choice.split, choice.persistent}) >
      1) {
    return "wgmma, ahead, prepared, split and persistent must be 0 or 1";
  }
  if (config.wgmma != 0 && !architecture.has_warp_groups()) return "wgmma needs sm_90";
  if (config.groups < 1 || config.groups > smaller(2, config.value_panels())) {
    return "groups must be 1, or 2 for a state of over 64 rows";
  }
  if (config.stages < 1 || config.stages > 2) return "stages must be 1 or 2";
  if (config.helpers < 1 || config.helpers > 1 + config.ahead)
    return "helpers must be 1, or 2 with ahead=1";
  if (config.prepared != 0 && config.helpers != 1) return "prepared chunks need helpers=1";
  if (!fits_registers(config)) return "the state would not fit in the registers";
  if (config.shared_bytes() > architecture.max_shared_bytes)
    return "the stages would not fit in shared memory";
  return nullptr;
}

std::array<ops::Knob, 8> knobs(PrefillChoice& choice) {
  return {{{"wgmma", &choice.chunked.wgmma},
           {"groups", &choice.chunked.groups},
           {"helpers", &choice.chunked.helpers},
           {"stages", &choice.chunked.stages},
           {"ahead", &choice.chunked.ahead},
           {"prepared", &choice.chunked.prepared},
           {"split", &choice.split},
           {"persistent", &choice.persistent}}};
}

// Records are sized for the most sequences that get them, so that fewer never need more.
WorkspaceLayout lay_out(const PrefillProblem& problem, const PrefillChoice& choice,
                        const jit::Target& target) {
  const PrefillConfig& config = choice.chunked;
  const std::int64_t heads = problem.shape.heads();
  const int limit = split_limit(problem, choice, target);
  const std::int64_t sequences =
      larger(problem.sequences, few_sequences(problem.shape, *target.architecture));
  const std::int64_t segments = sequences + target.sm_count / heads;
  const std::size_t carries =
      round_up<std::size_t>(sizeof(Schedule) + segments * sizeof(Segment), 128);
  const std::size_t records = carries + limit * heads * config.carry_bytes();
  const std::int64_t record_count = config.prepared * (problem.tokens / kChunk + sequences);
  return {limit, share_limit(choice, target), carries, records,
          records + record_count * heads * PrefillConfig::kRecordBytes};
}

ops::Plan plan(const PrefillProblem& problem, const PrefillChoice& choice,
               const jit::Target& target) {
  if (choice.recurrent != 0) {
    // The config for one sequence serves any number, so warm-up need not know it.
    const DecodeProblem one{{1, 1, problem.tokens, problem.aligned}, problem.shape};
    return plan(DecodeProblem{problem, problem.shape}, choose(one, *target.architecture), target);
  }
  const PrefillConfig& config = choice.chunked;
  const std::int64_t heads = problem.shape.heads();
  const WorkspaceLayout workspace = lay_out(problem, choice, target);
  const int limit = workspace.split_limit;
  ops::Plan result;
  result.workspace_bytes = workspace.end;
  if (config.prepared != 0) {
    const PrefillConfig preparing{problem.shape, config.wgmma, 0, 1, 1, 0, 0, 0};
    result.add(
        {kPrepare, preparing, preparing.threads(), 1, preparing.shared_bytes()},
        1 + (problem.tokens / kChunk + problem.sequences) * (heads / config.sharing_heads()));
  } else {
    result.add({kSchedule, ScheduleConfig{kShortestSegment}, kWarpSize, 1, 0}, 1);
  }
  if (limit > 0) {
    PrefillConfig summary = config;
    summary.summarises = 1;
    // Beside two helpers, one group with more of the state leaves them the registers they need.
    summary.groups = config.helpers == 2 ? 1 : smaller(config.groups, config.key_panels());
    const ChainConfig chain{problem.shape};
    result.add({kChunked, summary, summary.threads(), 1, summary.shared_bytes()},
               smaller((limit - 1) * summary.blocks_per_segment(), target.sm_count));
    // A cut sequence has three segments or more.
    result.add({kChain, chain, chain.threads(), 1, chain.shared_bytes()},
               limit / 3 * heads * chain.blocks_per_head());
  }
  const std::int64_t shared = smaller<std::int64_t>(problem.sequences, workspace.share_limit / 2);
  const std::int64_t most =
      (problem.sequences + larger<std::int64_t>(limit - 1, shared)) * config.blocks_per_segment();
  result.add({kChunked, config, config.threads(), 1, config.shared_bytes()},
             choice.persistent != 0 ? smaller<std::int64_t>(most, target.sm_count) : most);
  return result;
}

}  // namespace lathe::delta
