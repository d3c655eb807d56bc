// causal_conv1d.
#pragma once

#include "conv/conv.h"
#include "lathe/delta.h"
#include "ops/core/batch.h"
#include "ops/core/description.h"

namespace lathe::conv {

constexpr std::int64_t kMaxWidth = 8;
constexpr std::int64_t kUsualWidth = 4;

// Returns the width.
int check_filters(const ops::Tensor& weight, const ops::Tensor& bias, std::int64_t channels);

// With params.rolls, the drafts' windows lie in the slot of the first column of indices.
void take_windows(ops::Batch& batch, ConvShape& shape, ConvParams& params);

struct ConvProblem {
  ops::BatchProblem batch;
  ConvShape shape;
  int per_token;  // a window is stored after each token

  // Whether any token can lie past its sequence's start.
  bool tiled() const { return per_token == 0 && batch.tokens > shape.window(); }
};

struct Conv {
  using Args = lathe_causal_conv1d_args;
  using Problem = ConvProblem;
  using Config = ConvConfig;
  using Params = ConvParams;

  static const ops::Tables kTables;
  static const jit::KernelTemplate kKernel;

  static Problem check(ops::Call& call, const Args& args, Params& params);
  static ops::Output shape_output(const ops::Tensors& call, const Args& args,
                                  const lathe_tensor& output);
  static void settle(Problem& problem);
  static std::vector<Problem> extremes(const Problem& problem);
  static Config choose(const Problem& problem, const ops::Card& card);
  static std::vector<Config> candidates(const Problem& problem);
  static const char* objection(const Config& config, const jit::Architecture& architecture);
  static ops::Plan plan(const Problem& problem, const Config& config, const jit::Target& target);
  static void bind(ops::Call&, const Problem&, const Config&, const jit::Target&, Params&) {}
  static constexpr auto launch = ops::launch_in_turn<Params>;
};

}  // namespace lathe::conv
