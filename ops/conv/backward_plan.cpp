#include <bit>

#include "ops/conv/backward.h"
#include "ops/norm/partial_sums.h"

namespace lathe::conv {
namespace {

constexpr int kSmThreads = 384;  // of 168 registers
constexpr int kMostTaps = 16;    // a thread holds five numbers for each

BackwardConfig config_with(const BackwardProblem& problem, int threads, int vector, int ahead) {
  const bool aligned = problem.batch.aligned != 0 && problem.shape.channels % (kWordBytes / 2) == 0;
  return {problem.shape, aligned, threads, vector, ahead};
}

struct Parts {
  std::int64_t count;
  std::int64_t tokens;
};

// One wave of blocks, unless parts would be so short that their overlap counts.
Parts cut_into_parts(const BackwardProblem& problem, const BackwardConfig& config,
                     const jit::Target& target) {
  constexpr std::int64_t kLeastTokens = 16;
  const std::int64_t room =
      larger(target.sm_count * (kSmThreads / config.threads) / config.blocks_per_part(), 1);
  const std::int64_t count = smaller(room, ceil_div(problem.batch.tokens, kLeastTokens));
  return {count, ceil_div(problem.batch.tokens, count)};
}

std::int64_t partial_bytes(const Parts& parts, int row) {
  return parts.count * row * size_of(DType::f32);
}

norm::PartialSums sums_of(const Parts& parts, DType gradient, int row) {
  return {{DType::f32, gradient, DType::none}, row * size_of(DType::f32) / kWordBytes, parts.count};
}

}  // namespace

BackwardConfig Backward::choose(const Problem& problem, const ops::Card& /*card*/) {
  BackwardConfig config = config_with(problem, 128, 1, 8);
  if (config.aligned == 0) return config;
  config.vector = smaller(8 / size_of(problem.shape.dtype), problem.shape.width <= 4 ? 4 : 2);
  return config;
}

std::vector<BackwardConfig> Backward::candidates(const Problem& problem) {
  std::vector<BackwardConfig> configs;
  for (const int threads : {64, 128, 192}) {
    for (const int vector : {1, 2, 4}) {
      for (const int ahead : {4, 8})
        configs.push_back(config_with(problem, threads, vector, ahead));
    }
  }
  return configs;
}

const char* Backward::objection(const Config& config, const jit::Architecture& /*architecture*/) {
  if (config.threads < kWarpSize || config.threads > kSmThreads || config.threads % kWarpSize != 0)
    return "threads must be a multiple of 32 up to 384";
  if (!std::has_single_bit<unsigned>(config.vector) ||
      config.vector > kMostTaps / config.shape.width)
    return "vector must be a power of two, and times the width at most 16";
  if (config.ahead < 1 || config.ahead > 8) return "ahead must be from 1 to 8";
  return nullptr;
}

ops::Plan Backward::plan(const Problem& problem, const Config& config, const jit::Target& target) {
  const Parts parts = cut_into_parts(problem, config, target);
  ops::Plan result;
  result.add({kKernel,
              config,
              {.threads = config.threads, .resident_blocks = kSmThreads / config.threads}},
             parts.count * config.blocks_per_part());
  const auto add_up = [&](DType dtype, int row, std::size_t params_offset) {
    if (problem.frozen != 0 || dtype == DType::none) return;
    sums_of(parts, dtype, row).add_launch(result, target, params_offset);
    result.workspace_bytes += partial_bytes(parts, row);
  };
  add_up(problem.shape.weight, config.weight_row(), offsetof(Params, dweight));
  add_up(problem.shape.bias, config.bias_row(), offsetof(Params, dbias));
  return result;
}

void Backward::bind(ops::Call& call, const Problem& problem, const Config& config,
                    const jit::Target& target, Params& params) {
  const Parts parts = cut_into_parts(problem, config, target);
  const ConvShape& shape = problem.shape;
  params.tokens.part_tokens = static_cast<int>(parts.tokens);
  if (problem.frozen != 0) return;
  const auto bind_sums = [&](norm::SumParams& sums, float*& partials, DType dtype, int columns,
                             int row, std::int64_t offset) {
    sums_of(parts, dtype, row).bind(sums, target, columns, row);
    call.point_into_workspace(sums.partials, offset);
    call.point_into_workspace(partials, offset);
  };
  bind_sums(params.dweight, params.tokens.partial_dweight, shape.weight,
            shape.channels * shape.width, config.weight_row(), 0);
  if (shape.bias != DType::none) {
    bind_sums(params.dbias, params.tokens.partial_dbias, shape.bias, shape.channels,
              config.bias_row(), partial_bytes(parts, config.weight_row()));
  }
}

}  // namespace lathe::conv
