#include "ops/delta/ops.h"

#include "ops/common/make_op.h"
#include "ops/delta/planner.h"
#include "ops/delta/workloads.h"

namespace lathe::delta {
namespace {

using ops::Field;
using ops::Spec;
using Kind = Field::Kind;

std::vector<Field> fields_with(std::vector<Field> fields, std::int64_t state_dtype,
                               std::int64_t tuned_length) {
  fields.insert(fields.end(),
                {{"dtype", Kind::dtype, Field::kRequired, "dtype of the inputs"},
                 {"state_dtype", Kind::parameter, state_dtype, "dtype of the states"},
                 {"aligned", Kind::flag, 1, "pointers and strides are multiples of 16 bytes"},
                 {"sequences", Kind::integer, 1, "sequence count", kMaxSequences, {}, true, 256},
                 {"length",
                  Kind::integer,
                  1,
                  "tokens in each sequence",
                  kMaxTokens,
                  {},
                  true,
                  tuned_length}});
  return fields;
}

BatchProblem batch_of(const Spec& spec) {
  const std::int64_t tokens = spec["sequences"] * spec["length"];
  if (tokens > kMaxTokens) reject("there may be up to ", kMaxTokens, " tokens, got ", tokens);
  // Single tokens need no cu_seqlens.
  const bool packed = spec["length"] > 1;
  return {spec["sequences"], packed ? 1 : tokens, packed ? tokens : 1, spec["aligned"] != 0};
}

std::vector<Field> rule_fields(std::int64_t tuned_length) {
  return fields_with(
      {{"key_heads", Kind::integer, Field::kRequired, "heads of k", kMaxHeads},
       {"value_heads", Kind::integer, Field::kRequired, "heads of v", kMaxHeads},
       {"query_heads", Kind::integer, Field::kSame, "heads of q; as many as of k by default",
        kMaxHeads},
       {"key_dim", Kind::integer, Field::kRequired, "elements in a head of q and k", kMaxKeyDim},
       {"value_dim", Kind::integer, Field::kRequired, "elements in a head of v", kMaxValueDim}},
      static_cast<std::int64_t>(DType::f32), tuned_length);
}

RuleShape rule_shape(const Spec& spec) {
  const RuleShape shape{
      spec.number(spec["query_heads"] == Field::kSame ? "key_heads" : "query_heads"),
      spec.number("key_heads"),
      spec.number("value_heads"),
      spec.number("key_dim"),
      spec.number("value_dim"),
      spec.dtype("dtype"),
      spec.dtype("state_dtype")};
  check_shape(shape);
  return shape;
}

DecodeProblem decode_problem(const Spec& spec) { return {batch_of(spec), rule_shape(spec)}; }

PrefillProblem prefill_problem(const Spec& spec) {
  const BatchProblem batch = batch_of(spec);
  return {{batch.sequences, 1, batch.rows * batch.tokens, batch.aligned},
          rule_shape(spec),
          spec["batch_invariant"] != 0};
}

ConvProblem conv_problem(const Spec& spec) {
  const ConvShape shape{spec.number("channels"), spec.number("width"), spec.dtype("dtype"),
                        spec.dtype("weight"),    spec.dtype("bias"),   spec.dtype("state_dtype"),
                        spec.number("silu")};
  check_shape(shape);
  return {batch_of(spec), shape, false};
}

ops::Spec spec_with(const char* op, const BatchProblem& batch,
                    std::initializer_list<ops::Setting> own) {
  const std::int64_t length =
      ceil_div(batch.rows * batch.tokens, larger<std::int64_t>(batch.sequences, 1));
  return ops::make_spec(
      op, {{"aligned", batch.aligned}, {"sequences", batch.sequences}, {"length", length}}, own);
}

ops::Spec rule_spec(const char* op, const BatchProblem& batch, const RuleShape& s,
                    bool batch_invariant) {
  return spec_with(op, batch,
                   {{"key_heads", s.key_heads},
                    {"value_heads", s.value_heads},
                    {"query_heads", s.query_heads == s.key_heads ? Field::kSame : s.query_heads},
                    {"key_dim", s.key_dim},
                    {"value_dim", s.value_dim},
                    {"dtype", s.dtype},
                    {"state_dtype", s.state},
                    {"batch_invariant", batch_invariant}});
}

}  // namespace

ops::Spec spec_of(const DecodeProblem& p) {
  return rule_spec("gated_delta_decode", p, p.shape, false);
}

ops::Spec spec_of(const PrefillProblem& p) {
  return rule_spec("gated_delta_prefill", p, p.shape, p.batch_invariant);
}

ops::Spec spec_of(const ConvProblem& p) {
  const ConvShape& s = p.shape;
  return spec_with("causal_conv1d", p,
                   {{"channels", s.channels},
                    {"width", s.width},
                    {"weight", s.weight},
                    {"bias", s.bias},
                    {"silu", s.silu},
                    {"dtype", s.dtype},
                    {"state_dtype", s.state}});
}

ops::Op decode_op() {
  return ops::make_op<decode_problem>("gated_delta_decode", "The gated delta rule, token by token",
                                      rule_fields(1));
}

ops::Op prefill_op() {
  std::vector<Field> fields = rule_fields(kMaxTokens);
  fields.push_back(
      {"batch_invariant", Kind::flag, 0, "a sequence's bits do not depend on the batch"});
  return ops::make_op<prefill_problem>("gated_delta_prefill", "The gated delta rule, in chunks",
                                       fields);
}

ops::Op conv_op() {
  return ops::make_op<conv_problem>(
      "causal_conv1d", "Causal depthwise convolution",
      fields_with(
          {{"channels", Kind::integer, Field::kRequired, "elements in a token", kMaxChannels},
           {"width", Kind::integer, kMaxWidth, "tokens that a filter sees", kMaxWidth},
           {"weight", Kind::parameter, Field::kSame, "dtype of the weight"},
           {"bias", Kind::parameter, 0, "dtype of the bias"},
           {"silu", Kind::flag, 0, "apply SiLU"}},
          Field::kSame, kMaxTokens));
}

}  // namespace lathe::delta
