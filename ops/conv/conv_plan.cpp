#include <bit>

#include "ops/conv/conv.h"

namespace lathe::conv {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kMaxVector = 8;

// An upper estimate, which the tests hold against ptxas's reports. Left alone, it takes twice this.
int registers_needed(const ConvConfig& config) {
  const ConvShape& shape = config.shape;
  const int for_starts = 44 + (2 * larger(shape.width, 4) + 3) * config.items;
  if (shape.channels_first != 0) {
    const int for_channel = ConvConfig::kRun * size_of(shape.dtype) / 2 + shape.width + 3;
    return larger(20 + config.vector * for_channel, for_starts + 4 * config.items);
  }
  const int inputs =
      (config.tile + shape.window()) * ceil_div(config.vector * size_of(shape.dtype), 4);
  const int for_bias = config.vector * config.tile < 64 ? 4 : 16;
  return larger(
      40 + (shape.bias == DType::none ? 0 : for_bias) + inputs + config.vector * (shape.width + 1),
      for_starts);
}

ConvConfig bare_config(const ConvProblem& problem) {
  const bool aligned = problem.batch.aligned != 0 && problem.shape.channels_first == 0 &&
                       problem.shape.channels % kMaxVector == 0;
  return {.shape = problem.shape,
          .aligned = aligned,
          .threads = 128,
          .items = 2,
          .vector = aligned ? 2 : 1,
          .tile = 8,
          .prefetch = 2};
}

std::int64_t blocks_past_starts(const ConvProblem& problem, const ConvConfig& config) {
  const ops::BatchProblem& batch = problem.batch;
  if (!problem.tiled()) return 0;
  if (problem.shape.channels_first == 0)
    return batch.rows * ceil_div<std::int64_t>(batch.tokens, config.tile) *
           config.blocks_per_tile();
  const std::int64_t runs = batch.rows * ConvConfig::runs(static_cast<int>(batch.tokens));
  return ceil_div<std::int64_t>(runs * config.channel_groups(), config.threads);
}

// In elements of x. Up to here, the blocks of tiles fit on an H100 in about one wave.
constexpr std::int64_t kOneWave = 2 << 20;
constexpr int kLongTileBytes = 8;  // of each token, for one thread

}  // namespace

// A tile's registers also limit how many blocks of starts fit on an SM, so the tile is smallest
// where starts are all the work.
ConvConfig Conv::choose(const Problem& problem, const ops::Card& /*card*/) {
  const ConvShape& shape = problem.shape;
  const std::int64_t tokens = problem.batch.all_tokens();
  ConvConfig config = bare_config(problem);
  if (problem.per_token != 0 || tokens <= problem.batch.sequences * shape.window()) return config;
  if (shape.channels_first != 0) {
    config.vector = kLongTileBytes / size_of(shape.dtype);
    return config;
  }
  config.threads = 64;
  if (tokens * shape.channels > kOneWave) {
    config.items = 4;
    if (config.aligned != 0) config.vector = kLongTileBytes / size_of(shape.dtype);
  }
  return config;
}

// With one token in each sequence, with the fewest that need tiles, and with the most.
std::vector<ConvProblem> Conv::extremes(const Problem& problem) {
  const std::int64_t sequences = problem.batch.sequences;
  const auto with = [&](std::int64_t tokens) {
    return Problem{problem.batch.packed(sequences, tokens), problem.shape, 0};
  };
  return {with(sequences), with(sequences * problem.shape.window() + 1), with(ops::kMaxTokens)};
}

std::vector<ConvConfig> Conv::candidates(const Problem& problem) {
  std::vector<ConvConfig> configs;
  ConvConfig config = bare_config(problem);
  for (config.threads = 64; config.threads <= kMaxThreads; config.threads *= 2) {
    for (config.items = 1; config.items <= 4; config.items *= 2) {
      if (!problem.tiled()) {
        configs.push_back(config);
        continue;
      }
      for (config.vector = config.aligned != 0 ? 2 : 1; config.vector <= kMaxVector;
           config.vector *= 2) {
        for (config.tile = 8; config.tile <= 32; config.tile *= 2) configs.push_back(config);
      }
    }
  }
  return configs;
}

const char* Conv::objection(const Config& config, const jit::Architecture& /*architecture*/) {
  constexpr int kMaxTileBytes = 256;
  if (config.threads < kWarpSize || config.threads > kMaxThreads || config.threads % kWarpSize != 0)
    return "threads must be a multiple of 32 up to 256";
  if (config.items < 1 || config.items > 8) return "items must be from 1 to 8";
  if (!std::has_single_bit<unsigned>(config.vector) || config.vector > kMaxVector) {
    return "vector must be 1, 2, 4 or 8";
  }
  if (config.shape.channels_first != 0) {
    if (config.tile != ConvConfig::kRun || config.vector > kMaxVector / 2)
      return "with channels first, tile must be 8, and vector up to 4";
  } else if (config.aligned == 0 && config.vector > 1) {
    return "misaligned rows need vector=1";
  }
  if (config.tile < 1 || config.tile > 32) return "tile must be from 1 to 32";
  if (config.prefetch > 16) return "prefetch may be up to 16";
  if (config.tile * config.vector * size_of(config.shape.dtype) > kMaxTileBytes) {
    return "the tile would not fit in the registers";
  }
  return nullptr;
}

ops::Plan Conv::plan(const Problem& problem, const Config& config, const jit::Target& /*target*/) {
  constexpr int kRegistersPerSm = 1 << 16;
  const ops::BatchProblem& batch = problem.batch;
  const int resident = kRegistersPerSm / (config.threads * round_up(registers_needed(config), 8));
  ops::Plan result;
  result.add({kKernel, config, {.threads = config.threads, .resident_blocks = resident}},
             batch.sequences * config.blocks_per_start() + blocks_past_starts(problem, config));
  return result;
}

}  // namespace lathe::conv
