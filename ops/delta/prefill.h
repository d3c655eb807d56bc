// gated_delta_prefill.
#pragma once

#include "ops/core/description.h"
#include "ops/delta/chunks.h"

namespace lathe::delta {

struct PrefillProblem {
  ops::BatchProblem batch;
  RuleShape shape;
  int batch_invariant;

  ChunkProblem chunks() const { return {batch, shape, batch_invariant == 0, false}; }
};

struct Prefill {
  using Args = lathe_gated_delta_args;
  using Problem = PrefillProblem;
  using Config = ChunkKnobs;
  using Params = PrefillParams;

  static const ops::Tables kTables;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static constexpr auto shape_output = shape_rule_output;
  static void settle(Problem& problem);
  static std::vector<Problem> extremes(const Problem& problem);
  static Config choose(const Problem& problem, const ops::Card& card);
  static std::vector<Config> candidates(const Problem& problem);
  static constexpr auto objection = objection_to;
  static ops::Plan plan(const Problem& problem, const Config& config, const jit::Target& target);
  static void bind(ops::Call& call, const Problem& problem, const Config& config,
                   const jit::Target& target, Params& params);
  static void launch(Params& params, ops::Launches launches, CUstream stream);
};

}  // namespace lathe::delta
