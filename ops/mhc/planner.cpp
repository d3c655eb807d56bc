#include "ops/mhc/planner.h"

#include <bit>

#include "ops/common/dtype.h"

namespace lathe::mhc {
namespace {

std::string name_of(const Shape& shape) {
  return concat(name_of(shape.kind), "_", ops::name_of(shape.dtype), "_h", shape.hidden, "_n",
                shape.streams);
}

jit::Initializer initializer_of(const Shape& shape) {
  return jit::Initializer().add("shape", jit::Initializer()
                                             .add("kind", "mhc::Kind", shape.kind)
                                             .add("hidden", shape.hidden)
                                             .add("streams", shape.streams)
                                             .add("dtype", "DType", shape.dtype));
}

jit::Specialisation specialise_project(const jit::Kernel& kernel) {
  const auto c = kernel.config<ProjectConfig>();
  return {name_of(c.shape.kind),
          concat(name_of(c.shape), c.single != 0 ? "_single" : "_project",
                 c.fma != 0 ? "_fma" : "_mma", "_s", c.splits, "_a", c.ahead),
          initializer_of(c.shape)
              .add("splits", c.splits)
              .add("single", c.single)
              .add("fma", c.fma)
              .add("ahead", c.ahead)
              .add("partial_sets", c.partial_sets)
              .text()};
}

jit::Specialisation specialise_finish(const jit::Kernel& kernel) {
  const auto [shape, words] = kernel.config<FinishConfig>();
  return {name_of(shape.kind), concat(name_of(shape), "_finish_w", words),
          initializer_of(shape).add("words", words).text(),
          words == 1   ? 4
          : words == 2 ? 3
                       : 2};
}

jit::Specialisation specialise_post(const jit::Kernel& kernel) {
  const Shape shape = kernel.config<PostConfig>().shape;
  return {name_of(shape.kind), name_of(shape), initializer_of(shape).text(), 3};
}

constexpr jit::KernelTemplate kSingle{"mhc/single.cuh", "mhc::single",  "mhc::ProjectConfig",
                                      "mhc::Params",    sizeof(Params), specialise_project};
constexpr jit::KernelTemplate kProject{"mhc/project.cuh", "mhc::project", "mhc::ProjectConfig",
                                       "mhc::Params",     sizeof(Params), specialise_project};
constexpr jit::KernelTemplate kFinish{"mhc/finish.cuh", "mhc::finish",  "mhc::FinishConfig",
                                      "mhc::Params",    sizeof(Params), specialise_finish};
constexpr jit::KernelTemplate kPost{"mhc/post.cuh", "mhc::post",    "mhc::PostConfig",
                                    "mhc::Params",  sizeof(Params), specialise_post};

// The fewest splits that give a block no more than `warps`.
int splits_for(const Shape& shape, int warps) {
  return ceil_div(shape.hidden, warps * kWarpColumns);
}

std::int64_t token_bytes(const ProjectConfig& config) {
  return std::int64_t{config.splits} * config.shape.sum_words() * kWordBytes;
}

// Two launches go over the tokens in passes, where their workspace would otherwise be more than 5%
// of the residual and 4 MB.
std::int64_t pass_tokens(const Problem& problem, const ProjectConfig& config) {
  const std::int64_t most =
      problem.tokens * problem.shape.streams * problem.shape.hidden / 10 + 4000000;
  return config.single != 0 ? problem.tokens : smaller(problem.tokens, most / token_bytes(config));
}

// With many tokens, the second launch gives each as few blocks as it can.
int words_for(const Shape& shape, bool many) {
  return many ? smaller(FinishConfig{shape, 1}.blocks(), 4) : 1;
}

}  // namespace

// The token counts are where the paths' times cross on an H100.
Choice choose(const Problem& problem, const jit::Architecture& architecture) {
  constexpr std::int64_t kFmaTokens = 2;
  constexpr std::int64_t kSpreadTokens = 32;
  constexpr std::int64_t kFewTokens = 128;
  constexpr std::int64_t kSomeTokens = 256;
  constexpr std::int64_t kManyTokens = 1024;
  constexpr int kMostSplits = 128;
  constexpr int kLargestCluster = 16;
  const Shape& shape = problem.shape;
  const std::int64_t tokens = problem.batch_invariant ? Problem::kMaxCount : problem.tokens;
  const auto apart = [&](int warps) {
    return Choice{{shape, splits_for(shape, warps), 0, tokens <= kFmaTokens, 1, 1},
                  kTile,
                  words_for(shape, tokens > kFewTokens)};
  };

  // Clusters of a power of two leave the fewest SMs over. Narrow splits start sooner, and wide ones
  // then run faster.
  const auto clustered = [&](int warps) {
    const auto splits = static_cast<int>(std::bit_ceil<unsigned>(splits_for(shape, warps)));
    return Choice{{shape, splits, 1, 0, 1, 1}, kTile, 1};
  };
  const auto serves = [&](const Choice& choice) {
    const ProjectConfig& config = choice.project;
    const bool is_portable = config.single == 0 || config.splits <= jit::kPortableCluster;
    return (is_portable || !problem.portable) && objection(choice, architecture) == nullptr;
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
      const bool suits =
          warps == 4 ? tokens * clustered(4).project.splits <= kManyTokens : tokens > kSpreadTokens;
      if (suits && serves(clustered(warps))) return clustered(warps);
    }
    const bool is_wide = tokens > kFewTokens && splits_for(shape, 4) > 32;
    return apart(std::clamp(splits_for(shape, kMostSplits), is_wide ? 8 : 4, 12));
  }

