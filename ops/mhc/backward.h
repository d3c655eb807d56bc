// The backward passes of mHC's ops. Their variants are those of Kind.
#pragma once

#include "lathe/mhc_backward.h"
#include "mhc/backward/backward.h"
#include "ops/core/description.h"

namespace lathe::mhc {

struct BackwardProblem {
  std::int64_t tokens;
  Shape shape;
  int skipped = 0;  // a bit for each of the sums' jobs whose gradient is not wanted
};

struct Backward {
  using Args = lathe_mhc_backward_args;
  using Problem = BackwardProblem;
  using Config = BackwardConfig;
  using Params = BackwardParams;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kProductsKernel;
  static const jit::KernelTemplate kGatesKernel;
  static const jit::KernelTemplate kStreamsKernel;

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
  static void launch(Params& params, ops::Launches launches, CUstream stream);
};

}  // namespace lathe::mhc
