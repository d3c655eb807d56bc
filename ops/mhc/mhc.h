// mhc_pre, mhc_post, mhc_fused and mhc_head. Their variants are those of Kind.
#pragma once

#include "lathe/mhc.h"
#include "mhc/staged/staged.h"
#include "ops/core/description.h"

namespace lathe::mhc {

struct MhcProblem {
  std::int64_t tokens;
  Shape shape;
  int batch_invariant;
};

struct Mhc {
  // An op with no projection, or a staged one, takes no notice of this.
  struct Config {
    ProjectConfig project;
    int tile;   // tokens that are worth another set of splits; not compiled in
    int words;  // for each thread of the second launch
  };

  using Args = lathe_mhc_args;
  using Problem = MhcProblem;
  using Params = mhc::Params;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kSingleKernel;
  static const jit::KernelTemplate kProjectKernel;
  static const jit::KernelTemplate kFinishKernel;
  static const jit::KernelTemplate kPostKernel;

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

// All of a staged op's launches after the mixing.
void add_staged_launches(ops::Plan& plan, const Shape& shape, std::int64_t tokens);

}  // namespace lathe::mhc
