#include "ops/delta/layer.h"

namespace lathe::delta {
namespace {

struct Block {
  int threads;
  int rows;
};

// Each list begins with the best block, for rows of 128 in fp32. The others are for shapes or cards
// that it does not fit.
constexpr std::array kSpreadBlocks{Block{256, 4}, Block{256, 8}, Block{256, 2}, Block{256, 1}};
constexpr std::array kHeadBlocks{Block{256, 8}, Block{256, 4}, Block{256, 2}, Block{256, 1}};
constexpr std::array kStreamingBlocks{Block{128, 8}, Block{256, 8}, Block{128, 4}, Block{256, 4},
                                      Block{256, 1}};

// The lanes are decode's, so that the sums are too.
LayerConfig config_with(const LayerProblem& problem, Block block, int heads, bool streams) {
  const RuleShape shape = problem.shape.rule();
  const DType record = problem.shape.record;
  const int prefetch = streams || record != DType::none ? kFarPrefetch : 2;
  return {{shape, 1, block.threads, lanes_for(shape), block.rows, prefetch, record},
          problem.options,
          heads,
          streams};
}

}  // namespace

// Few heads get an SM or two each. With more, the state's bytes bound the time, and blocks that
// hold many rows for each thread keep the most of them on their way. Either way, a cluster takes
// as many of a key head's value heads as it can.
LayerConfig Layer::choose(const Problem& problem, const ops::Card& card) {
  constexpr std::int64_t kSpreadHeads = 64;
  constexpr std::int64_t kFewHeads = 128;
  const int family = problem.shape.value_heads / problem.shape.key_heads;
  const std::int64_t all_heads = problem.batch.sequences * problem.shape.value_heads;
  // Records take the registers that an early state would need.
  const bool streams = all_heads > kFewHeads && problem.shape.record == DType::none;
  std::span<const Block> blocks = all_heads <= kSpreadHeads ? kSpreadBlocks : kHeadBlocks;
  if (streams) blocks = kStreamingBlocks;
  for (int heads = smaller(family, jit::kPortableCluster); heads > 0; --heads) {
    for (const Block block : blocks) {
      const LayerConfig config = config_with(problem, block, heads, streams);
      if (config.cluster() <= jit::kPortableCluster &&
          objection(config, card.architecture) == nullptr)
        return config;
    }
  }
  fail(LATHE_ERROR_UNSUPPORTED, "a head of ", problem.shape.value_dim, " x ", problem.shape.key_dim,
       " is too large for one launch on ", card.architecture.name, "; use the three separate ops");
}

// The prompts' kernels follow the tokens too.
std::vector<LayerProblem> Layer::extremes(const Problem& problem) {
  std::vector<Problem> problems;
  if (problem.prompts == 0) return problems;
  std::vector<std::int64_t> counts = telling_sequence_counts(problem.chunks());
  counts.push_back(problem.batch.sequences);
  for (const std::int64_t sequences : counts) {
    for (std::int64_t tokens = 1; tokens < 2 * problem.most_tokens; tokens *= 2) {
      Problem& added = problems.emplace_back(problem);
      added.batch = problem.batch.packed(sequences, smaller(tokens, problem.most_tokens));
      added.only_prompts = sequences != problem.batch.sequences;
    }
  }
  return problems;
}

std::vector<LayerConfig> Layer::candidates(const Problem& problem) {
  std::vector<LayerConfig> configs;
  for (const int threads : {64, 128, 256}) {
    for (const int rows : {1, 2, 4, 8}) {
      for (int heads = 1; heads <= jit::kPortableCluster; ++heads) {
        for (const bool streams : {false, true})
          configs.push_back(config_with(problem, {threads, rows}, heads, streams));
      }
    }
  }
  return configs;
}

const char* Layer::objection(const Config& config, const jit::Architecture& architecture) {
  if (const char* reason = Decode::objection(config.rule, architecture)) return reason;
  if (config.early > 1) return "early must be 0 or 1";
  if (config.heads < 1 || config.family() % config.heads != 0)
    return "heads must divide the value heads of a key head";
  if (config.cluster() > architecture.max_cluster) return "the target has no cluster of that size";
  if (config.shared_bytes() > architecture.max_shared_bytes)
    return "a round of tokens would not fit in shared memory";
  return nullptr;
}

ops::Plan Layer::plan(const Problem& problem, const Config& config, const jit::Target& target) {
  const DecodeConfig& rule = config.rule;
  // Records beside the windows and the state may need all the registers that a thread can have.
  const bool is_light = has_light_records(rule) && config.early == 0 && rule.threads == 256;
  const int resident = rule.replays() && !is_light ? 1 : resident_blocks(rule);
  ops::Plan result = problem.prompts != 0 ? plan_prompts(problem, target) : ops::Plan();
  if (problem.only_prompts != 0) return result;
  result.add({kKernel,
              config,
              {.threads = rule.threads,
               .cluster = config.cluster(),
               .shared_bytes = config.shared_bytes(),
               .resident_blocks = resident}},
             problem.batch.sequences * problem.shape.key_heads * config.cluster());
  return result;
}

void Layer::bind(ops::Call& call, const Problem& problem, const Config& /*config*/,
                 const jit::Target& target, Params& params) {
  if (problem.prompts != 0) bind_prompts(call, problem, target, params);
}

}  // namespace lathe::delta
