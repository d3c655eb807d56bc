// rms_norm and layer_norm.
#pragma once

#include "lathe/norm.h"
#include "norm/forward.h"
#include "ops/core/description.h"
#include "ops/norm/layouts.h"

namespace lathe::norm {

struct ForwardProblem {
  RowProblem rows;
  ForwardOptions options;
};

struct Forward {
  using Args = lathe_norm_args;
  using Problem = ForwardProblem;
  using Config = ForwardConfig;
  using Params = ForwardParams;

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
