// What both forms of the gated delta rule share: their struct, its checks and the model's shape.
#pragma once

#include "delta/rule.h"
#include "lathe/delta.h"
#include "ops/core/batch.h"
#include "ops/core/output.h"

namespace lathe::delta {

// The variants.
enum class Form { decode, prefill };

constexpr Field channel_decay_key(Member member) {
  return fields::key(member, "g has a decay for each key channel").flag();
}

inline constexpr const char* kAxesOfQ = "[tokens, heads, K] or [sequences, length, heads, K]";
inline constexpr std::array kGateForms{"log", "linear", "raw", "bounded"};
inline constexpr std::array kHeadMaps{"grouped", "cyclic"};

constexpr std::int64_t kMaxHeads = 1024;
constexpr std::int64_t kMaxKeyDim = 512;
constexpr std::int64_t kMaxValueDim = 4096;

// clang-format off
inline constexpr auto kShapeFields = LATHE_FIELDS(RuleShape,
    fields::key(LATHE_MEMBER(query_heads), "heads of q").up_to(kMaxHeads).same_as("key_heads"),
    fields::key(LATHE_MEMBER(key_heads), "heads of k").up_to(kMaxHeads),
    fields::key(LATHE_MEMBER(value_heads), "heads of v").up_to(kMaxHeads),
    fields::key(LATHE_MEMBER(key_dim), "elements in a head of q and k").up_to(kMaxKeyDim),
    fields::key(LATHE_MEMBER(value_dim), "elements in a head of v").up_to(kMaxValueDim),
    fields::key(LATHE_MEMBER(dtype), "dtype of the inputs").of(kFloats),
    fields::key(LATHE_MEMBER(state), "dtype of the states").named("state_dtype").of(kFloats)
        .same_as("dtype").by_default(DType::f32),
    fields::key(LATHE_MEMBER(keys), "dtype of q and k").named("key_dtype").of(kFloats)
        .same_as("dtype"),
    fields::key(LATHE_MEMBER(out), "dtype of the output").named("out_dtype").of(kFloats)
        .same_as("dtype"),
    channel_decay_key(LATHE_MEMBER(channel_decay)));
// clang-format on

std::span<const ops::Argument> rule_arguments();

void check_heads(const RuleShape& shape);

struct CheckedRule {
  ops::Batch batch;
  RuleShape shape;
};

struct TokenTensors {
  ops::Tensor q;
  ops::Tensor k;
  ops::Tensor v;
  ops::Tensor out;  // or its gradient
};

struct GateTensors {
  ops::Tensor g;
  ops::Tensor beta;
  ops::Tensor A_log;
  ops::Tensor dt_bias;
};

struct RuleOptions {
  int gate_form;
  bool double_beta;
  bool l2norm;
  int head_map;
  double scale;
  double lower_bound = 0;
};

// The steps of check_rule that other ops share. The axes of g settle `channel_decay`.
void check_gate_form(const GateTensors& gates, const RuleOptions& options);
RuleShape take_tokens(const TokenTensors& tensors, ops::Batch& batch, RuleParams& params);
void check_state_layout(ops::Batch& batch, const ops::Tensor& state);
void take_gates(ops::Call& call, const GateTensors& tensors, CheckedRule& rule, Gates& gates);
void take_states(CheckedRule& rule, Sequences& all);
void take_options(const CheckedRule& rule, const RuleOptions& options, RuleParams& params);

// Chunks load a decay for each channel in whole words.
void need_aligned_channel_gates(ops::Batch& batch, const RuleShape& shape, const ops::Tensor& g,
                                const ops::Tensor& dt_bias);

// What prefill and the backward pass ask of a call beyond decode.
void need_chunks(CheckedRule& rule, const ops::Tensor& v, const ops::Tensor& out,
                 const GateTensors& gates);

CheckedRule check_rule(ops::Call& call, const lathe_gated_delta_args& args, RuleParams& params);

ops::Output shape_rule_output(const ops::Tensors& call, const lathe_gated_delta_args& args,
                              const lathe_tensor& output);

}  // namespace lathe::delta
