#include <algorithm>

#include "delta/backward/backward.h"
#include "ops/delta/chunks.h"
#include "ops/delta/panel_maps.h"

namespace lathe::delta {
namespace {

constexpr int kMostSplit = 4;

// clang-format off
constexpr auto kScheduleFields = LATHE_FIELDS(ScheduleConfig,
    fields::derived(LATHE_MEMBER(shortest_segment)));

constexpr auto kChainFields = LATHE_FIELDS(ChainConfig,
    fields::nested(LATHE_MEMBER(shape), kShapeFields),
    fields::derived(LATHE_MEMBER(scans)).flag());
// clang-format on

constexpr jit::KernelTemplate chunk_template(const char* stage, const char* header,
                                             const char* function,
                                             const char* config_type = "delta::PrefillConfig",
                                             std::span<const Field> list = kPipelineFields) {
  return {.op = "gated_delta_prefill",
          .stage = stage,
          .header = header,
          .function = function,
          .config_type = config_type,
          .fields = list,
          .params_type = "delta::PrefillParams",
          .params_bytes = sizeof(PrefillParams)};
}

constexpr jit::KernelTemplate kScheduleKernel =
    chunk_template("_schedule", "delta/prefill/schedule.cuh", "delta::schedule",
                   "delta::ScheduleConfig", kScheduleFields);
constexpr jit::KernelTemplate kPrepareKernel =
    chunk_template("_prepare", "delta/prefill/prepare.cuh", "delta::prepare");
constexpr jit::KernelTemplate kSummaryKernel =
    chunk_template("_summarise", "delta/prefill/summary.cuh", "delta::summarise");
constexpr jit::KernelTemplate kChainKernel = chunk_template(
    "_chain", "delta/prefill/chain.cuh", "delta::chain", "delta::ChainConfig", kChainFields);
constexpr jit::KernelTemplate kOutputKernel =
    chunk_template("", "delta/prefill/prefill.cuh", "delta::prefill");

constexpr jit::KernelTemplate kScanKernel{.op = "gated_delta_backward",
                                          .stage = "_scan",
                                          .header = "delta/backward/scan.cuh",
                                          .function = "delta::scan",
                                          .config_type = "delta::PrefillConfig",
                                          .fields = kPipelineFields,
                                          .params_type = "delta::BackwardParams",
                                          .params_bytes = sizeof(BackwardParams)};

// With three or four groups, the state's need registers from the others, which takes sm_90.
bool has_registers_to_share(const ChunkKnobs& knobs) {
  return knobs.wgmma != 0 && knobs.shape.key_dim <= 2 * kChunk;
}

// As deep as the shared memory allows.
PrefillConfig pipeline_for(const ChunkKnobs& knobs, bool summarises, bool scans,
                           const jit::Architecture& architecture) {
  const bool prepared = knobs.prepared != 0 || summarises;
  const bool has_second_helper =
      has_registers_to_share(knobs) && !prepared && knobs.shape.channel_decay == 0;
  PrefillConfig config{.shape = knobs.shape,
                       .wgmma = knobs.wgmma,
                       .groups = knobs.groups,
                       .helpers = has_second_helper ? 2 : 1,
                       .stages = 2,
                       .ahead = 1,
                       .prepared = prepared,
                       .summarises = summarises,
                       .scans = scans};
  if (config.sums_values()) config.groups = smaller(knobs.groups, config.key_panels());
  if (config.shared_bytes() > architecture.max_shared_bytes) config.ahead = 0;
  if (config.shared_bytes() > architecture.max_shared_bytes) config.stages = 1;
  return config;
}

PrefillConfig preparing_for(const RuleShape& shape, int wgmma, bool all_chunks, bool scans) {
  return {.shape = shape,
          .wgmma = wgmma,
          .groups = 0,
          .helpers = 1,
          .stages = 1,
          .ahead = 0,
          .prepared = 0,
          .summarises = !all_chunks,
          .scans = scans};
}

jit::Kernel pipeline_kernel(const PrefillConfig& config) {
  return {config.scans != 0        ? kScanKernel
          : config.summarises != 0 ? kSummaryKernel
                                   : kOutputKernel,
          config,
          {.threads = config.threads(), .shared_bytes = config.shared_bytes()}};
}

// The most sequences that leave each 64 rows of a state an SM of their own.
std::int64_t few_sequences(const ChunkProblem& problem, const jit::Architecture& architecture) {
  const RuleShape& shape = problem.shape;
  return architecture.typical_sm_count /
         (shape.heads() * ceil_div(shape.value_dim, kChunk) * (problem.scans ? 2 : 1));
}

// A decay for each channel makes preparing most of the work. So it pays to spread that over the
// chip, until whole states fill it about one and a half times. Where no block holds a whole state,
// it pays for as many sequences as the records have room for.
std::int64_t most_prepared(const ChunkProblem& problem, const jit::Architecture& architecture) {
  if (problem.shape.channel_decay == 0) return few_sequences(problem, architecture);
  const std::int64_t filling = 3 * architecture.typical_sm_count / (2 * problem.shape.heads());
  if (architecture.has_warp_groups() || problem.shape.value_dim <= kChunk) return filling;
  return std::max(filling, problem.batch.tokens / (4 * kChunk));
}

// With the copies of q and k, they may take as many bytes as q, k, v and a g with channels.
bool has_room_for_records(const RuleShape& shape, bool all_chunks) {
  const PrefillConfig layout = preparing_for(shape, 0, all_chunks, false);
  const int copies = layout.ready_query_heads() + layout.ready_key_heads();
  const int inputs = shape.query_heads + shape.key_heads + shape.channel_decay * shape.heads();
  return shape.heads() * layout.record_bytes() <=
         2 * kChunk * (shape.value_heads * shape.value_dim + (inputs - copies) * shape.key_dim);
}

}  // namespace

// Whole chunks differ in their first token over 64. Each sequence needs one more number for a
// ragged chunk, which no summary takes.
void count_records(PrefillParams& params, const PrefillConfig& layout) {
  const Sequences& all = params.rule.sequences;
  const bool is_packed = all.cu_seqlens.columns != 0;
  if (layout.sums_values()) {
    params.sequence_records = is_packed ? 0 : all.tokens / kChunk;
  } else {
    params.sequence_records = is_packed ? 1 : ceil_div(all.tokens, kChunk);
  }
  params.record_bytes = layout.record_bytes();
  params.scans = layout.scans;
}

bool can_be_chunked(const ChunkProblem& problem) {
  constexpr int kWordElements = kWordBytes / 2;
  const RuleShape& shape = problem.shape;
  const int most_key_dim = (shape.channel_decay != 0 || problem.scans ? 2 : 4) * kChunk;
  return problem.batch.aligned != 0 && kHalves.holds(shape.dtype) && kHalves.holds(shape.keys) &&
         kHalves.holds(shape.out) && shape.key_dim <= most_key_dim &&
         shape.key_dim % kWordElements == 0 && shape.value_dim % kWordElements == 0;
}

// Many sequences fill the chip with whole states. A few leave SMs idle, which then prepare the
// chunks, and take 64 rows each. If half of them would be idle even so, cutting serves better.
ChunkKnobs choose_chunks(const ChunkProblem& problem, const jit::Architecture& architecture) {
  constexpr std::int64_t kChunksToPrepare = 4;
  constexpr std::int64_t kChunksToCut = 16;
  constexpr std::int64_t kLongShare = 8;  // chunks for each SM
  const RuleShape& shape = problem.shape;
  const std::int64_t chunks = ceil_div<std::int64_t>(problem.batch.tokens, kChunk);
  const std::int64_t most_few = few_sequences(problem, architecture);
  const bool few = problem.batch.sequences <= most_few;
  const bool prepares = problem.batch.sequences <= most_prepared(problem, architecture);
  // Many sequences of one length need no cut, and are spared the two launches that would idle.
  const bool may_cut = problem.may_cut && chunks > kChunksToCut &&
                       (prepares || problem.batch.is_even == 0) &&
                       (problem.scans || has_room_for_records(shape, false));
  const bool cuts_whole_states =
      may_cut && 2 * problem.batch.sequences <= most_few && chunks > 2 * most_few * kLongShare;
  ChunkKnobs knobs{.shape = shape,
                   .wgmma = architecture.has_warp_groups(),
                   .groups = 1,
                   .prepared = problem.scans || (prepares && chunks > kChunksToPrepare &&
                                                 has_room_for_records(shape, true)),
                   .split = 0,
                   .recurrent = !can_be_chunked(problem)};
  if ((!few || cuts_whole_states) && shape.value_dim > kChunk && has_registers_to_share(knobs))
    knobs.groups = 2;
  // A whole state runs about as fast beside two helpers as from prepared chunks. So preparing them
  // pays only where many heads share q and k.
  if (knobs.groups == 2 && !problem.scans && shape.channel_decay == 0 &&
      shape.heads() <= 2 * shape.key_heads) {
    knobs.prepared = 0;
  }
  // Where few segments run at once, small ones balance the load. Otherwise they lengthen the chain.
  const std::int64_t at_once = most_few * knobs.groups;
  if (may_cut && at_once >= (problem.scans ? 4 : few ? 3 : 2))
    knobs.split = few || problem.scans
                      ? 1
                      : static_cast<int>(std::clamp<std::int64_t>(8 / at_once, 1, kMostSplit));
  return knobs;
}

std::vector<std::int64_t> telling_sequence_counts(const ChunkProblem& problem) {
  constexpr std::int64_t kMoreThanSms = 256;
  std::vector<std::int64_t> counts{1, kMoreThanSms};
  for (const jit::Architecture& architecture : jit::architectures()) {
    const std::int64_t few = few_sequences(problem, architecture);
    for (const std::int64_t count : {few / 2, few, most_prepared(problem, architecture)}) {
      if (count > 0 && std::ranges::count(counts, count) == 0) counts.push_back(count);
    }
  }
  return counts;
}

std::vector<ChunkKnobs> all_chunk_knobs(const ChunkProblem& problem) {
  std::vector<ChunkKnobs> all;
  if (!can_be_chunked(problem)) return all;
  for (const int wgmma : {1, 0}) {
    for (const int groups : {1, 2}) {
      for (const int prepared : {0, 1})
        all.push_back({problem.shape, wgmma, groups, prepared, problem.may_cut, 0});
    }
  }
  return all;
}

const char* objection_to(const ChunkKnobs& knobs, const jit::Architecture& architecture) {
  if (knobs.recurrent != 0) return nullptr;
  if (knobs.wgmma > 1 || knobs.prepared > 1) return "wgmma and prepared must be 0 or 1";
  if (knobs.split > kMostSplit) return "split may be up to 4";
  if (knobs.wgmma != 0 && !architecture.has_warp_groups()) return "wgmma needs sm_90";
  if (knobs.groups < 1 || knobs.groups > (knobs.shape.value_dim > kChunk ? 2 : 1))
    return "groups must be 1, or 2 for a state of over 64 rows";
  if (knobs.groups == 2 && !has_registers_to_share(knobs))
    return "the state would not fit in the registers";
  return nullptr;
}

ChunkPlan::ChunkPlan(const ChunkProblem& problem, const ChunkKnobs& knobs,
                     const jit::Target& target)
    : problem_(problem),
      knobs_(knobs),
      target_(target),
      main_(pipeline_for(knobs, false, problem.scans, *target.architecture)),
      preparing_(preparing_for(problem.shape, knobs.wgmma, knobs.prepared != 0, problem.scans)) {
  constexpr int kMostCarryBytes = 52 << 20;
  constexpr int kMostCarries = 256;
  const int at_once = target.sm_count / main_.blocks_per_segment();
  const int room =
      kMostCarryBytes / main_.carry_bytes() / (main_.directions() * problem.shape.heads());
  // The launches stay the same on any card, though a small one may then cut nothing.
  if (knobs.split != 0 && problem.may_cut && room >= 2) {
    cutting_ = {.at_once = larger(at_once, 1),
                .pieces = knobs.split,
                .cost = problem.scans         ? 8
                        : knobs.prepared != 0 ? 3
                                              : 4,
                .limit = std::min({room, kMostCarries, (knobs.split + 1) * larger(at_once, 1)})};
  }
  // Work that all runs at once needs no order, and so no launch and no workspace for a queue.
  main_.queued =
      prepares() || problem.batch.sequences > few_sequences(problem, *target.architecture);
}

std::size_t ChunkPlan::carries_offset() const {
  return round_up<std::size_t>(
      sizeof(Schedule) + (problem_.batch.sequences + 3 * cutting_.limit) * sizeof(Segment), 128);
}

std::size_t ChunkPlan::records_offset() const {
  return carries_offset() + std::size_t{1} * cutting_.limit * main_.directions() *
                                problem_.shape.heads() * main_.carry_bytes();
}

std::int64_t ChunkPlan::record_count() const {
  if (!prepares()) return 0;
  return problem_.shape.heads() *
         (knobs_.prepared != 0 ? problem_.chunk_count() : problem_.batch.tokens / kChunk);
}

std::size_t ChunkPlan::keys_offset() const {
  return round_up<std::size_t>(records_offset() + record_count() * preparing_.record_bytes(), 128);
}

std::int64_t ChunkPlan::key_row_bytes() const {
  const int heads = preparing_.ready_query_heads() + preparing_.ready_key_heads();
  return prepares() ? std::int64_t{2} * heads * problem_.shape.key_dim : 0;
}

void ChunkPlan::add_first_launch(ops::Plan& plan) const {
  if (!prepares()) {
    plan.add({kScheduleKernel,
              kSchedule,
              {.threads = ScheduleConfig::kThreads, .shared_bytes = ScheduleConfig::kSharedBytes}},
             1);
    return;
  }
  // Wider keys need all of a thread's registers.
  const int resident = preparing_.key_panels() > 2                                    ? 1
                       : preparing_.wgmma != 0 && preparing_.shape.channel_decay == 0 ? 4
                                                                                      : 3;
  std::int64_t blocks = record_count() / preparing_.sharing_heads();
  // Blocks that look for the summaries' chunks take several each, and so should all fit at once.
  if (knobs_.prepared == 0)
    blocks = std::min<std::int64_t>(blocks, larger(resident * target_.sm_count - 1, 1));
  plan.add({kPrepareKernel,
            preparing_,
            {.threads = preparing_.threads(),
             .shared_bytes = preparing_.shared_bytes(),
             .resident_blocks = resident}},
           1 + blocks);
}

std::int64_t ChunkPlan::blocks_for(const PrefillConfig& config, std::int64_t segments) const {
  return smaller<std::int64_t>(segments * config.blocks_per_segment(), target_.sm_count);
}

std::int64_t ChunkPlan::last_blocks() const {
  if (main_.queued == 0) return problem_.batch.sequences * main_.blocks_per_segment();
  return blocks_for(main_, larger<std::int64_t>(problem_.batch.sequences + cutting_.limit, 1));
}

ops::Plan ChunkPlan::launches() const {
  ops::Plan plan = all_but_last();
  plan.add(pipeline_kernel(main_), last_blocks());
  return plan;
}

ops::Plan ChunkPlan::all_but_last() const {
  ops::Plan plan;
  if (main_.queued == 0) return plan;
  plan.workspace_bytes = keys_offset() + problem_.batch.tokens * key_row_bytes();
  add_first_launch(plan);
  if (cutting_.limit > 0) {
    const PrefillConfig summary = pipeline_for(knobs_, true, problem_.scans, *target_.architecture);
    plan.add(pipeline_kernel(summary), blocks_for(summary, cutting_.limit));
    const ChainConfig chain{problem_.shape, problem_.scans};
    const int resident = chain.resident_blocks();
    const std::int64_t sequences =
        std::clamp<std::int64_t>(resident * target_.sm_count / chain.blocks_per_sequence(), 1,
                                 larger<std::int64_t>(problem_.batch.sequences, 1));
    plan.add({kChainKernel,
              chain,
              {.threads = chain.threads(),
               .shared_bytes = chain.shared_bytes(),
               .resident_blocks = resident}},
             sequences * chain.blocks_per_sequence());
  }
  return plan;
}

void ChunkPlan::bind(ops::Call& call, PrefillParams& params, std::size_t offset) const {
  const Sequences& all = params.rule.sequences;
  call.point_into_workspace(params.schedule, offset);
  call.point_into_workspace(params.carries, offset + carries_offset());
  call.point_into_workspace(params.records, offset + records_offset());
  count_records(params, preparing_);
  params.cutting = cutting_;
  const std::int64_t head_bytes = std::int64_t{2} * problem_.shape.key_dim;
  const std::int64_t length = all.cu_seqlens.columns != 0 ? 0 : all.tokens;
  const auto place = [&](TokenView& ready, int first_head) {
    ready = {nullptr, length * key_row_bytes(), key_row_bytes(), head_bytes};
    call.point_into_workspace(ready.data, offset + keys_offset() + first_head * head_bytes);
  };
  if (knobs_.prepared != 0) place(params.ready_q, 0);
  if (prepares()) place(params.ready_k, preparing_.ready_query_heads());
  if (main_.moves_boxes()) map_panels(params, problem_.shape);
}

}  // namespace lathe::delta
