#include <algorithm>
#include <bit>
#include <optional>

#include "ops/mhc/backward.h"
#include "ops/mhc/site.h"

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

// A call's grids, and its workspace, which begins with the products.
struct BackwardLayout {
  std::int64_t tokens;  // of a pass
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
    const std::int64_t of_products = config.has_first_pass() ? 4 * config.products() : 0;
    const std::int64_t of_gate_sums = std::int64_t{4} * config.column_blocks() * config.gate_sums();
    tokens = tokens_in_workspace(shape, problem.tokens,
                                 of_products + config.record_bytes() + of_gate_sums);
    // With several passes, each parameter's parts follow its sum so far.
    const int so_far = tokens < problem.tokens ? 1 : 0;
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
    records = past(tokens * of_products);
    fn = past(tokens * config.record_bytes() + 4 * of_fn * so_far);
    weight = past(4 * (groups * of_fn + std::int64_t{shape.hidden} * so_far));
    affine = past(4 * (groups * shape.hidden + (config.rows() + 3) * so_far));
    gates = past(4 * (gate_blocks + config.single * groups * config.warps) * (config.rows() + 3));
    past(tokens * of_gate_sums);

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

void add_sums(ops::Plan& plan, const BackwardLayout& layout, std::int64_t tokens) {
  std::int64_t blocks = 0;
  for (int index = 0; SumJob job : layout.jobs) {
    if (index++ >= BackwardParams::kPost && job.count > 0) job.count = tokens * job.run;
    blocks += job.blocks();
  }
  if (blocks > 0)
    plan.add({kSumsKernel, SumsConfig{8}, {.threads = SumJob::kThreads, .resident_blocks = 8}},
             blocks);
}

// The best first: in clusters, and then the widest and deepest blocks that the columns fill.
template <class Take>
void for_each_config(const Shape& shape, const Take& take) {
  for (const int single : {1, 0}) {
    for (const int warps : {8, 4, 2, 1}) {
      for (int stages = 3; stages >= 2 + single; --stages) {
        if ((warps - 1) * kWarpColumns < shape.hidden) take({shape, warps, stages, single, 0});
      }
    }
  }
}

}  // namespace

BackwardConfig Backward::choose(const Problem& problem, const ops::Card& card) {
  std::optional<Config> best;
  for_each_config(problem.shape, [&](const Config& config) {
    // Clusters of other sizes leave too many SMs over.
    const int cluster = config.single != 0 ? config.column_blocks() : 1;
    const bool suits = cluster <= card.max_cluster && std::has_single_bit<unsigned>(cluster);
    if (!best && suits && objection(config, card.architecture) == nullptr) best = config;
  });
  if (!best) fail(LATHE_ERROR_INTERNAL, "no block of mHC's backward pass fits");
  return *best;
}

std::vector<BackwardConfig> Backward::candidates(const Problem& problem) {
  std::vector<Config> configs;
  for_each_config(problem.shape, [&](const Config& config) { configs.push_back(config); });
  return configs;
}

const char* Backward::objection(const Config& config, const jit::Architecture& architecture) {
  if (config.warps < 1 || config.warps > 8) return "warps must be from 1 to 8";
  if (config.stages < 2 || config.stages > 4) return "stages must be from 2 to 4";
  if (config.single > 1) return "single must be 0 or 1";
  if (config.single != 0) {
    if (!config.collapses() || config.shape.dtype != DType::bf16 || config.shape.streams > 4)
      return "single is for ops that sum up to four streams of bf16";
    if (config.stages < 3 || kTile % config.warps != 0)
      return "single needs three stages, and warps that divide 8";
    if (config.column_blocks() < 2 || config.column_blocks() > architecture.max_cluster)
      return "single needs a cluster for a token's blocks";
  }
  if (config.shared_bytes() > architecture.max_shared_bytes)
    return "the stages would not fit in shared memory";
  return nullptr;
}

ops::Plan Backward::plan(const Problem& problem, const Config& config, const jit::Target& target) {
  const BackwardLayout layout(problem, config, target);
  const auto add_streams = [&](ops::Plan& plan, const Config& own, std::int64_t streams) {
    const int cluster = own.single != 0 ? own.column_blocks() : 1;
    plan.add({kStreamsKernel, own, {own.threads(), cluster, own.shared_bytes()}},
             layout.groups * streams * own.column_blocks())
        .persistent = cluster > 1;
  };
  ops::Plan result;
  result.workspace_bytes = layout.end;
  if (problem.tokens > 0) {
    const Config gates{problem.shape, 0, 0, config.single, 0};
    if (config.has_first_pass()) {
      result.add({kProductsKernel, gates, {.threads = Config::kThreads}},
                 ceil_div<std::int64_t>(layout.tokens, Config::kThreads / kWarpSize));
    }
    result.add({kGatesKernel,
                gates,
                {.threads = Config::kThreads, .shared_bytes = gates.gates_shared_bytes()}},
               layout.gate_blocks);
  }
  add_streams(result, config, 1);
  if (layout.jobs[Params::kFn].count > 0 && !config.sums_fn())
    add_streams(result, {problem.shape, 8, 4, 0, 1}, problem.shape.streams);
  add_sums(result, layout, layout.tokens);
  if (layout.tokens < problem.tokens)
    add_sums(result, layout, (problem.tokens - 1) % layout.tokens + 1);
  return result;
}

void Backward::bind(ops::Call& call, const Problem& problem, const Config& config,
                    const jit::Target& target, Params& params) {
  const BackwardLayout layout(problem, config, target);
  call.point_into_workspace(params.products);
  call.point_into_workspace(params.records, layout.records);
  if (layout.jobs[Params::kFn].count > 0) call.point_into_workspace(params.partial_fn, layout.fn);
  call.point_into_workspace(params.partial_weight, layout.weight);
  call.point_into_workspace(params.partial_affine, layout.affine);
  call.point_into_workspace(params.partial_gates, layout.gates);
  params.forward.pass_tokens = static_cast<u32>(layout.tokens);
  params.gate_blocks = static_cast<u32>(layout.gate_blocks);
  params.deferring_warps = config.defers_logits() * config.warps;
  params.cluster = config.single * config.column_blocks();
  for (int i = 0; i < Params::kJobs; ++i) {
    char* sums = params.jobs[i].sums;
    params.jobs[i] = layout.jobs[i];
    params.jobs[i].sums = sums;
    call.point_into_workspace(params.jobs[i].terms, layout.terms[i]);
  }
}

}  // namespace lathe::mhc
