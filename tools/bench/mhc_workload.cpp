// Always with the fused norm, and with parameters of the size that DeepSeek-V4 has.
#include "base/dtype.h"
#include "ops/mhc/mhc.h"
#include "tools/bench/mhc_reference.h"
#include "tools/bench/quant_workload.h"

namespace lathe::tools {
namespace {

using namespace mhc;

enum : std::size_t {
  kResidual,
  kX,
  kPost,
  kComb,
  kResidualOut,
  kFn,
  kBase,
  kScale,
  kWeight,
  kOut,
  kPostOut,
  kCombOut,
  kPre,
  kPreOut
};

std::vector<Buffer> buffers_of(const Shape& shape, std::int64_t tokens) {
  const std::int64_t n = shape.streams;
  const std::int64_t h = shape.hidden;
  const bool projects = shape.projects();
  const bool collapses = shape.kind != Kind::post;
  const bool is_shifted = shape.pre_form == PreForm::shifted;
  const auto only = [](bool used, const Buffer& buffer) { return used ? buffer : Buffer{}; };
  return {{shape.dtype, tokens * n * h},
          only(shape.mixes(), {shape.dtype, tokens * h}),
          only(shape.mixes(), {DType::f32, tokens * n, false, 1, 0.3}),
          only(shape.mixes() && shape.has_comb(), {DType::f32, tokens * n * n, false, 0.25, 0.1}),
          only(shape.mixes(), {shape.dtype, tokens * n * h, true}),
          only(projects, {shape.fn, shape.rows() * n * h, false, 0, 0.05}),
          only(projects, {DType::f32, shape.rows(), false, 0, 2}),
          only(projects, {DType::f32, shape.scales(), false, 0, 0, 0, {0.1, 0.1, 0.3}}),
          only(collapses, {shape.dtype, h, false, 1, 0.2}),
          only(collapses && !shape.quant.is_on(), {shape.dtype, tokens * h, true}),
          only(shape.has_gates(), {DType::f32, tokens * n, true}),
          only(shape.has_gates() && shape.has_comb(), {DType::f32, tokens * n * n, true}),
          only(is_shifted, {DType::f32, tokens * n, false, 0.5, 0.1}),
          only(is_shifted && shape.has_gates(), {DType::f32, tokens * n, true})};
}

std::vector<Expectation> expect(const MhcProblem& problem, const QuantWorkload& quantised,
                                const InputReader& read) {
  const Shape& shape = problem.shape;
  const std::int64_t n = shape.streams;
  const std::int64_t h = shape.hidden;
  Site site{read(kFn, 0, shape.rows() * n * h), read(kBase, 0, shape.rows()),
            read(kScale, 0, shape.scales()), read(kWeight, 0, h)};
  site.comb_form = shape.comb_form;
  site.eps_outside = shape.eps_outside != 0;
  std::vector<Expectation> expected;
  for (std::int64_t t = problem.tokens - 1; t >= 0; t -= 1 + problem.tokens / 37) {
    Values residual = read(kResidual, t * n * h, n * h);
    if (shape.mixes()) {
      residual = reference_post(read(kX, t * h, h), residual, read(kPost, t * n, n),
                                read(kComb, t * n * n, n * n));
      expected.push_back({kResidualOut, t * n * h, residual});
      for (double& value : residual) value = round_to(shape.dtype, value);
    }
    if (shape.kind == Kind::post) continue;
    site.pre =
        shape.pre_form == PreForm::mean ? Values(n, 1.0 / shape.streams) : read(kPre, t * n, n);
    const Boundary boundary = reference_pre(residual, n, site, shape.dtype);
    if (shape.quant.is_on()) {
      quantised.expect(t, shape.dtype, boundary.out, expected);
    } else {
      expected.push_back({kOut, t * h, boundary.out, 2});
    }
    if (!shape.has_gates()) continue;
    expected.push_back({kPostOut, t * n, boundary.post, 1, 1e-4});
    if (!site.pre.empty()) expected.push_back({kPreOut, t * n, boundary.pre, 1, 1e-4});
    if (shape.has_comb()) expected.push_back({kCombOut, t * n * n, boundary.comb, 1, 1e-4});
  }
  return expected;
}

}  // namespace

template <>
Workload workload_for<Mhc>(const ops::Problem& whole, const MhcProblem& problem) {
  Workload workload;
  workload.buffers = buffers_of(problem.shape, problem.tokens);
  if (workload.buffers[kX].count > 0) workload.activations = {kX, kX};
  for (const std::size_t slot : {kResidual, kX, kResidualOut, kFn, kOut})
    workload.least_bytes += workload.buffers[slot].count * size_of(workload.buffers[slot].dtype);
  const QuantWorkload quantised(workload, problem.shape.quant, problem.tokens,
                                problem.shape.hidden);

  workload.call = [=](const Views& views) {
    const std::int64_t n = problem.shape.streams;
    const std::int64_t h = problem.shape.hidden;
    lathe_mhc_args args{};
    args.residual = views(kResidual, {n, h});
    args.x = views(kX, {h});
    args.post = views(kPost, {n});
    args.comb = views(kComb, {n, n});
    args.residual_out = views(kResidualOut, {n, h});
    args.fn = views(kFn, {n * h});
    args.base = views(kBase);
    args.scale = views(kScale);
    args.weight = views(kWeight);
    args.out = views(kOut, {h});
    args.post_out = views(kPostOut, {n});
    args.comb_out = views(kCombOut, {n, n});
    args.pre = views(kPre, {n});
    args.pre_out = views(kPreOut, {n});
    args.pre_form = static_cast<int>(problem.shape.pre_form);
    args.comb_form = static_cast<int>(problem.shape.comb_form);
    args.eps_outside = problem.shape.eps_outside;
    args.rms_eps = args.pre_eps = args.sinkhorn_eps = args.norm_eps = Site().rms_eps;
    quantised.give(args, views);
    return Invocation(whole.op(), args).complete(whole, views);
  };
  workload.expect = [=](const InputReader& read) { return expect(problem, quantised, read); };
  return workload;
}

}  // namespace lathe::tools
