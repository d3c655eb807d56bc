// gated_delta_prefill.
#pragma once

#include "delta/prefill/prefill.h"
#include "ops/core/description.h"
#include "ops/delta/rule.h"

namespace lathe::delta {

// Its batch is always packed, since only the device looks at the lengths.
struct PrefillProblem {
  ops::BatchProblem batch;
  RuleShape shape;
  int batch_invariant;
};

struct Prefill {
  // Only `chunked` is compiled in.
  struct Config {
    PrefillConfig chunked;
    int recurrent;   // decode's kernel serves in its place
    int split;       // long sequences may be cut into segments
    int persistent;  // one block for each SM, rather than for each piece of work
  };

  using Args = lathe_gated_delta_args;
  using Problem = PrefillProblem;
  using Params = PrefillParams;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kScheduleKernel;
  static const jit::KernelTemplate kPrepareKernel;
  static const jit::KernelTemplate kChainKernel;
  static const jit::KernelTemplate kChunkedKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static constexpr auto shape_output = shape_rule_output;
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
