// gated_delta_backward.
#pragma once

#include "delta/backward/backward.h"
#include "lathe/delta_backward.h"
#include "norm/sum_partials.h"
#include "ops/core/description.h"
#include "ops/delta/chunks.h"

namespace lathe::delta {

struct BackwardProblem {
  ops::BatchProblem batch;
  RuleShape shape;
  int batch_invariant;
  int is_call = 0;      // and not a manifest's, which has any number of sequences
  int skips_rates = 0;  // A_log gets no gradient
  int skips_biases = 0;

  ChunkProblem chunks() const { return {batch, shape, batch_invariant == 0, true}; }
};

struct BackwardAndSumParams {
  BackwardParams chunks;
  norm::SumParams rates;
  norm::SumParams biases;
};

struct Backward {
  using Args = lathe_gated_delta_backward_args;
  using Problem = BackwardProblem;
  using Config = ChunkKnobs;
  using Params = BackwardAndSumParams;

  static const ops::Tables kTables;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static ops::Output shape_output(const ops::Tensors& call, const Args& args,
                                  const lathe_tensor& output);
  static void settle(Problem& problem);
  static std::vector<Problem> extremes(const Problem& problem);
  static Config choose(const Problem& problem, const ops::Card& card);
  static std::vector<Config> candidates(const Problem& problem);
  static const char* objection(const Config& config, const jit::Architecture& architecture);
  static ops::Plan plan(const Problem& problem, const Config& config, const jit::Target& target);
  static void bind(ops::Call& call, const Problem& problem, const Config& config,
                   const jit::Target& target, Params& params);
  static void launch(Params& params, ops::Launches launches, CUstream stream);
};

}  // namespace lathe::delta