  // The widest blocks are slow in a small cluster (by 80% at 1151x1024).
  const ProjectConfig widest = clustered(kMaxWarps).project;
  const bool is_narrow = tokens <= kManyTokens || (widest.splits < 8 && widest.warps() > 12);
  // Without a cluster, wide splits keep the workspace small. Twelve warps fit every card.
  for (const Choice& choice :
       {clustered(is_narrow ? 8 : kMaxWarps), clustered(kMaxWarps), apart(kMaxWarps)}) {
    if (serves(choice)) return choice;
  }
  return apart(12);
}

std::vector<Choice> candidates(const Problem& problem) {
  std::vector<Choice> choices;
  if (problem.shape.kind == Kind::post) return choices;
  for (int fma = 0; fma <= (problem.tokens <= 64 ? 1 : 0); ++fma) {
    for (const int splits : {1, 2, 4, 8, 16}) {
      choices.push_back({{problem.shape, splits, 1, fma, 1, 1}, kTile, 1});
    }
    for (const int warps : {1, 2, 4, 8, 12, 16}) {
      if (warps < 8 && problem.tokens > 512) continue;
      choices.push_back({{problem.shape, splits_for(problem.shape, warps), 0, fma, 1, 1},
                         kTile,
                         words_for(problem.shape, problem.tokens > 128)});
    }
  }
  return choices;
}

const char* objection(const Choice& choice, const jit::Architecture& architecture) {
  const ProjectConfig& config = choice.project;
  if (config.single > 1 || config.fma > 1) return "single and fma must be 0 or 1";
  if (config.ahead > 8) return "ahead must be from 0 to 8";
  if (choice.words < 1 || choice.words > 4) return "words must be from 1 to 4";
  if (choice.tile < 1) return "tile must be at least 1";
  if (config.splits < 1 || config.splits > splits_for(config.shape, 1) ||
      config.warps() > kMaxWarps) {
    return "splits must give each one from 32 to 512 columns";
  }
  if (config.single != 0 && config.splits > architecture.max_cluster) {
    return "a single launch can have no more splits than a cluster has blocks";
  }
  if (config.shared_bytes() > architecture.max_shared_bytes) {
    return "a split's part of fn would not fit in shared memory";
  }
  return nullptr;
}

std::array<ops::Knob, 6> knobs(Choice& choice) {
  return {{{"single", &choice.project.single},
           {"fma", &choice.project.fma},
           {"splits", &choice.project.splits},
           {"tile", &choice.tile},
           {"words", &choice.words},
           {"ahead", &choice.project.ahead}}};
}

ops::Plan plan(const Problem& problem, const Choice& choice, const jit::Target& target) {
  const Shape& shape = problem.shape;
  ProjectConfig config = choice.project;
  config.partial_sets = 2;
  if (config.shared_bytes() > target.architecture->max_shared_bytes) config.partial_sets = 1;
  ops::Plan result;
  if (shape.kind == Kind::post) {
    result.add(
        {kPost, PostConfig{shape}, PostConfig::kThreads, 1, 0},
        ceil_div<std::int64_t>(problem.tokens * shape.hidden, PostConfig::kThreads * kWordColumns));
    return result;
  }
  const std::int64_t tokens = pass_tokens(problem, config);
  const auto wanted = ceil_div<std::int64_t>(tokens, choice.tile);
  // An SM has registers for eight warps that hold all of their fn.
  const int resident = target.sm_count * larger(8 / config.warps(), 1);
  const bool clustered = config.single != 0 && config.splits > 1;
  const std::int64_t teams =
      clustered ? wanted : smaller<std::int64_t>(wanted, larger(resident / config.splits, 1));
  result.add({config.single != 0 ? kSingle : kProject, config, config.threads(),
              clustered ? config.splits : 1, config.shared_bytes()},
             teams * config.splits, clustered);
  if (config.single != 0) return result;
  const FinishConfig finish{shape, choice.words};
  result.add({kFinish, finish, FinishConfig::kThreads, 1, finish.shared_bytes()},
             tokens * finish.blocks());
  result.workspace_bytes = tokens * token_bytes(config);
  return result;
}

void adopt(Params& params, const Problem& problem, const Choice& choice) {
  params.splits = choice.project.splits;
  params.pass_tokens = static_cast<u32>(pass_tokens(problem, choice.project));
}

}  // namespace lathe::mhc
