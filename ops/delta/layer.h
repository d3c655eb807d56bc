// gated_delta_layer.
#pragma once

#include "delta/layer/layer.h"
#include "lathe/delta_layer.h"
#include "ops/conv/conv.h"
#include "ops/delta/chunks.h"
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
  ops::BatchProblem batch;
  LayerShape shape;
  LayerOptions options;
  int prompts;
  int batch_invariant;
  int only_prompts = 0;
  std::int64_t most_tokens = 0;  // that warm-up and the workspace's size cover

  ChunkProblem chunks() const {
    return {batch.in_one_row(), shape.rule(), batch_invariant == 0, false};
  }
};

// The launches of the prompts, which come before the layer's own.
ops::Plan plan_prompts(const LayerProblem& problem, const jit::Target& target);
void bind_prompts(ops::Call& call, const LayerProblem& problem, const jit::Target& target,
                  LayerAndPromptParams& params);

struct Layer {
  using Args = lathe_gated_delta_layer_args;
  using Problem = LayerProblem;
  using Config = LayerConfig;
  using Params = LayerAndPromptParams;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kKernel;
  static const jit::KernelTemplate kNormKernel;
  static const jit::KernelTemplate kNormalisedPrefillKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static ops::Output shape_output(const ops::Tensors& call, const Args& args,
                                  const lathe_tensor& output);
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
