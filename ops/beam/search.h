// log_softmax_topk and beam_step. Both scan the logits, and then select.
#pragma once

#include "lathe/beam.h"
#include "ops/beam/tables.h"
#include "ops/core/description.h"

namespace lathe::beam {

// The variants.
enum class Goal : int { top, step };

// What the rows of a benchmark hold.
enum class Logits : int { random, flat, ascending };

struct SearchProblem {
  std::int64_t requests;  // for log_softmax_topk, the rows
  Goal goal;
  ScanConfig scan;  // but for its knob
  int k;
  int rows;  // of logits, for each request
  int batch_invariant;
  Logits logits;

  int beams() const { return goal == Goal::step ? k : 1; }
};

struct Search {
  using Problem = SearchProblem;
  using Config = SearchConfig;
  using Params = StepParams;

  static const jit::KernelTemplate kScanKernel;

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

struct TopK : Search {
  using Args = lathe_log_softmax_topk_args;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static ops::Output shape_output(const ops::Tensors& call, const Args& args,
                                  const lathe_tensor& output);
};

struct Step : Search {
  using Args = lathe_beam_step_args;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static ops::Output shape_output(const ops::Tensors& call, const Args& args,
                                  const lathe_tensor& output);
};

}  // namespace lathe::beam
