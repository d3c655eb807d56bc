// The forward outputs' buffers hold their gradients. The streams' gradient is checked at some of
// its elements, against differences of the forward reference.
#include <numeric>

#include "ops/mhc/backward.h"
#include "tools/bench/mhc_workload.h"

namespace lathe::tools {
namespace {

using namespace mhc_workload;

// A gradient's buffer is this far past its input's.
constexpr std::size_t kToGradient = kForwardBuffers;
constexpr std::size_t kMixedStreams = 2 * kForwardBuffers;
constexpr std::size_t kProjection = kMixedStreams + 1;

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// There is no forward call to give the projection. So all tokens have the same streams, and those
// and fn are small multiples of a power of two, which every dtype holds exactly.
void set_projection(const Shape& shape, std::int64_t tokens, std::vector<Buffer>& buffers) {
  Values& streams = buffers[kResidual].pattern;
  Values& fn = buffers[kFn].pattern;
  for (std::int64_t i = 0; i < std::int64_t{shape.streams} * shape.hidden; ++i)
    streams.push_back(static_cast<double>(i * i % 61 - 32) / 16);
  for (std::int64_t i = 0; i < 4099; ++i) fn.push_back(static_cast<double>(i * i % 47 - 23) / 256);
  Values sums(shape.rows());
  for (std::size_t i = 0; i < sums.size() * streams.size(); ++i)
    sums[i / streams.size()] += fn[i % fn.size()] * streams[i % streams.size()];
  sums.push_back(dot(streams, streams));
  buffers[kProjection] = {DType::f32, tokens * std::ssize(sums), false, 0, 0, 0, sums};
}

// Likewise for residual_out, the streams pass through unmixed.
void pass_streams_through(const Shape& shape, std::vector<Buffer>& buffers) {
  buffers[kPost].pattern = {0};
  buffers[kComb].pattern.resize(std::size_t{1} * shape.streams * shape.streams);
  for (int s = 0; s < shape.streams; ++s) buffers[kComb].pattern[s * (shape.streams + 1)] = 1;
  buffers[kMixedStreams] = buffers[kResidual];
}

Expectation expect_token(const Shape& shape, std::int64_t t, const InputReader& read) {
  constexpr double kStep = 1e-5;
  const std::int64_t n = shape.streams;
  const std::int64_t h = shape.hidden;
  Site site = site_in(shape, read);
  site.pre =
      shape.pre_form == PreForm::mean ? Values(n, 1.0 / shape.streams) : read(kPre, t * n, n);
  const auto loss = [&](Values streams) {
    double sum = 0;
    if (shape.mixes()) {
      streams = reference_post(read(kX, t * h, h), streams, read(kPost, t * n, n),
                               read(kComb, t * n * n, n * n));
      sum = dot(read(kResidualOut, t * n * h, n * h), streams);
    }
    if (shape.kind == Kind::post) return sum;
    const Boundary found = reference_pre(streams, n, site, DType::f64);
    return sum + dot(read(kOut, t * h, h), found.out) + dot(read(kPostOut, t * n, n), found.post) +
           dot(read(kCombOut, t * n * n, n * n), found.comb) +
           dot(read(kPreOut, t * n, n), found.pre);
  };
  Values streams = read(kResidual, t * n * h, n * h);
  const double before = loss(streams);
  const std::int64_t first = n * h - 16;
  Expectation expected{kToGradient + kResidual, t * n * h + first, {}, 1, 0.01};
  for (std::int64_t i = first; i < n * h; ++i) {
    streams[i] += kStep;
    expected.values.push_back((loss(streams) - before) / kStep);
    streams[i] -= kStep;
  }
  return expected;
}

}  // namespace

template <>
Workload workload_for<mhc::Backward>(const ops::Problem& whole,
                                     const mhc::BackwardProblem& problem) {
  const Shape shape = problem.shape;
  Workload workload;
  std::vector<Buffer>& buffers = workload.buffers = buffers_of(shape, problem.tokens);
  buffers.resize(kProjection + 1);
  for (std::size_t i = 0; i < kForwardBuffers; ++i) {
    if (!buffers[i].is_output)
      buffers[kToGradient + i] = {buffers[i].dtype, buffers[i].count, true};
    buffers[i].is_output = false;
  }
  for (const std::size_t slot : std::initializer_list<std::size_t>{
           kResidual, kX, kResidualOut, kOut, kToGradient + kResidual, kToGradient + kX})
    workload.least_bytes += buffers[slot].count * size_of(buffers[slot].dtype);
  if (shape.projects()) set_projection(shape, problem.tokens, buffers);
  if (shape.kind == Kind::fused) pass_streams_through(shape, buffers);

  workload.call = [=](const Views& views) {
    const std::int64_t n = shape.streams;
    const std::int64_t h = shape.hidden;
    auto args = site_args<lathe_mhc_backward_args>(shape, views);
    args.residual_out = views(kMixedStreams, {n, h});
    args.projection = views(kProjection, {shape.rows() + 1});
    args.dresidual_out = views(kResidualOut, {n, h});
    args.dout = views(kOut, {h});
    args.dpost_out = views(kPostOut, {n});
    args.dcomb_out = views(kCombOut, {n, n});
    args.dpre_out = views(kPreOut, {n});
    args.dresidual = views(kToGradient + kResidual, {n, h});
    args.dx = views(kToGradient + kX, {h});
    args.dpost = views(kToGradient + kPost, {n});
    args.dcomb = views(kToGradient + kComb, {n, n});
    args.dfn = views(kToGradient + kFn, {n * h});
    args.dbase = views(kToGradient + kBase);
    args.dscale = views(kToGradient + kScale);
    args.dweight = views(kToGradient + kWeight);
    args.dpre = views(kToGradient + kPre, {n});
    return Invocation(whole.op(), args).complete(whole, views);
  };
  workload.expect = [=](const InputReader& read) {
    return std::vector{expect_token(shape, 0, read), expect_token(shape, problem.tokens - 1, read)};
  };
  return workload;
}

}  // namespace lathe::tools
