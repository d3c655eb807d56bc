#include "tools/bench/mhc_workload.h"
#include "base/dtype.h"
#include "ops/mhc/mhc.h"
#include "tools/bench/quant_workload.h"

namespace lathe::tools {
namespace {

using namespace mhc;
using namespace mhc_workload;

std::vector<Expectation> expect(const MhcProblem& problem, const QuantWorkload& quantised,
                                const InputReader& read) {
  const Shape& shape = problem.shape;
  const std::int64_t n = shape.streams;
  const std::int64_t h = shape.hidden;
  Site site = site_in(shape, read);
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
    auto args = site_args<lathe_mhc_args>(problem.shape, views);
    args.residual_out = views(kResidualOut, {n, h});
    args.out = views(kOut, {h});
    args.post_out = views(kPostOut, {n});
    args.comb_out = views(kCombOut, {n, n});
    args.pre_out = views(kPreOut, {n});
    quantised.give(args, views);
    return Invocation(whole.op(), args).complete(whole, views);
  };
  workload.expect = [=](const InputReader& read) { return expect(problem, quantised, read); };
  return workload;
}

}  // namespace lathe::tools
