#include "ops/norm/ops.h"

#include "ops/common/make_op.h"
#include "ops/norm/planner.h"
#include "ops/norm/workloads.h"

namespace lathe::norm {
namespace {

using ops::Field;
using ops::Spec;
using FieldKind = Field::Kind;

constexpr std::array<const char*, 4> kGates{"none", "silu", "sigmoid", "silu_before"};
constexpr std::array<const char*, 2> kRoundings{"once", "twice"};

std::vector<Field> fields_with(std::initializer_list<Field> own) {
  std::vector<Field> fields{
      {"hidden", FieldKind::integer, Field::kRequired, "elements in a row", kMaxHidden},
      {"dtype", FieldKind::dtype, Field::kRequired, "dtype of the inputs"},
      {"weight", FieldKind::parameter, Field::kSame, "dtype of the weight"},
      {"weight_offset", FieldKind::flag, 0, "scale by 1 + weight"},
      {"residual", FieldKind::flag, 0, "fused residual add"},
      {"batch_invariant", FieldKind::flag, 0, "a row's bits do not depend on the batch"},
      {"aligned", FieldKind::flag, 1, "pointers and strides are multiples of 16 bytes"}};
  fields.insert(fields.end(), own);
  fields.push_back({"rows", FieldKind::integer, 1, "row count", kMaxRows, {}, true});
  return fields;
}

RowProblem rows_of(const Spec& spec) {
  if (spec["weight_offset"] != 0 && spec.dtype("weight") == DType::none) {
    reject("weight_offset needs a weight");
  }
  return {spec["rows"], spec.number("hidden"), spec.dtype("dtype"), spec["aligned"] != 0,
          spec["batch_invariant"] != 0};
}

ForwardProblem forward_problem(const Spec& spec) {
  return {rows_of(spec),
          {.centred = spec.op->name == std::string_view(forward_name(Kind::layer)),
           .weight = spec.dtype("weight"),
           .bias = spec.dtype("bias"),
           .weight_offset = spec.number("weight_offset"),
           .residual = spec.number("residual"),
           .gate = static_cast<Gate>(spec["gate"]),
           .round_twice = spec.number("rounding")}};
}

BackwardProblem backward_problem(const Spec& spec) {
  // A gradient has its weight's dtype, unless the manifest names another.
  const auto gradient = [&](const char* field) {
    const bool follows = spec[field] == Field::kSame && spec.dtype("weight") != DType::none;
    return spec.dtype(follows ? "weight" : field);
  };
  const bool no_weight = spec["dweight"] == Field::kSame && spec.dtype("weight") == DType::none;
  const DType dweight = no_weight ? DType::none : gradient("dweight");
  const DType dbias = gradient("dbias");
  if (spec["dx"] == 0 && dweight == DType::none && dbias == DType::none) {
    reject("there is no gradient to compute: set dx, dweight or dbias");
  }
  if (spec["dx"] == 0 && spec["residual"] != 0) reject("residual needs dx");
  return {rows_of(spec),
          {.centred = spec.op->name == std::string_view(backward_name(Kind::layer)),
           .weight = spec.dtype("weight"),
           .weight_offset = spec.number("weight_offset"),
           .residual = spec.number("residual"),
           .dx = spec.number("dx"),
           .dweight = dweight != DType::none,
           .dbias = dbias != DType::none},
          dweight,
          dbias,
          1};
}

std::int64_t bias_by_default(Kind kind) { return kind == Kind::layer ? Field::kSame : 0; }

template <class Problem>
ops::Spec spec_with(const char* op, const Problem& p, std::initializer_list<ops::Setting> own) {
  return ops::make_spec(op,
                        {{"hidden", p.hidden},
                         {"dtype", p.dtype},
                         {"weight", p.options.weight},
                         {"weight_offset", p.options.weight_offset},
                         {"residual", p.options.residual},
                         {"batch_invariant", p.batch_invariant},
                         // Rows of such a width have the same kernels wherever they lie.
                         {"aligned", p.aligned || p.hidden * size_of(p.dtype) % kWordBytes != 0},
                         {"rows", p.rows}},
                        own);
}

}  // namespace

ops::Spec spec_of(const ForwardProblem& p) {
  return spec_with(
      forward_name(kind_of(p.options)), p,
      {{"bias", p.options.bias}, {"gate", p.options.gate}, {"rounding", p.options.round_twice}});
}

ops::Spec spec_of(const BackwardProblem& p) {
  return spec_with(backward_name(kind_of(p.options)), p,
                   {{"dx", p.options.dx}, {"dweight", p.dweight}, {"dbias", p.dbias}});
}

ops::Op forward_op(Kind kind) {
  return ops::make_op<forward_problem>(
      forward_name(kind), kind == Kind::rms ? "RMSNorm" : "LayerNorm",
      fields_with({{"bias", FieldKind::parameter, bias_by_default(kind), "dtype of the bias"},
                   {.name = "gate",
                    .kind = FieldKind::choice,
                    .fallback = 0,
                    .help = "the gate's activation",
                    .choices = kGates,
                    .alias = "gate_mode"},
                   {"rounding", FieldKind::choice, 0, "twice rounds before the weight too", 0,
                    kRoundings}}));
}

ops::Op backward_op(Kind kind) {
  return ops::make_op<backward_problem>(
      backward_name(kind), kind == Kind::rms ? "RMSNorm's gradients" : "LayerNorm's gradients",
      fields_with(
          {{"dx", FieldKind::flag, 1, "compute the input's gradient"},
           {"dweight", FieldKind::parameter, Field::kSame, "dtype of the weight's gradient"},
           {"dbias", FieldKind::parameter, bias_by_default(kind),
            "dtype of the bias's gradient"}}));
}

}  // namespace lathe::norm
