// causal_conv1d_backward.
#pragma once

#include "conv/backward.h"
#include "lathe/conv_backward.h"
#include "norm/sum_partials.h"
#include "ops/conv/conv.h"

namespace lathe::conv {

struct BackwardProblem {
  ops::BatchProblem batch;
  ConvShape shape;
  int frozen;  // neither parameter gets a gradient
};

// For the kernel that goes over the tokens, and the launches that add up its partial sums.
struct BackwardAndSumParams {
  BackwardParams tokens;
  norm::SumParams dweight;
  norm::SumParams dbias;
};

struct Backward {
  using Args = lathe_causal_conv1d_backward_args;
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

}  // namespace lathe::conv
