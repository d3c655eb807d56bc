// rms_norm_backward and layer_norm_backward.
#pragma once

#include "lathe/norm.h"
#include "norm/backward.h"
#include "norm/sum_partials.h"
#include "ops/core/description.h"
#include "ops/norm/layouts.h"

namespace lathe::norm {

struct BackwardProblem {
  RowProblem rows;
  BackwardOptions options;
  DType dweight;
  DType dbias;
  int weight_heads;
};

// For the kernel that goes over the rows, and the one that adds up its partial dweight and dbias.
struct BackwardAndSumParams {
  BackwardParams rows;
  SumParams sum;
};

struct Backward {
  using Args = lathe_norm_backward_args;
  using Problem = BackwardProblem;
  using Config = BackwardConfig;
  using Params = BackwardAndSumParams;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static ops::Output shape_output(const ops::Tensors& call, const Args& args,
                                  const lathe_tensor& output);
  static void settle(Problem& problem);
  static std::vector<Problem> extremes(const Problem&) { return {}; }
  static Config choose(const Problem& problem, const ops::Card& card);
  static std::vector<Config> candidates(const Problem& problem);
  static const char* objection(const Config& config, const jit::Architecture& architecture);
  static ops::Plan plan(const Problem& problem, const Config& config, const jit::Target& target);
  static void bind(ops::Call& call, const Problem& problem, const Config& config,
                   const jit::Target& target, Params& params);
  static constexpr auto launch = ops::launch_in_turn<Params>;
};

}  // namespace lathe::norm
