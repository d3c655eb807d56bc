// gated_delta_flush and gated_delta_advance.
#pragma once

#include "lathe/delta_replay.h"
#include "ops/delta/decode.h"

namespace lathe::delta {

struct FlushProblem {
  std::int64_t sequences;
  int key_heads;
  int heads;
  int key_dim;
  int value_dim;
  DType state;
  DType record;
  int channel_decay;

  DecodeProblem as_decode() const {
    return {{sequences, 1, sequences, 1, 1},
            {key_heads, key_heads, heads, key_dim, value_dim, DType::f32, state, DType::f32,
             DType::f32, channel_decay},
            record};
  }
};

struct Flush {
  using Args = lathe_gated_delta_flush_args;
  using Problem = FlushProblem;
  using Config = DecodeConfig;
  using Params = DecodeParams;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static ops::Output shape_output(const ops::Tensors& call, const Args& /*args*/,
                                  const lathe_tensor& output) {
    ops::refuse_to_shape(call[output]);
  }
  static void settle(Problem& problem);
  static std::vector<Problem> extremes(const Problem&) { return {}; }
  static Config choose(const Problem& problem, const ops::Card& card);
  static std::vector<Config> candidates(const Problem&) { return {}; }
  static constexpr auto objection = Decode::objection;
  static ops::Plan plan(const Problem& problem, const Config& config, const jit::Target& target);
  static void bind(ops::Call&, const Problem&, const Config&, const jit::Target&, Params&) {}
  static constexpr auto launch = ops::launch_in_turn<Params>;
};

struct AdvanceProblem {
  std::int64_t sequences;
};

struct Advance {
  using Args = lathe_gated_delta_advance_args;
  using Problem = AdvanceProblem;
  using Config = AdvanceConfig;
  using Params = AdvanceParams;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static ops::Output shape_output(const ops::Tensors& call, const Args& /*args*/,
                                  const lathe_tensor& output) {
    ops::refuse_to_shape(call[output]);
  }
  static void settle(Problem&) {}
  static std::vector<Problem> extremes(const Problem&) { return {}; }
  static Config choose(const Problem&, const ops::Card&) { return {.threads = 128}; }
  static std::vector<Config> candidates(const Problem&) { return {}; }
  static const char* objection(const Config&, const jit::Architecture&) { return nullptr; }
  static ops::Plan plan(const Problem& problem, const Config& config, const jit::Target& target);
  static void bind(ops::Call&, const Problem&, const Config&, const jit::Target&, Params&) {}
  static constexpr auto launch = ops::launch_in_turn<Params>;
};

}  // namespace lathe::delta
