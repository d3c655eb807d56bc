#include <bit>

#include "ops/common/dtype.h"
#include "ops/delta/planner.h"

namespace lathe::delta {
namespace {

constexpr int kMaxPrefetch = 16;

jit::Specialisation specialise(const jit::Kernel& kernel) {
  const auto c = kernel.config<DecodeConfig>();
  const char* op = "gated_delta_decode";
  return {op,
          concat(op, shape_name(c.shape), c.aligned != 0 ? "" : "_unaligned", "_t", c.threads, "_l",
                 c.lanes, "_r", c.rows, "_p", c.prefetch),
          jit::Initializer()
              .add("shape", initializer_of(c.shape))
              .add("aligned", c.aligned)
              .add("threads", c.threads)
              .add("lanes", c.lanes)
              .add("rows", c.rows)
              .add("prefetch", c.prefetch)
              .text()};
}

constexpr jit::KernelTemplate kTemplate{"delta/decode.cuh",    "delta::decode",
                                        "delta::DecodeConfig", "delta::RuleParams",
                                        sizeof(RuleParams),    specialise};

DecodeConfig bare_config(const DecodeProblem& problem) {
  const bool aligned = problem.aligned && problem.shape.key_dim % (kWordBytes / 2) == 0;
  return {problem.shape, aligned, 128, 1, 1, 2};
}

}  // namespace

std::string shape_name(const RuleShape& shape) {
  return concat("_h", shape.query_heads, "x", shape.key_heads, "x", shape.value_heads, "_k",
                shape.key_dim, "_v", shape.value_dim, "_", ops::name_of(shape.dtype), "_s",
                ops::name_of(shape.state));
}

jit::Initializer initializer_of(const RuleShape& shape) {
  return jit::Initializer()
      .add("query_heads", shape.query_heads)
      .add("key_heads", shape.key_heads)
      .add("value_heads", shape.value_heads)
      .add("key_dim", shape.key_dim)
      .add("value_dim", shape.value_dim)
      .add("dtype", "DType", shape.dtype)
      .add("state", "DType", shape.state);
}

// From sweeps on an H100: a thread does best with two words of each of four rows, once the chip is
// full. The lanes follow from the shape alone, so a sequence's bits do not depend on its batch.
DecodeConfig choose(const DecodeProblem& problem, const jit::Architecture& /*architecture*/) {
  constexpr std::int64_t kFillingThreads = 3 << 13;
  const RuleShape& shape = problem.shape;
  DecodeConfig config = bare_config(problem);
  while (config.lanes < kWarpSize && config.pieces() > 2) config.lanes *= 2;
  const int most_rows = config.aligned != 0 ? 4 : 1;
  const std::int64_t threads = problem.sequences * shape.heads() * shape.value_dim * config.lanes;
  while (config.rows < most_rows && threads >= 2 * config.rows * kFillingThreads &&
         shape.value_dim % (2 * config.block_rows()) == 0) {
    config.rows *= 2;
  }
  // Just past two blocks for each SM, smaller blocks even the load out.
  if (config.rows == 4 && threads > 128 << 10 && threads <= 208 << 10) config.rows = 2;
  // With the fewest states, a launch is most of the time, and half as many threads start sooner.
  if (config.rows == 1 && most_rows > 1) {
    config.threads /= 2;
    config.rows = 2;
  }
  return config;
}

std::vector<DecodeConfig> candidates(const DecodeProblem& problem) {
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

const char* objection(const DecodeConfig& config, const jit::Architecture& /*architecture*/) {
  if (const char* reason = objection_to_threads(config.threads)) return reason;
  if (!std::has_single_bit<unsigned>(config.lanes) || config.lanes > kWarpSize) {
    return "lanes must be a power of two up to 32";
  }
  if (config.rows < 1) return "rows must be at least 1";
  if (config.prefetch > kMaxPrefetch) return "prefetch may be up to 16";
  if (config.elements() > 16 || config.rows * config.elements() > (config.aligned != 0 ? 64 : 16)) {
    return "the state would not fit in the registers";
  }
  return nullptr;
}

std::array<ops::Knob, 4> knobs(DecodeConfig& config) {
  return {{{"threads", &config.threads},
           {"lanes", &config.lanes},
           {"rows", &config.rows},
           {"prefetch", &config.prefetch}}};
}

ops::Plan plan(const DecodeProblem& problem, const DecodeConfig& config,
               const jit::Target& /*target*/) {
  ops::Plan result;
  result.add({kTemplate, config, config.threads, 1, config.shared_bytes()},
             problem.sequences * config.blocks_per_sequence());
  return result;
}

}  // namespace lathe::delta
