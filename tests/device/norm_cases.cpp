#include "tests/device/norm_cases.h"

#include <cmath>

#include "base/dtype.h"
#include "base/error.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"
#include "tools/bench/norm_reference.h"

namespace lathe::test {
namespace {

using Role = Array::Role;

DType only_if(bool given, DType dtype) { return given ? dtype : DType::none; }

// In place, an input is also written, and gets an output's guards.
Array input_of(const NormCase& c, bool given, DType dtype = DType::none) {
  return {only_if(given, dtype == DType::none ? c.dtype : dtype), c.shape,
          c.in_place ? Role::output : Role::input, c.in};
}

Array output_of(const NormCase& c, bool given, DType dtype) {
  return {only_if(given && !c.in_place, dtype), c.shape, Role::output, c.out};
}

Array parameter(const NormCase& c, DType dtype, Role role) {
  const Spacing spacing = role == Role::input ? c.parameters : Spacing{c.parameters.offset};
  return {dtype, {1, c.per_head ? c.shape.heads : 1, c.shape.hidden}, role, spacing};
}

Array statistic(const NormCase& c, bool given, Role role) {
  return {only_if(given, accumulator_of(c.dtype)), {c.shape.tokens, c.shape.heads, 1}, role};
}

int parameter_rank(const NormCase& c) { return c.per_head ? 2 : 1; }

const char* config_of(const NormCase& c) { return c.config.empty() ? nullptr : c.config.c_str(); }

template <class Run>
void check_twice(Run& run) {
  INFO(run.c.text());
  std::array<std::string, 2> results;
  for (const bool reverse : {false, true}) {
    set_reverse(reverse);
    upload(run);
    require_ok(run.call(run.args()));
    results[reverse ? 1 : 0] = download(run);
  }
  set_reverse(false);
  run.verify();
  const bool bits_repeat = results[0] == results[1];
  CHECK(bits_repeat);
}

}  // namespace

Json NormCase::problem(bool backward) const {
  Json fields{
      {"op", concat(kind == Kind::rms ? "rms_norm" : "layer_norm", backward ? "_backward" : "")},
      {"rows", std::max<std::int64_t>(shape.rows(), 1)},
      {"hidden", shape.hidden},
      {"dtype", name_of(dtype)},
      {"weight", name_of(weight)},
      {"weight_offset", weight_offset},
      {"residual", residual},
      {"batch_invariant", batch_invariant},
      {backward ? "dbias" : "bias", name_of(bias)}};
  if (backward) {
    fields.update({{"dx", dx}, {"dweight", name_of(dweight)}});
  } else {
    fields.update({{"gate", std::array{"none", "silu", "sigmoid", "silu_before"}.at(gate)},
                   {"rounding", rounding == LATHE_ROUND_ONCE ? "once" : "twice"},
                   {"residual_dtype", name_of(sum)},
                   {"out_dtype", name_of(out_dtype)}});
  }
  return fields;
}

std::string NormCase::text() const {
  const auto spacing = [](Spacing s) {
    return concat(s.offset, "/", s.head_gap, "/", s.token_gap);
  };
  return concat(problem(false).dump(), " heads=", shape.heads, " per_head=", per_head,
                " in_place=", in_place, " dx=", dx, " dweight=", name_of(dweight),
                " in=", spacing(in), " out=", spacing(out), " parameters=", spacing(parameters),
                " config=", config);
}

ForwardRun::ForwardRun(const NormCase& given)
    : c(given),
      x(input_of(c, true)),
      y(output_of(c, true, c.out_dtype)),
      weight(parameter(c, c.weight, Role::input)),
      bias(parameter(c, c.bias, Role::input)),
      residual(input_of(c, c.residual, c.sum)),
      sum(output_of(c, c.residual, c.sum)),
      gate(input_of(c, c.gate != LATHE_GATE_NONE)),
      rstd(statistic(c, c.statistics, Role::output)),
      mean(statistic(c, c.statistics && c.kind == Kind::layer, Role::output)),
      variance(statistic(c, c.statistics && c.kind == Kind::layer, Role::output)) {
  std::mt19937_64 random(c.shape.hidden);
  x.fill(random, c.mean, 2);
  weight.fill(random, c.weight_offset ? 0 : 1, 0.5);
  for (Array* array : {&bias, &residual, &gate}) array->fill(random);
}

std::vector<Array*> ForwardRun::arrays() {
  return {&x, &y, &weight, &bias, &residual, &sum, &gate, &rstd, &mean, &variance};
}

lathe_norm_args ForwardRun::args() const {
  lathe_norm_args args{};
  args.struct_size = sizeof(lathe_norm_args);
  args.x = x.view();
  args.out = output().view();
  args.weight = weight.view(parameter_rank(c));
  args.bias = bias.view(parameter_rank(c));
  args.residual = residual.view();
  args.residual_out = (c.in_place ? residual : sum).view();
  args.gate = gate.view();
  args.rstd = rstd.view();
  args.mean = mean.view();
  args.variance = variance.view();
  args.eps = c.eps;
  args.weight_offset = c.weight_offset;
  args.gate_mode = c.gate;
  args.rounding = c.rounding;
  args.batch_invariant = c.batch_invariant;
  args.config = config_of(c);
  return args;
}

lathe_status ForwardRun::call(const lathe_norm_args& with, lathe_context* context,
                              lathe_stream stream) const {
  return (c.kind == Kind::rms ? lathe_rms_norm : lathe_layer_norm)(context, &with, stream);
}

void ForwardRun::verify() {
  const norm::ForwardOptions options{
      c.kind == Kind::layer,           c.weight,   c.bias, c.weight_offset, c.residual,
      static_cast<norm::Gate>(c.gate), c.rounding, c.sum,  c.out_dtype};
  Comparison outputs("y", c.out_dtype, c.dtype, c.rounding == LATHE_ROUND_TWICE ? 3 : 1);
  Comparison statistics("statistics", accumulator_of(c.dtype), c.dtype);
  bool sums_exact = true;
  for (std::int64_t row = 0; row < c.shape.rows(); ++row) {
    const norm::ForwardRow given{x.given(row), residual.given(row), gate.given(row),
                                 weight.given(row), bias.given(row)};
    const norm::ForwardResult expected = norm::reference_forward(options, c.dtype, c.eps, given);
    outputs.add(output().result(row), expected.y,
                largest(expected.y) + largest(given.bias) * std::max(1.0, largest(given.gate)));
    if (c.residual) sums_exact &= (c.in_place ? residual : sum).result(row) == expected.sum;
    statistics.add(rstd.result(row), {expected.rstd}, expected.rstd);
    statistics.add(mean.result(row), {expected.mean}, std::sqrt(expected.variance));
    statistics.add(variance.result(row), {expected.variance}, expected.variance);
  }
  outputs.check();
  statistics.check();
  CHECK(sums_exact);
  CHECK((weight.unchanged() && bias.unchanged() && gate.unchanged()));
  if (!c.in_place) CHECK((x.unchanged() && residual.unchanged()));
}

BackwardRun::BackwardRun(const NormCase& given)
    : c(given),
      x(input_of(c, true)),
      dy(input_of(c, true)),
      dresidual(input_of(c, c.residual)),
      weight(parameter(c, c.weight, Role::input)),
      mean(statistic(c, c.kind == Kind::layer, Role::input)),
      spread(statistic(c, true, Role::input)),
      dx(output_of(c, c.dx, c.dtype)),
      dweight(parameter(c, c.dweight, Role::output)),
      dbias(parameter(c, c.bias, Role::output)),
      workspace(DType::none, {}, Role::output) {
  std::mt19937_64 random(c.shape.hidden);
  x.fill(random, c.mean, 2);
  weight.fill(random, c.weight_offset ? 0 : 1, 0.5);
  dy.fill(random, 0.25);
  dresidual.fill(random);
  norm::ForwardOptions options{};
  options.centred = c.kind == Kind::layer;
  for (std::int64_t row = 0; row < c.shape.rows(); ++row) {
    const auto forward =
        norm::reference_forward(options, c.dtype, c.eps, {x.given(row), {}, {}, {}, {}});
    mean.set_row(row, {forward.mean});
    spread.set_row(row, {c.from_variance ? forward.variance : forward.rstd});
  }
  const lathe_norm_backward_args shapes = args();
  std::size_t bytes = 0;
  require_ok((c.kind == Kind::rms ? lathe_rms_norm_backward_workspace_size
                                  : lathe_layer_norm_backward_workspace_size)(
      shared_context(), &shapes, 0, nullptr, &bytes));
  workspace = Array(only_if(bytes > 0, DType::f32), {1, 1, static_cast<std::int64_t>(bytes / 4)},
                    Role::output);
}

std::vector<Array*> BackwardRun::arrays() {
  return {&x, &dy, &dresidual, &weight, &mean, &spread, &dx, &dweight, &dbias, &workspace};
}

lathe_norm_backward_args BackwardRun::args() const {
  const lathe_tensor scratch = workspace.view(1);
  return {.struct_size = sizeof(lathe_norm_backward_args),
          .x = x.view(),
          .dy = dy.view(),
          .dresidual = dresidual.view(),
          .weight = weight.view(parameter_rank(c)),
          .rstd = c.from_variance ? lathe_tensor{} : spread.view(),
          .mean = mean.view(),
          .variance = c.from_variance ? spread.view() : lathe_tensor{},
          .dx = c.dx ? output().view() : lathe_tensor{},
          .dweight = dweight.view(parameter_rank(c)),
          .dbias = dbias.view(parameter_rank(c)),
          .eps = c.eps,
          .axes = 0,
          .weight_offset = c.weight_offset,
          .batch_invariant = c.batch_invariant,
          .reserved = 0,
          .config = config_of(c),
          .workspace = scratch.data,
          .workspace_bytes = static_cast<std::size_t>(scratch.shape[0]) * 4,
          .gate = {},
          .bias = {},
          .dgate = {},
          .gate_mode = LATHE_GATE_NONE};
}

lathe_status BackwardRun::call(const lathe_norm_backward_args& with, lathe_context* context,
                               lathe_stream stream) const {
  return (c.kind == Kind::rms ? lathe_rms_norm_backward : lathe_layer_norm_backward)(context, &with,
                                                                                     stream);
}

void BackwardRun::verify() {
  norm::BackwardOptions options{};
  options.centred = c.kind == Kind::layer;
  options.weight_offset = c.weight_offset;
  const std::int64_t heads = c.per_head ? c.shape.heads : 1;
  // A running sum in double would be less exact than the fp64 kernel that it judges.
  using LongSums = std::vector<std::vector<long double>>;
  LongSums expected_dweight(heads, std::vector<long double>(c.shape.hidden));
  LongSums expected_dbias = expected_dweight;
  Comparison inputs("dx", c.dtype, c.dtype);
  for (std::int64_t row = 0; row < c.shape.rows(); ++row) {
    const double saved = spread.given(row)[0];
    const norm::BackwardRow given{x.given(row),
                                  dy.given(row),
                                  dresidual.given(row),
                                  weight.given(row),
                                  options.centred != 0 ? mean.given(row)[0] : 0,
                                  c.from_variance ? 1 / std::sqrt(saved + c.eps) : saved};
    Values row_dweight(c.shape.hidden);
    Values row_dbias(c.shape.hidden);
    const Values expected = norm::reference_backward(options, given, row_dweight, row_dbias);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      expected_dweight[row % heads][i] += row_dweight[i];
      expected_dbias[row % heads][i] += row_dbias[i];
    }
    const double terms = given.rstd * largest(given.dy) * (largest(given.weight) + 1);
    if (c.dx) inputs.add(output().result(row), expected, terms + largest(given.dresidual));
  }
  inputs.check();
  const auto check_gradient = [&](const char* name, const Array& got, const LongSums& totals) {
    if (got.dtype() == DType::none) return;
    Comparison sums(name, got.dtype(), c.dtype);
    for (std::int64_t head = 0; head < heads; ++head) {
      const Values expected(totals[head].begin(), totals[head].end());
      sums.add(got.result(head), expected, largest(expected) + std::sqrt(c.shape.rows()));
    }
    sums.check();
  };
  check_gradient("dweight", dweight, expected_dweight);
  check_gradient("dbias", dbias, expected_dbias);
  CHECK((x.unchanged() && weight.unchanged() && dresidual.unchanged() &&
         (c.in_place || dy.unchanged())));
}

void check_run(ForwardRun& run) { check_twice(run); }
void check_run(BackwardRun& run) { check_twice(run); }

void check_forward(const NormCase& given) {
  ForwardRun run(given);
  check_run(run);
}

void check_backward(const NormCase& given) {
  BackwardRun run(given);
  check_run(run);
}

std::vector<std::string> legal_configs(const NormCase& given, bool backward) {
  return compiled_configs(given.problem(backward));
}

}  // namespace lathe::test
