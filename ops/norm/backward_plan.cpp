#include <algorithm>

#include "ops/norm/backward.h"
#include "ops/norm/partial_sums.h"

namespace lathe::norm {
namespace {

// An upper estimate, which the tests hold against ptxas's reports.
int registers_needed(const BackwardConfig& config) {
  const RowLayout& layout = config.layout;
  const BackwardOptions& options = config.options;
  const int unpacked = parameter_registers(layout, accumulator_of(layout.dtype));
  const int vectors_held = 2 + options.parameter_gradients() +
                           (options.weight == DType::none ? 0 : 1) + (options.is_gated() ? 3 : 0) +
                           (options.bias == DType::none ? 0 : 1);
  const int fixed =
      24 + (layout.dtype == DType::f64 ? 16 : 0) + (layout.cut == Cut::aligned ? 0 : 16);
  return fixed + 8 * (layout.ends() + layout.batched) +
         layout.items * (unpacked * vectors_held + 4 * (options.inputs() - 2));
}

// The length of one part's partial row of dweight or dbias, over all weight heads.
std::int64_t partial_words(const BackwardProblem& problem) {
  const RowLayout& bare = problem.rows.bare;
  return std::int64_t{problem.weight_heads} * bare.padded_hidden() *
         size_of(accumulator_of(bare.dtype)) / kWordBytes;
}

// How many blocks or clusters share the rows of one weight head.
std::uint32_t count_parts(const BackwardProblem& problem, const BackwardConfig& config,
                          const jit::Target& target) {
  const RowLayout& layout = config.layout;
  // A cluster must lie within one group of SMs, which leaves some of each group unused.
  const int sm_count = layout.cluster > 2 ? target.sm_count * 7 / 8 : target.sm_count;
  auto room = static_cast<u32>(sm_count * config.resident / layout.cluster / problem.weight_heads);
  // A multiple of the period keeps a block's rows at one offset in a word.
  if (room > config.period()) room -= room % config.period();
  const u32 groups = config.groups(
      static_cast<u32>(ceil_div<std::int64_t>(problem.rows.count, problem.weight_heads)));
  return std::min(groups, std::max(room, 1U));
}

PartialSums sums_of(const BackwardProblem& problem, std::int64_t parts) {
  const SumConfig config{.accumulator = accumulator_of(problem.rows.bare.dtype),
                         .first = problem.dweight == DType::none ? problem.dbias : problem.dweight,
                         .second = problem.dweight == DType::none ? DType::none : problem.dbias};
  return {config, partial_words(problem), parts};
}

}  // namespace

// Few rows are spread thinly, over clusters. Many take the smallest cluster that holds them, with
// about 512 threads on each SM.
BackwardConfig Backward::choose(const Problem& problem, const ops::Card& card) {
  constexpr int kUsualBlock = 256;
  constexpr int kStages = 2;
  constexpr int kMostResident = 4;
  const RowProblem& rows = problem.rows;
  const int portable_cluster = std::min(card.max_cluster, jit::kPortableCluster);
  // With batch_invariant, the order of sums must not depend on the card's groups of SMs either.
  const int max_cluster = rows.batch_invariant != 0 ? portable_cluster : card.max_cluster;
  const int vectors = rows.vectors();
  const bool many = rows.fill_the_card();
  const bool is_thin = !many || vectors <= kWarpSize;
  const int block = many && vectors > kUsualBlock ? 2 * kUsualBlock : kUsualBlock;
  const int sm_threads = is_thin ? 4 * kUsualBlock : 2 * kUsualBlock;
  const auto is_legal = [&](BackwardConfig config) {
    config.layout = rows.costliest(config.layout);
    return objection(config, card.architecture) == nullptr;
  };
  const int least_cluster = many ? 1 : fit_cluster(rows, kUsualBlock, portable_cluster);
  for (int cluster = least_cluster; cluster <= max_cluster; cluster *= 2) {
    for (const int items : {is_thin ? 1 : 2, 4}) {
      const RowLayout layout =
          fill_block(fit_layout(rows, items, cluster), cluster == 1 ? block : 0);
      const int wanted = std::clamp(sm_threads / layout.block_threads(), 1, kMostResident);
      for (int resident = wanted; resident > 0; --resident) {
        const BackwardConfig config{layout, problem.options, kStages, resident};
        if (is_legal(config)) return config;
      }
    }
  }
  BackwardConfig tiled{.layout = tiled_layout(rows, kUsualBlock, 2, portable_cluster),
                       .options = problem.options,
                       .stages = 0,
                       .resident = 2};
  if (!is_legal(tiled)) tiled.layout.items = 1;
  return tiled;
}

std::vector<BackwardConfig> Backward::candidates(const Problem& problem) {
  std::vector<BackwardConfig> configs;
  for (const RowLayout& layout : candidate_layouts(problem.rows, {256, 512})) {
    for (const int resident : {1, 2, 3, 4}) {
      if (layout.tiles() > 1 && resident < 3)
        configs.push_back({layout, problem.options, 0, resident});
      // An SM with few threads idles, and a cluster is worth its cost only to wide blocks.
      const int least_threads = layout.cluster == 1 ? 1 : 128;
      if (layout.tiles() > 1 || layout.threads < least_threads ||
          layout.block_threads() * resident < 256)
        continue;
      for (const int stages : {2, 3})
        configs.push_back({layout, problem.options, stages, resident});
    }
  }
  return configs;
}

const char* Backward::objection(const Config& config, const jit::Architecture& architecture) {
  using jit::kSystemSharedBytes;
  if (const char* reason = norm::objection(config.layout, architecture)) return reason;
  if (config.layout.tiles() > 1 ? config.stages != 0 : config.stages < 2 || config.stages > 8) {
    return "stages must be from 2 to 8, or 0 for a row of several tiles";
  }
  if (config.resident < 1 || config.resident > 16 ||
      config.resident * config.layout.block_threads() > architecture.threads_per_sm) {
    return "that many blocks cannot be resident on an SM";
  }
  if (config.resident * (config.shared_bytes() + kSystemSharedBytes) >
      architecture.max_shared_bytes + kSystemSharedBytes) {
    return "the stages would not fit in shared memory";
  }
  if (registers_needed(config) > register_budget(config.layout, config.resident)) {
    return "the row would not fit in the registers";
  }
  return nullptr;
}

ops::Plan Backward::plan(const Problem& problem, const Config& config, const jit::Target& target) {
  const RowLayout& layout = config.layout;
  const std::int64_t parts = count_parts(problem, config, target);
  ops::Plan result;
  if (parts > 0) {
    result.add({kKernel,
                config,
                {layout.block_threads(), layout.cluster, config.shared_bytes(), config.resident}},
               parts * problem.weight_heads * layout.cluster);
  }
  const int gradients = problem.options.parameter_gradients();
  if (gradients == 0) return result;

  sums_of(problem, parts).add_launch(result, target, offsetof(Params, sum));
  result.workspace_bytes = gradients * parts * partial_words(problem) * kWordBytes;
  return result;
}

void Backward::bind(ops::Call& call, const Problem& problem, const Config& config,
                    const jit::Target& target, Params& params) {
  SumParams& sum = params.sum;
  params.rows.parts = count_parts(problem, config, target);
  sums_of(problem, params.rows.parts)
      .bind(sum, target, config.layout.hidden, config.layout.padded_hidden());
  call.point_into_workspace(sum.partials);
  call.point_into_workspace(params.rows.partial_dweight);
  call.point_into_workspace(params.rows.partial_dbias,
                            u64{sum.parts} * sum.words * problem.options.dweight * kWordBytes);
}

}  // namespace lathe::norm
