// beam_reset and beam_finalize. Each has one kernel, and nothing to choose.
#pragma once

#include "lathe/beam.h"
#include "ops/beam/tables.h"
#include "ops/core/description.h"

namespace lathe::beam {

struct SlotProblem {
  std::int64_t requests;
  int results;  // that are finalized for each request
};

struct SlotPlanner {
  using Problem = SlotProblem;
  using Config = SlotConfig;

  static void settle(Problem& problem) { problem.results = larger(problem.results, 1); }
  static std::vector<Problem> extremes(const Problem&) { return {}; }
  static Config choose(const Problem&, const ops::Card&) { return {kSlotThreads}; }
  static std::vector<Config> candidates(const Problem&) { return {}; }
  static const char* objection(const Config&, const jit::Architecture&) { return nullptr; }
};

struct Reset : SlotPlanner {
  using Args = lathe_beam_reset_args;
  using Params = ResetParams;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static ops::Output shape_output(const ops::Tensors& call, const Args& args,
                                  const lathe_tensor& output);
  static ops::Plan plan(const Problem& problem, const Config& config, const jit::Target& target);
  static void bind(ops::Call&, const Problem&, const Config&, const jit::Target&, Params&) {}
  static constexpr auto launch = ops::launch_in_turn<Params>;
};

struct Finalize : SlotPlanner {
  using Args = lathe_beam_finalize_args;
  using Params = FinalizeParams;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static ops::Output shape_output(const ops::Tensors& call, const Args& args,
                                  const lathe_tensor& output);
  static ops::Plan plan(const Problem& problem, const Config& config, const jit::Target& target);
  static void bind(ops::Call&, const Problem&, const Config&, const jit::Target&, Params&) {}
  static constexpr auto launch = ops::launch_in_turn<Params>;
};

}  // namespace lathe::beam
