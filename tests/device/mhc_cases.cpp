#include "tests/device/mhc_cases.h"

#include <cmath>

#include "base/dtype.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

namespace lathe::test {
namespace {

using enum Array::Role;

DType only(bool used, DType dtype) { return used ? dtype : DType::none; }

DType projected(const MhcCase& given, DType dtype) {
  return only(given.shape.kind != mhc::Kind::post, dtype);
}

Array rows(const MhcCase& given, DType dtype, int count, Array::Role role) {
  return {dtype, {given.tokens, count, given.shape.hidden}, role, given.spacing};
}

Array gates(const MhcCase& given, bool used, int count, Array::Role role) {
  return {only(used, DType::f32), {given.tokens, count, given.shape.streams}, role};
}

// Without the axis of one row.
lathe_tensor flat(const Array& array) {
  lathe_tensor view = array.view();
  if (view.rank == 0) return view;
  view.rank = 2;
  view.shape[1] = view.shape[2];
  view.strides[1] = 1;
  return view;
}

template <class Row>
Values joined(std::int64_t first, std::int64_t count, const Row& row) {
  Values all;
  for (std::int64_t i = first; i < first + count; ++i) {
    const Values part = row(i);
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

// As a share of what is allowed. A NaN is too much.
void note_excess(double& worst, const Values& got, const Values& expected, double relative,
                 double absolute) {
  REQUIRE(got.size() == expected.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double share =
        std::abs(got[i] - expected[i]) / (relative * std::abs(expected[i]) + absolute);
    worst = std::isnan(share) ? HUGE_VAL : std::max(worst, share);
  }
}

}  // namespace

MhcRun::MhcRun(const MhcCase& wanted)
    : given(wanted),
      residual(rows(given, given.shape.dtype, given.shape.streams, input)),
      x(rows(given, only(given.shape.mixes(), given.shape.dtype), 1, input)),
      post(gates(given, given.shape.mixes(), 1, input)),
      comb(gates(given, given.shape.mixes(), given.shape.streams, input)),
      fn(projected(given, DType::f32),
         {1, given.shape.rows(), std::int64_t{given.shape.streams} * given.shape.hidden}, input),
      base(projected(given, DType::f32), {1, 1, given.shape.rows()}, input),
      scale(projected(given, DType::f32), {1, 1, given.shape.has_gates() ? 3 : 1}, input),
      weight(projected(given, only(given.norm, given.shape.dtype)), {1, 1, given.shape.hidden},
             input),
      residual_out(rows(given, x.dtype(), given.shape.streams, output)),
      out(rows(given, projected(given, given.shape.dtype), 1, output)),
      post_out(gates(given, given.shape.has_gates(), 1, output)),
      comb_out(gates(given, given.shape.has_gates(), given.shape.streams, output)) {
  std::mt19937_64 parameters(3);
  fn.fill(parameters, 0, 0.05);
  base.fill(parameters, 0, 2);
  scale.set_row(0, given.shape.has_gates() ? Values{0.1, 0.13, 0.3} : Values{0.1});
  weight.fill(parameters, 1, 0.2);
  // Each has its own seed, so that a shorter batch is the start of a longer one.
  const auto fill = [](Array& array, int seed, double mean, double deviation) {
    std::mt19937_64 random(seed);
    array.fill(random, mean, deviation);
  };
  fill(residual, 4, 0.1 * given.size, given.size);
  fill(x, 5, 0, given.size);
  fill(post, 6, 1, 0.4);
  fill(comb, 7, 0.25, 0.2);
}

lathe_mhc_args MhcRun::args(const std::function<void(lathe_mhc_args&)>& add) {
  const mhc::Site& options = given.options;
  lathe_mhc_args args{};
  args.struct_size = sizeof(args);
  args.residual = residual.view();
  args.x = flat(x);
  args.post = flat(post);
  args.comb = comb.view();
  args.residual_out = residual_out.view();
  args.fn = fn.view(2);
  args.base = base.view(1);
  args.scale = scale.view(1);
  args.weight = weight.view(1);
  args.out = flat(out);
  args.post_out = flat(post_out);
  args.comb_out = comb_out.view();
  args.rms_eps = options.rms_eps;
  args.pre_eps = options.pre_eps;
  args.sinkhorn_eps = options.sinkhorn_eps;
  args.norm_eps = options.norm_eps;
  args.post_mult = options.post_mult;
  args.sinkhorn_iters = options.sinkhorn_iters;
  args.batch_invariant = given.batch_invariant;
  args.config = config.empty() ? nullptr : config.c_str();
  if (add) add(args);
  constexpr std::array kSizes{lathe_mhc_pre_workspace_size, lathe_mhc_post_workspace_size,
                              lathe_mhc_fused_workspace_size, lathe_mhc_head_workspace_size};
  require_ok(kSizes.at(static_cast<int>(given.shape.kind))(context, &args, 0, nullptr,
                                                           &args.workspace_bytes));
  const auto floats = static_cast<std::int64_t>(args.workspace_bytes / 4);
  workspace_.emplace(only(floats > 0, DType::f32), Shape{1, 1, floats}, output);
  workspace_->upload();
  args.workspace = workspace_->view().data;
  return args;
}

lathe_status MhcRun::launch(const lathe_mhc_args& arguments, lathe_stream stream) const {
  constexpr std::array kOps{lathe_mhc_pre, lathe_mhc_post, lathe_mhc_fused, lathe_mhc_head};
  return kOps.at(static_cast<int>(given.shape.kind))(context, &arguments, stream);
}

void MhcRun::upload() const {
  for (const Array* array : {&residual, &x, &post, &comb, &fn, &base, &scale, &weight,
                             &residual_out, &out, &post_out, &comb_out}) {
    array->upload();
  }
}

std::string MhcRun::download() {
  std::string bytes;
  for (Array* array : {&residual_out, &out, &post_out, &comb_out}) {
    array->download();
    bytes += array->result_bytes();
  }
  if (workspace_) workspace_->download();
  return bytes;
}

void MhcRun::check() {
  const std::int64_t n = given.shape.streams;
  const DType dtype = given.shape.dtype;
  const auto inputs = [](const Array& array, std::int64_t token, std::int64_t count) {
    return joined(token * count, count, [&](std::int64_t row) { return array.given(row); });
  };
  const auto results = [](const Array& array, std::int64_t token, std::int64_t count) {
    return joined(token * count, count, [&](std::int64_t row) { return array.result(row); });
  };
  mhc::Site site = given.options;
  site.fn = inputs(fn, 0, given.shape.rows());
  site.base = base.given(0);
  site.scale = scale.given(0);
  site.weight = weight.given(0);
  constexpr double kSlack = 1e-4;

  Comparison mixed("residual_out", dtype, dtype);
  double worst_out = 0;
  double worst_gate = 0;
  for (int token = 0; token < given.tokens; ++token) {
    Values streams = inputs(residual, token, n);
    if (given.shape.mixes()) {
      const Values exact =
          mhc::reference_post(x.given(token), streams, post.given(token), inputs(comb, token, n));
      streams = results(residual_out, token, n);
      mixed.add(streams, exact, largest(exact));
    }
    if (given.shape.kind == mhc::Kind::post) continue;
    const mhc::Boundary exact = mhc::reference_pre(streams, n, site, dtype);
    note_excess(worst_out, out.result(token), exact.out,
                (given.norm ? 4 : 1) * unit_roundoff(dtype),
                kSlack * largest(exact.out) + (dtype == DType::f16 ? 0x1p-24 : 1e-37));
    note_excess(worst_gate, post_out.result(token), exact.post, kSlack, kSlack);
    note_excess(worst_gate, results(comb_out, token, n), exact.comb, kSlack, kSlack);
  }
  mixed.check();
  CHECK(worst_out <= 1);
  CHECK(worst_gate <= 1);
}

static const char* op_name(mhc::Kind kind) {
  return std::array{"mhc_pre", "mhc_post", "mhc_fused", "mhc_head"}.at(static_cast<int>(kind));
}

std::string MhcRun::run_and_check() {
  CAPTURE(op_name(given.shape.kind), given.shape.hidden, given.shape.streams, given.tokens, config);
  std::array<std::string, 2> bits;
  for (const bool reverse : {true, false}) {
    set_reverse(reverse);
    upload();
    require_ok(launch(args()));
    bits[reverse ? 1 : 0] = download();
  }
  const bool repeats = bits[0] == bits[1];
  CHECK(repeats);
  check();
  return bits[0];
}

std::vector<std::string> MhcRun::configs() const {
  return legal_configs({{"op", op_name(given.shape.kind)},
                        {"hidden", given.shape.hidden},
                        {"streams", given.shape.streams},
                        {"dtype", name_of(given.shape.dtype)},
                        {"tokens", given.tokens}});
}

}  // namespace lathe::test
