// causal_conv1d.
#pragma once

#include "conv/conv.h"
#include "lathe/delta.h"
#include "ops/core/batch.h"
#include "ops/core/description.h"

namespace lathe::conv {

constexpr std::int64_t kMaxChannels = 1 << 20;
constexpr std::int64_t kMaxWidth = 8;
constexpr std::int64_t kUsualWidth = 4;

// clang-format off
inline constexpr auto kShapeFields = LATHE_FIELDS(ConvShape,
    fields::key(LATHE_MEMBER(channels), "elements in a token").up_to(kMaxChannels),
    fields::key(LATHE_MEMBER(width), "tokens that a filter sees").between(2, kMaxWidth)
        .by_default(kUsualWidth),
    fields::key(LATHE_MEMBER(dtype), "dtype of the inputs").of(kFloats),
    fields::key(LATHE_MEMBER(weight), "dtype of the weight").of(kFloats).same_as("dtype"),
    fields::key(LATHE_MEMBER(bias), "dtype of the bias").of(kFloats).or_none().same_as("dtype")
        .by_default(DType::none),
    fields::key(LATHE_MEMBER(state), "dtype of the states").named("state_dtype").of(kFloats)
        .same_as("dtype"),
    fields::key(LATHE_MEMBER(silu), "apply SiLU").flag(),
    fields::key(LATHE_MEMBER(channels_first), "the channels of x or out are not neighbours")
        .flag());
// clang-format on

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
