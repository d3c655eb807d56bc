#include <bit>

#include "ops/delta/decode.h"

namespace lathe::delta {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kMaxPrefetch = 16;
constexpr int kMaxRecordQuads = 4;
constexpr std::int64_t kFillingThreads = 24 << 10;

DecodeConfig bare_config(const DecodeProblem& problem) {
  const bool aligned = problem.batch.aligned != 0 && problem.shape.key_dim % (kWordBytes / 2) == 0;
  return {.shape = problem.shape,
          .aligned = aligned,
          .threads = 128,
          .lanes = 1,
          .rows = 1,
          .prefetch = 2,
          .record = problem.record};
}

// Finding and fetching records costs a thread the same for any number of rows. So it takes as many
// as fit, while `threads`, which would have one each, still fill the chip.
DecodeConfig for_replay(DecodeConfig config, std::int64_t threads, const ops::Card& card) {
  if (config.record_key_quads() > kMaxRecordQuads) config.threads = kMaxThreads;
  config.prefetch = kFarPrefetch;
  DecodeConfig next = config;
  while (true) {
    next.rows *= 2;
    if (threads < next.rows * kFillingThreads || config.shape.value_dim % next.block_rows() != 0 ||
        Decode::objection(next, card.architecture) != nullptr)
      return config;
    config = next;
  }
}

}  // namespace

int lanes_for(const RuleShape& shape) {
  DecodeConfig config = bare_config({{}, shape});
  while (config.lanes < kWarpSize && config.pieces() > 2) config.lanes *= 2;
  return config.lanes;
}

bool has_light_records(const DecodeConfig& config) {
  return config.record == DType::f32 && config.shape.channel_decay == 0 && config.elements() <= 8 &&
         config.record_key_quads() + config.record_row_quads() <= 6;
}

int resident_blocks(const DecodeConfig& config) {
  constexpr int kLightThreads = 512;  // of 128 registers
  constexpr int kHeavyThreads = 384;  // of 168
  const bool is_light = config.rows * config.elements() <= 32 || has_light_records(config);
  return (is_light ? kLightThreads : kHeavyThreads) / config.threads;
}

// From sweeps on an H100: a thread does best with two words of each of four rows, once the chip is
// full. The lanes follow from the shape alone, so a sequence's bits do not depend on its batch.
DecodeConfig Decode::choose(const Problem& problem, const ops::Card& card) {
  // With four rows each, these many make just over two blocks for each SM.
  constexpr std::int64_t kUnevenFrom = 128 << 10;
  constexpr std::int64_t kUnevenUpTo = 208 << 10;
  const RuleShape& shape = problem.shape;
  DecodeConfig config = bare_config(problem);
  config.lanes = lanes_for(shape);
  const std::int64_t threads =
      problem.batch.sequences * shape.heads() * shape.value_dim * config.lanes;
  if (config.replays()) return for_replay(config, threads, card);
  const int most_rows = config.aligned != 0 ? 4 : 1;
  while (config.rows < most_rows && threads >= 2 * config.rows * kFillingThreads &&
         shape.value_dim % (2 * config.block_rows()) == 0) {
    config.rows *= 2;
  }
  // Smaller blocks even the load out.
  if (config.rows == 4 && threads > kUnevenFrom && threads <= kUnevenUpTo) config.rows = 2;
  // With the fewest states, a launch is most of the time, and half as many threads start sooner.
  if (config.rows == 1 && most_rows > 1) {
    config.threads /= 2;
    config.rows = 2;
  }
  return config;
}

std::vector<DecodeConfig> Decode::candidates(const Problem& problem) {
  std::vector<DecodeConfig> configs;
  DecodeConfig config = bare_config(problem);
  for (config.lanes = 1; config.lanes <= kWarpSize; config.lanes *= 2) {
    if (config.lanes * config.piece_elements() >= 2 * problem.shape.key_dim && config.lanes > 1)
      break;
    for (config.threads = 64; config.threads <= kMaxThreads; config.threads *= 2) {
      for (config.rows = 1; config.rows <= 8; config.rows *= 2) {
        if (config.block_rows() < 2 * problem.shape.value_dim) configs.push_back(config);
      }
    }
  }
  return configs;
}

const char* Decode::objection(const Config& config, const jit::Architecture& architecture) {
  if (config.threads < kWarpSize || config.threads > kMaxThreads || config.threads % kWarpSize != 0)
    return "threads must be a multiple of 32 up to 256";
  if (!std::has_single_bit<unsigned>(config.lanes) || config.lanes > kWarpSize) {
    return "lanes must be a power of two up to 32";
  }
  if (config.rows < 1) return "rows must be at least 1";
  if (config.prefetch > kMaxPrefetch) return "prefetch may be up to 16";
  if (config.elements() > 16 || config.rows * config.elements() > (config.aligned != 0 ? 64 : 16)) {
    return "the state would not fit in the registers";
  }
  if (config.replays() && config.block_rows() % 4 != 0)
    return "replay needs a block's rows in fours";
  if (config.replays() &&
      larger(config.record_key_quads(), config.record_row_quads()) > kMaxRecordQuads)
    return "the records would not fit in the registers";
  if (config.shared_bytes() > architecture.max_shared_bytes)
    return "a round of tokens would not fit in shared memory";
  return nullptr;
}

ops::Plan Decode::plan(const Problem& problem, const Config& config,
                       const jit::Target& /*target*/) {
  ops::Plan result;
  result.add({kKernel,
              config,
              {.threads = config.threads,
               .shared_bytes = config.shared_bytes(),
               .resident_blocks = config.replays() ? resident_blocks(config) : 1}},
             problem.batch.sequences * config.blocks_per_sequence());
  return result;
}

}  // namespace lathe::delta
