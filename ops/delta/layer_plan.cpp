#include "ops/delta/layer.h"

namespace lathe::delta {
namespace {

struct Block {
  int threads;
  int rows;
};

// From the block that suits decode up to the largest.
constexpr std::array kBlocks{Block{128, 4}, Block{256, 4}, Block{256, 8}};
constexpr std::array kReplayBlocks{Block{128, 8}, Block{128, 4}, Block{256, 8}, Block{256, 4},
                                   Block{256, 1}};

// The lanes are decode's, so that the sums are too.
LayerConfig config_with(const LayerProblem& problem, Block block, int heads) {
  const RuleShape shape = problem.shape.rule();
  return {{shape, 1, block.threads, lanes_for(shape), block.rows, 2, problem.shape.record},
          problem.options,
          heads};
}

}  // namespace

// The smallest blocks with which a cluster has the most of a key head's value heads.
LayerConfig Layer::choose(const Problem& problem, const ops::Card& card) {
  const int family = problem.shape.value_heads / problem.shape.key_heads;
  std::span<const Block> blocks = kBlocks;
  if (problem.shape.record != DType::none) blocks = kReplayBlocks;
  for (int heads = smaller(family, jit::kPortableCluster); heads > 0; --heads) {
    for (const Block block : blocks) {
      const LayerConfig config = config_with(problem, block, heads);
      if (config.cluster() <= jit::kPortableCluster &&
          objection(config, card.architecture) == nullptr)
        return config;
    }
  }
  fail(LATHE_ERROR_UNSUPPORTED, "a head of ", problem.shape.value_dim, " x ", problem.shape.key_dim,
       " is too large for one launch on ", card.architecture.name, "; use the three separate ops");
}

std::vector<LayerConfig> Layer::candidates(const Problem& problem) {
  std::vector<LayerConfig> configs;
  for (const int threads : {64, 128, 256}) {
    for (const int rows : {1, 2, 4, 8}) {
      for (int heads = 1; heads <= jit::kPortableCluster; ++heads)
        configs.push_back(config_with(problem, {threads, rows}, heads));
    }
  }
  return configs;
}

const char* Layer::objection(const Config& config, const jit::Architecture& architecture) {
  if (const char* reason = Decode::objection(config.rule, architecture)) return reason;
  if (config.heads < 1 || config.family() % config.heads != 0)
    return "heads must divide the value heads of a key head";
  if (config.cluster() > architecture.max_cluster) return "the target has no cluster of that size";
  if (config.shared_bytes() > architecture.max_shared_bytes)
    return "a round of tokens would not fit in shared memory";
  return nullptr;
}

ops::Plan Layer::plan(const Problem& problem, const Config& config, const jit::Target& /*target*/) {
  const DecodeConfig& rule = config.rule;
  // Records beside the windows and the state need all the registers that a thread can have.
  const int resident = rule.replays() ? 1 : resident_blocks(rule);
  ops::Plan result;
  result.add({kKernel,
              config,
              {.threads = rule.threads,
               .cluster = config.cluster(),
               .shared_bytes = config.shared_bytes(),
               .resident_blocks = resident}},
             problem.sequences * problem.shape.key_heads * config.cluster());
  return result;
}

}  // namespace lathe::delta
