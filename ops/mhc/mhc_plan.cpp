#include <algorithm>
#include <bit>

#include "ops/mhc/mhc.h"
#include "ops/mhc/site.h"

namespace lathe::mhc {
namespace {

// The fewest splits that give a block no more than `warps`.
int splits_for(const Shape& shape, int warps) {
  return ceil_div(shape.hidden, warps * kWarpColumns);
}

std::int64_t token_bytes(const ProjectConfig& config) {
  if (!config.shape.can_be_fused()) return StagedConfig{config.shape}.token_bytes();
  return std::int64_t{config.splits} * config.shape.sum_words() * kWordBytes;
}

// Two launches go over the tokens in passes, where their workspace would otherwise be too large.
std::int64_t pass_tokens(const MhcProblem& problem, const ProjectConfig& config) {
  const Shape& shape = problem.shape;
  return (config.single != 0 && shape.can_be_fused()) || !shape.projects()
             ? problem.tokens
             : tokens_in_workspace(shape, problem.tokens, token_bytes(config));
}

// With many tokens or one scale for each, the second launch gives each as few blocks as it can.
int words_for(const Shape& shape, bool many) {
  return many || shape.quant.is_per_token() ? smaller(FinishConfig{shape, 1}.blocks(), 4) : 1;
}

// With one launch if `single`, and else two.
Mhc::Config config_with(const Shape& shape, int splits, bool single, bool fma, int words) {
  return {.project = {.shape = shape,
                      .splits = splits,
                      .single = single,
                      .fma = fma,
                      .ahead = 1,
                      .partial_sets = 1},
          .tile = kTile,
          .words = words};
}

void add_post(ops::Plan& result, Shape shape, std::int64_t tokens) {
  shape.kind = Kind::post;
  settle_shape(shape);
  result.add({Mhc::kPostKernel,
              PostConfig{shape},
              {.threads = PostConfig::kThreads, .resident_blocks = shape.streams <= 4 ? 3 : 1}},
             ceil_div<std::int64_t>(tokens * shape.hidden * size_of(shape.dtype),
                                    PostConfig::kThreads * kWordBytes));
}

void add_finish(ops::Plan& result, const FinishConfig& finish, std::int64_t tokens) {
  // Each word that a thread holds takes registers.
  const int finishing = larger(5 - finish.words, 2);
  result.add({Mhc::kFinishKernel,
              finish,
              {.threads = FinishConfig::kThreads,
               .shared_bytes = finish.shared_bytes(),
               .resident_blocks = finishing}},
             tokens * finish.blocks());
}

}  // namespace

// The token counts are where the paths' times cross on an H100.
Mhc::Config Mhc::choose(const Problem& problem, const ops::Card& card) {
  constexpr std::int64_t kFmaTokens = 2;
  constexpr std::int64_t kSpreadTokens = 32;
  constexpr std::int64_t kFewTokens = 128;
  constexpr std::int64_t kSomeTokens = 256;
  constexpr std::int64_t kManyTokens = 1024;
  constexpr int kMostSplits = 128;
  constexpr int kLargestCluster = 16;
  const Shape& shape = problem.shape;
  if (!shape.can_be_fused()) return config_with(shape, 1, false, false, 1);
  const std::int64_t tokens = problem.batch_invariant != 0 ? INT32_MAX : problem.tokens;
  const auto apart = [&](int warps) {
    return config_with(shape, splits_for(shape, warps), false, tokens <= kFmaTokens,
                       words_for(shape, tokens > kFewTokens));
  };

  // Clusters of a power of two leave the fewest SMs over. Narrow splits start sooner, and wide ones
  // then run faster.
  const auto clustered = [&](int warps) {
    const auto splits = static_cast<int>(std::bit_ceil<unsigned>(splits_for(shape, warps)));
    return config_with(shape, splits, true, false, 1);
  };
  const auto serves = [&](const Config& config) {
    const bool fits = config.project.single == 0 || config.project.splits <= card.max_cluster;
    return fits && objection(config, card.architecture) == nullptr;
  };

  // At some hundreds of tokens, two launches beat the largest cluster if its blocks are very narrow
  // or very wide.
  if (tokens > kFewTokens && tokens <= 2 * kSomeTokens &&
      splits_for(shape, 8) > kLargestCluster / 2) {
    const int warps = splits_for(shape, kLargestCluster);
    if (warps <= (tokens <= kSomeTokens ? 6 : 5)) return apart(4);
    if (warps > 14 && warps <= kMaxWarps) return apart(8);
  }

  // Each cluster reads all of fn, at one SM group's rate. Where fn is large, a few tokens are
  // better spread wider.
  if (tokens <= kSomeTokens && splits_for(shape, 4) > 1) {
    for (const int warps : {4, 8}) {
      // Narrow blocks are sooner only while all of them run at once.
      // The largest clusters leave SMs over, and so take more tokens to pay.
      const int splits = clustered(warps).project.splits;
      const bool suits = warps == 4 ? tokens * splits <= kManyTokens
                                    : tokens > (splits == kLargestCluster ? 2 : 1) * kSpreadTokens;
      if (suits && serves(clustered(warps))) return clustered(warps);
    }
    const bool is_wide = tokens > kFewTokens && splits_for(shape, 4) > 32;
    return apart(std::clamp(splits_for(shape, kMostSplits), is_wide ? 8 : 4, 12));
  }

  // The widest blocks are slow in a small cluster (by 80% at 1151x1024).
  const ProjectConfig widest = clustered(kMaxWarps).project;
  const bool is_narrow = tokens <= kManyTokens || (widest.splits < 8 && widest.warps() > 12);
  // Without a cluster, wide splits keep the workspace small. Twelve warps fit every card.
  for (const Config& config :
       {clustered(is_narrow ? 8 : kMaxWarps), clustered(kMaxWarps), apart(kMaxWarps)}) {
    if (serves(config)) return config;
  }
  return apart(12);
}

std::vector<Mhc::Config> Mhc::candidates(const Problem& problem) {
  std::vector<Config> configs;
  if (!problem.shape.projects() || !problem.shape.can_be_fused()) return configs;
  for (int fma = 0; fma <= (problem.tokens <= 64 ? 1 : 0); ++fma) {
    for (const int splits : {1, 2, 4, 8, 16}) {
      configs.push_back(config_with(problem.shape, splits, true, fma != 0, 1));
    }
    for (const int warps : {1, 2, 4, 8, 12, 16}) {
      if (warps < 8 && problem.tokens > 512) continue;
      configs.push_back(config_with(problem.shape, splits_for(problem.shape, warps), false,
                                    fma != 0, words_for(problem.shape, problem.tokens > 128)));
    }
  }
  return configs;
}

const char* Mhc::objection(const Config& config, const jit::Architecture& architecture) {
  const ProjectConfig& project = config.project;
  if (!project.shape.can_be_fused()) return nullptr;
  if (project.single > 1 || project.fma > 1) return "single and fma must be 0 or 1";
  if (project.ahead > 8) return "ahead must be from 0 to 8";
  if (config.words < 1 || config.words > 4) return "words must be from 1 to 4";
  if (config.tile < 1) return "tile must be at least 1";
  if (project.splits < 1 || project.splits > splits_for(project.shape, 1) ||
      project.warps() > kMaxWarps) {
    return "splits must give each one from 32 to 512 columns";
  }
  if (project.single != 0 && project.splits > architecture.max_cluster) {
    return "a single launch can have no more splits than a cluster has blocks";
  }
  if (project.shared_bytes() > architecture.max_shared_bytes) {
    return "a split's part of fn would not fit in shared memory";
  }
  return nullptr;
}

ops::Plan Mhc::plan(const Problem& problem, const Config& config, const jit::Target& target) {
  const Shape& shape = problem.shape;
  ProjectConfig project = config.project;
  project.partial_sets = 2;
  if (project.shared_bytes() > target.architecture->max_shared_bytes) project.partial_sets = 1;
  ops::Plan result;
  const std::int64_t tokens = pass_tokens(problem, project);
  if (shape.kind == Kind::post || !shape.can_be_fused()) {
    if (shape.mixes()) add_post(result, shape, tokens);
    if (shape.kind != Kind::post) add_staged_launches(result, shape, tokens);
    return result;
  }
  if (!shape.projects()) {
    add_finish(result, {shape, words_for(shape, true)}, problem.tokens);
    return result;
  }
  const auto wanted = ceil_div<std::int64_t>(tokens, config.tile);
  // An SM has registers for eight warps that hold all of their fn.
  const int resident = target.sm_count * larger(8 / project.warps(), 1);
  const bool clustered = project.single != 0 && project.splits > 1;
  const std::int64_t teams =
      clustered ? wanted : smaller<std::int64_t>(wanted, larger(resident / project.splits, 1));
  const jit::Kernel projecting(
      project.single != 0 ? kSingleKernel : kProjectKernel, project,
      {project.threads(), clustered ? project.splits : 1, project.shared_bytes()});
  result.add(projecting, teams * project.splits).persistent = clustered;
  if (project.single != 0) return result;
  add_finish(result, {shape, config.words}, tokens);
  result.workspace_bytes = tokens * token_bytes(project);
  return result;
}

void Mhc::bind(ops::Call& call, const Problem& problem, const Config& config,
               const jit::Target& /*target*/, Params& params) {
  call.point_into_workspace(params.partials);
  params.splits = config.project.splits;
  params.pass_tokens = static_cast<u32>(pass_tokens(problem, config.project));
}

}  // namespace lathe::mhc
