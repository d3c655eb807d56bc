#include <algorithm>

#include "ops/mhc/backward.h"
#include "ops/mhc/mhc.h"

namespace lathe::mhc {
namespace {

constexpr auto kSumsFields = LATHE_FIELDS(SumsConfig, fields::derived(LATHE_MEMBER(in_flight)));

constexpr jit::KernelTemplate kSumsKernel{.op = "mhc_backward",
                                          .stage = "_sums",
                                          .header = "mhc/backward/sums.cuh",
                                          .function = "mhc::add_up",
                                          .config_type = "mhc::SumsConfig",
                                          .fields = kSumsFields,
                                          .params_type = "mhc::BackwardParams",
                                          .params_bytes = sizeof(BackwardParams)};

// A call's grids, and its workspace, which begins with the projection's sums.
struct BackwardLayout {
  std::int64_t gate_blocks;
  std::int64_t groups;  // of tokens, each with partial gradients of its own
  std::size_t records;
  std::size_t fn;
  std::size_t weight;
  std::size_t affine;
  std::size_t gates;
  std::size_t end = 0;
  std::array<SumJob, BackwardParams::kJobs> jobs{};
  std::array<std::size_t, BackwardParams::kJobs> terms{};

  BackwardLayout(const BackwardProblem& problem, const BackwardConfig& config,
                 const jit::Target& target) {
    constexpr std::int64_t kMostPartialBytes = 32 << 20;
    constexpr std::int64_t kLeastTokens = 4 * kTile;
    const Shape& shape = problem.shape;
    const std::int64_t n = shape.streams;
    const std::int64_t tokens = problem.tokens;
    const std::int64_t of_fn = config.rows() * n * shape.hidden;
    gate_blocks =
        std::min<std::int64_t>(ceil_div<std::int64_t>(tokens, kWarpSize), 4 * target.sm_count);
    const std::int64_t resident = target.architecture->max_shared_bytes / config.shared_bytes();
    groups = std::max<std::int64_t>(
        std::min({std::min<std::int64_t>(resident, 8 / config.warps) * target.sm_count /
                      config.column_blocks(),
                  kMostPartialBytes / (4 * (of_fn + shape.hidden)), tokens / kLeastTokens}),
        1);
    const auto past = [&](std::int64_t bytes) {
      return end = round_up<std::size_t>(end + bytes, 128);
    };
    records = past(config.collapses() ? tokens * config.staged().token_bytes() : 0);
    fn = past(tokens * config.record_bytes());
    weight = past(4 * groups * of_fn);
    affine = past(4 * groups * shape.hidden);
    gates = past(4 * gate_blocks * (config.rows() + 3));
    past(4 * tokens * config.column_blocks() * config.gate_sums());

    const auto job = [&](int index, std::size_t offset, std::int64_t parts,
                         std::int64_t part_stride, std::int64_t runs, std::int64_t run,
                         DType dtype) {
      const std::int64_t count = (problem.skipped >> index & 1) != 0 ? 0 : runs * run;
      terms[index] = offset;
      jobs[index] = {.terms = nullptr,
                     .sums = nullptr,
                     .part_stride = static_cast<u64>(part_stride),
                     .parts = static_cast<u32>(parts),
                     .count = static_cast<u32>(count),
                     .run = static_cast<u32>(run),
                     .run_stride = static_cast<u32>(config.gate_sums()),
                     .lanes = count < parts * kWarpSize ? u32{kWarpSize} : 1,
                     .dtype = dtype};
    };
    using Job = BackwardParams;
    const std::int64_t of_gates = tokens * config.gate_sums();
    job(Job::kFn, fn, groups, of_fn, 1, of_fn, shape.fn);
    job(Job::kWeight, weight, groups, shape.hidden, config.collapses(), shape.hidden, shape.dtype);
    job(Job::kBase, affine, gate_blocks, config.rows() + 3, 1, config.rows(), DType::f32);
    job(Job::kScale, affine + 4 * config.rows(), gate_blocks, config.rows() + 3, shape.projects(),
        shape.scales(), DType::f32);
    job(Job::kPost, gates, config.column_blocks(), of_gates, shape.mixes() * tokens, n, DType::f32);
    job(Job::kComb, gates + 4 * n, config.column_blocks(), of_gates,
        shape.mixes() * shape.has_comb() * tokens, n * n, DType::f32);
  }
};

// Warps and stages, the largest first.
constexpr std::array<std::pair<int, int>, 8> kBlocks{
    {{8, 3}, {8, 2}, {4, 3}, {4, 2}, {2, 3}, {2, 2}, {1, 3}, {1, 2}}};

bool is_filled(const BackwardConfig& config) {
  return (config.warps - 1) * kWarpColumns < config.shape.hidden;
}

}  // namespace

// As wide and as deep as the shared memory allows.
BackwardConfig Backward::choose(const Problem& problem, const ops::Card& card) {
  for (const auto& [warps, stages] : kBlocks) {
    const BackwardConfig config{problem.shape, warps, stages, 0};
    if (is_filled(config) && objection(config, card.architecture) == nullptr) return config;
  }
  fail(LATHE_ERROR_INTERNAL, "no block of mHC's backward pass fits");
}

std::vector<BackwardConfig> Backward::candidates(const Problem& problem) {
  std::vector<BackwardConfig> configs;
  for (const auto& [warps, stages] : kBlocks) {
    const BackwardConfig config{problem.shape, warps, stages, 0};
    if (is_filled(config)) configs.push_back(config);
  }
  return configs;
}

const char* Backward::objection(const Config& config, const jit::Architecture& architecture) {
  if (config.warps < 1 || config.warps > 8) return "warps must be from 1 to 8";
  if (config.stages < 2 || config.stages > 4) return "stages must be from 2 to 4";
  if (config.shared_bytes() > architecture.max_shared_bytes)
    return "the stages would not fit in shared memory";
  return nullptr;
}

ops::Plan Backward::plan(const Problem& problem, const Config& config, const jit::Target& target) {
  const BackwardLayout layout(problem, config, target);
  const auto add_streams = [&](ops::Plan& plan, const Config& own, std::int64_t streams) {
    plan.add({kStreamsKernel, own, {.threads = own.threads(), .shared_bytes = own.shared_bytes()}},
             layout.groups * streams * own.column_blocks());
  };
  ops::Plan result;
  result.workspace_bytes = layout.end;
  if (problem.tokens > 0) {
    if (config.collapses()) add_staged_projection(result, config.staged(), problem.tokens);
    const Config gates{problem.shape, 0, 0, 0};
    result.add({kGatesKernel,
                gates,
                {.threads = StagedConfig::kThreads, .shared_bytes = gates.gates_shared_bytes()}},
               layout.gate_blocks);
  }
  add_streams(result, config, 1);
  if (layout.jobs[Params::kFn].count > 0 && !config.sums_fn())
    add_streams(result, {problem.shape, 8, 4, 1}, problem.shape.streams);
  std::int64_t blocks = 0;
  for (const SumJob& job : layout.jobs) blocks += job.blocks();
  if (blocks > 0)
    result.add({kSumsKernel, SumsConfig{8}, {.threads = SumJob::kThreads, .resident_blocks = 8}},
               blocks);
  return result;
}

void Backward::bind(ops::Call& call, const Problem& problem, const Config& config,
                    const jit::Target& target, Params& params) {
  const BackwardLayout layout(problem, config, target);
  params.forward.pass_tokens = params.forward.tokens;
  call.point_into_workspace(params.forward.partials);
  call.point_into_workspace(params.records, layout.records);
  if (layout.jobs[Params::kFn].count > 0) call.point_into_workspace(params.partial_fn, layout.fn);
  call.point_into_workspace(params.partial_weight, layout.weight);
  call.point_into_workspace(params.partial_affine, layout.affine);
  call.point_into_workspace(params.partial_gates, layout.gates);
  for (int i = 0; i < Params::kJobs; ++i) {
    char* sums = params.jobs[i].sums;
    params.jobs[i] = layout.jobs[i];
    params.jobs[i].sums = sums;
    call.point_into_workspace(params.jobs[i].terms, layout.terms[i]);
  }
}

}  // namespace lathe::mhc
