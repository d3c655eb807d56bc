#include <algorithm>
#include <bit>

#include "ops/common/dtype.h"
#include "ops/delta/planner.h"

namespace lathe::delta {
namespace {

constexpr int kMaxVector = 8;

// An upper estimate, which the tests hold against ptxas's reports. Left alone, it takes twice this.
int registers_needed(const ConvConfig& config) {
  const ConvShape& shape = config.shape;
  const int inputs =
      (config.tile + shape.window()) * ceil_div(config.vector * size_of(shape.dtype), 4);
  const int for_bias = config.vector * config.tile < 64 ? 4 : 16;
  return larger(
      40 + (shape.bias == DType::none ? 0 : for_bias) + inputs + config.vector * (shape.width + 1),
      44 + 11 * config.items);
}

jit::Specialisation specialise(const jit::Kernel& kernel) {
  const auto c = kernel.config<ConvConfig>();
  const ConvShape& shape = c.shape;
  const char* op = "causal_conv1d";
  const std::string name = concat(
      op, "_c", shape.channels, "_w", shape.width, "_", ops::name_of(shape.dtype), "_w",
      ops::name_of(shape.weight), "_b", ops::name_of(shape.bias), "_s", ops::name_of(shape.state),
      shape.silu != 0 ? "_silu" : "", c.aligned != 0 ? "" : "_unaligned", "_t", c.threads, "_i",
      c.items, "_v", c.vector, "x", c.tile, "_p", c.prefetch);
  return {op, name,
          jit::Initializer()
              .add("shape", jit::Initializer()
                                .add("channels", shape.channels)
                                .add("width", shape.width)
                                .add("dtype", "DType", shape.dtype)
                                .add("weight", "DType", shape.weight)
                                .add("bias", "DType", shape.bias)
                                .add("state", "DType", shape.state)
                                .add("silu", shape.silu))
              .add("aligned", c.aligned)
              .add("threads", c.threads)
              .add("items", c.items)
              .add("vector", c.vector)
              .add("tile", c.tile)
              .add("prefetch", c.prefetch)
              .text(),
          (1 << 16) / (c.threads * round_up(registers_needed(c), 8))};
}

constexpr jit::KernelTemplate kTemplate{"delta/conv.cuh",    "delta::convolve",
                                        "delta::ConvConfig", "delta::ConvParams",
                                        sizeof(ConvParams),  specialise};

ConvConfig bare_config(const ConvProblem& problem) {
  const bool aligned = problem.aligned && problem.shape.channels % kMaxVector == 0;
  return {problem.shape, aligned, 128, 2, aligned ? 2 : 1, 8, 2};
}

// A range of the channels of all sequences together.
struct Starts {
  std::int64_t above;
  std::int64_t most;

