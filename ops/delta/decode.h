// gated_delta_decode.
#pragma once

#include "delta/decode.h"
#include "ops/core/description.h"
#include "ops/delta/ring.h"

namespace lathe::delta {

// clang-format off
inline constexpr auto kDecodeFields = LATHE_FIELDS(DecodeConfig,
    fields::nested(LATHE_MEMBER(shape), kShapeFields),
    fields::derived(LATHE_MEMBER(aligned)).flag(),
    fields::knob(LATHE_MEMBER(threads)),
    fields::knob(LATHE_MEMBER(lanes)),
    fields::knob(LATHE_MEMBER(rows)),
    fields::knob(LATHE_MEMBER(prefetch)),
    record_key(LATHE_MEMBER(record)).or_none().by_default(DType::none));
// clang-format on

// In MiB, for kernels whose resident blocks hold more states than decode's usual distance.
constexpr int kFarPrefetch = 8;

// That share a row of the state. They follow from the shape alone, and decide the order of sums.
int lanes_for(const RuleShape& shape);

// Whether it replays records that fit in 128 registers beside any number of rows.
bool has_light_records(const DecodeConfig& config);

// That are to fit an SM, for a kernel that would otherwise take many more registers than decode.
int resident_blocks(const DecodeConfig& config);

struct DecodeProblem {
  ops::BatchProblem batch;
  RuleShape shape;
  DType record = DType::none;
};

struct Decode {
  using Args = lathe_gated_delta_args;
  using Problem = DecodeProblem;
  using Config = DecodeConfig;
  using Params = DecodeParams;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static constexpr auto shape_output = shape_rule_output;
  static void settle(Problem& problem);
  static std::vector<Problem> extremes(const Problem&) { return {}; }
  static Config choose(const Problem& problem, const ops::Card& card);
  static std::vector<Config> candidates(const Problem& problem);
  static const char* objection(const Config& config, const jit::Architecture& architecture);
  static ops::Plan plan(const Problem& problem, const Config& config, const jit::Target& target);
  static void bind(ops::Call&, const Problem&, const Config&, const jit::Target&, Params&) {}
  static constexpr auto launch = ops::launch_in_turn<Params>;
};

}  // namespace lathe::delta
