// gated_delta_layer.
#pragma once

#include "delta/layer/layer.h"
#include "lathe/delta_layer.h"
#include "ops/delta/decode.h"

namespace lathe::delta {

// The part of RuleShape that a layer is free in.
struct LayerShape {
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  DType dtype;
  DType state;
  DType record = DType::none;
  int channel_decay = 0;

  RuleShape rule() const {
    return {key_heads, key_heads, value_heads, key_dim, value_dim,
            dtype,     state,     dtype,       dtype,   channel_decay};
  }
};

struct LayerProblem {
  std::int64_t sequences;
  std::int64_t length;  // the mean
  LayerShape shape;
  LayerOptions options;
};

struct Layer {
  using Args = lathe_gated_delta_layer_args;
  using Problem = LayerProblem;
  using Config = LayerConfig;
  using Params = LayerParams;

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
  static void bind(ops::Call&, const Problem&, const Config&, const jit::Target&, Params&) {}
  static constexpr auto launch = ops::launch_in_turn<Params>;
};

}  // namespace lathe::delta