  bool hold(std::int64_t starts) const { return starts > above && starts <= most; }
};

// With no tiles, blocks of 128 threads are up to 12% slower than others in these, on an H100. The
// second is so only where the channels are a power of two.
constexpr Starts kForWideBlocks{146 << 10, 264 << 10};
constexpr Starts kForNarrowBlocks{330 << 10, 396 << 10};

// For a batch with tiles. Both limits are in units of 1,024.
struct TiledRegime {
  std::int64_t most_elements;  // tokens times channels
  std::int64_t most_starts;
  int threads;
  int items;
  int vector_bytes;
  int tile;
};

// Fitted to the record of sweeps on an H100. Around one wave, the best tile is the one whose blocks
// just fill the card. Each range of starts spans a doubling, so that warm-up meets it.
constexpr std::int64_t kAny = std::int64_t{1} << 50;
// clang-format off
constexpr TiledRegime kTiledRegimes[]{
    {704, 64, 64, 2, 4, 8}, {704, kAny, 128, 2, 8, 8},
    {832, 48, 64, 2, 4, 8}, {832, kAny, 128, 2, 8, 8},
    {1088, 16, 64, 2, 4, 8}, {1088, 32, 128, 1, 8, 8}, {1088, 64, 128, 2, 8, 8},
    {1088, kAny, 64, 2, 8, 8},
    {1664, 4, 64, 1, 4, 8}, {1664, 16, 256, 1, 8, 8}, {1664, 64, 128, 2, 8, 8},
    {1664, 128, 64, 2, 4, 16}, {1664, kAny, 128, 4, 8, 8},
    {1920, 32, 64, 1, 8, 8}, {1920, 64, 64, 2, 8, 8}, {1920, kAny, 128, 4, 4, 16},
    {2176, 32, 64, 1, 8, 8}, {2176, kAny, 128, 4, 4, 16},
    {2560, 16, 256, 2, 4, 16}, {2560, 32, 64, 2, 8, 8}, {2560, kAny, 64, 4, 8, 8},
    {2880, kAny, 64, 4, 8, 8},
    {3520, 32, 128, 2, 4, 16}, {3520, kAny, 64, 4, 8, 16},
    {4480, 16, 128, 2, 4, 32}, {4480, kAny, 128, 4, 8, 8},
    {kAny, kAny, 64, 4, 8, 8},
};
// clang-format on

}  // namespace

// From sweeps on an H100. A tile's registers also limit how many blocks of starts fit on an SM, so
// the tile is smallest where starts are all the work.
ConvConfig choose(const ConvProblem& problem, const jit::Architecture& /*architecture*/) {
  const ConvShape& shape = problem.shape;
  const std::int64_t tokens = problem.rows * problem.tokens;
  const std::int64_t starts = problem.sequences * shape.channels;
  ConvConfig config = bare_config(problem);
  if (problem.per_token || tokens <= problem.sequences * shape.window()) {
    if (kForWideBlocks.hold(starts)) config.threads = 256;
    if (kForNarrowBlocks.hold(starts) && std::has_single_bit<unsigned>(shape.channels)) {
      config.threads = 64;
      config.items = 4;
    }
    return config;
  }
  const std::int64_t elements = tokens * shape.channels;
  const TiledRegime& regime = *std::ranges::find_if(kTiledRegimes, [&](const TiledRegime& limits) {
    return elements <= 1024 * limits.most_elements && starts <= 1024 * limits.most_starts;
  });
  config.threads = regime.threads;
  config.items = regime.items;
  config.tile = regime.tile;
  if (config.aligned != 0) config.vector = larger(regime.vector_bytes / size_of(shape.dtype), 2);
  return config;
}

std::vector<ConvProblem> ConvProblem::extremes() const {
  const auto packed = [&](std::int64_t all_tokens) {
    return ConvProblem{{sequences, 1, all_tokens, aligned}, shape, false};
  };
  std::vector<ConvProblem> problems{packed(sequences)};
  for (const TiledRegime& regime : kTiledRegimes) {
    if (regime.most_starts != kAny) continue;
    const std::int64_t most = smaller(1024 * regime.most_elements / shape.channels, kMaxTokens);
    problems.push_back(packed(larger(sequences * shape.window() + 1, most)));
  }
  return problems;
}

std::array<std::int64_t, 2> edges(const ConvProblem& problem) {
  const auto sequences = [&](const Starts& range) {
    return larger<std::int64_t>(range.most / problem.shape.channels, 1);
  };
  return {sequences(kForWideBlocks), sequences(kForNarrowBlocks)};
}

std::vector<ConvConfig> candidates(const ConvProblem& problem) {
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

const char* objection(const ConvConfig& config, const jit::Architecture& /*architecture*/) {
  constexpr int kMaxTileBytes = 256;
  if (const char* reason = objection_to_threads(config.threads)) return reason;
  if (config.items < 1 || config.items > 8) return "items must be from 1 to 8";
  if (!std::has_single_bit<unsigned>(config.vector) || config.vector > kMaxVector) {
    return "vector must be 1, 2, 4 or 8";
  }
  if (config.aligned == 0 && config.vector > 1) return "misaligned rows need vector=1";
  if (config.tile < 1 || config.tile > 32) return "tile must be from 1 to 32";
  if (config.prefetch > 16) return "prefetch may be up to 16";
  if (config.tile * config.vector * size_of(config.shape.dtype) > kMaxTileBytes) {
    return "the tile would not fit in the registers";
  }
  return nullptr;
}

std::array<ops::Knob, 5> knobs(ConvConfig& config) {
  return {{{"threads", &config.threads},
           {"items", &config.items},
           {"vector", &config.vector},
           {"tile", &config.tile},
           {"prefetch", &config.prefetch}}};
}

ops::Plan plan(const ConvProblem& problem, const ConvConfig& config,
               const jit::Target& /*target*/) {
  const std::int64_t tiles =
      problem.tiled() ? problem.rows * ceil_div<std::int64_t>(problem.tokens, config.tile) : 0;
  ops::Plan result;
  result.add({kTemplate, config, config.threads, 1, 0},
             problem.sequences * config.blocks_per_start() + tiles * config.blocks_per_tile());
  return result;
}

}  // namespace lathe::delta
