// Every gradient of packed sequences of equal length, with no windows.
#include <cmath>

#include "ops/conv/backward.h"
#include "tools/bench/batch_workload.h"

namespace lathe::tools {
namespace {

using namespace conv;
using Values = std::vector<double>;

enum : std::size_t { kBounds, kInput, kDy, kDx, kWeight, kBias, kDweight, kDbias };

// Adds one sequence's share to dweight and dbias, and returns its dx.
Values reference(const ConvShape& shape, const Values& x, const Values& dy, const Values& weight,
                 const Values& bias, Values& dweight, Values& dbias) {
  Values dx(x.size());
  for (std::int64_t at = 0; at < std::ssize(x); ++at) {
    const std::int64_t c = at % shape.channels;
    const auto for_each_tap = [&](const auto& visit) {
      for (std::int64_t j = 0; j < shape.width; ++j) {
        const std::int64_t input = at - (shape.window() - j) * shape.channels;
        if (input >= 0) visit(c * shape.width + j, input);
      }
    };
    double y = bias.empty() ? 0 : bias[c];
    for_each_tap([&](std::int64_t tap, std::int64_t input) { y += weight[tap] * x[input]; });
    const double gate = 1 / (1 + std::exp(-y));
    const double e = shape.silu != 0 ? dy[at] * gate * (1 + y * (1 - gate)) : dy[at];
    dbias[c] += e;
    for_each_tap([&](std::int64_t tap, std::int64_t input) {
      dweight[tap] += e * x[input];
      dx[input] += e * weight[tap];
    });
  }
  return dx;
}

}  // namespace

template <>
Workload workload_for<Backward>(const ops::Problem& whole, const BackwardProblem& problem) {
  const Lengths batch(problem.batch, true);
  const ConvShape shape = problem.shape;
  const std::int64_t channels = shape.channels;
  const std::int64_t taps = channels * shape.width;
  const std::int64_t biases = shape.bias == DType::none ? 0 : channels;
  const std::int64_t elements = batch.tokens() * channels;
  const bool trains = problem.frozen == 0;
  Workload workload;
  workload.buffers = {
      counting(batch.sequences + 1, 0, batch.length),
      {shape.dtype, elements, false, 0, 1, problem.batch.aligned != 0 ? 0 : size_of(shape.dtype)},
      {shape.dtype, elements},
      {shape.dtype, elements, true},
      {shape.weight, taps, false, 0, 0.5},
      {shape.bias, biases},
      trains ? Buffer{shape.weight, taps, true} : Buffer{},
      trains ? Buffer{shape.bias, biases, true} : Buffer{}};
  workload.activations = {kDy, kDy};
  workload.least_bytes = 3 * elements * size_of(shape.dtype);

  workload.call = [=](const Views& views) {
    lathe_causal_conv1d_backward_args args{};
    args.cu_seqlens = views(kBounds);
    args.x = views(kInput, {channels});
    args.dy = views(kDy, {channels});
    args.dx = views(kDx, {channels});
    args.weight = views(kWeight, {shape.width});
    args.bias = views(kBias);
    args.dweight = views(kDweight, {shape.width});
    args.dbias = views(kDbias);
    return Invocation(whole.op(), args).complete(whole, views);
  };

  workload.expect = [=](const InputReader& read) {
    const std::int64_t size = batch.length * channels;
    const Values weight = read(kWeight, 0, taps);
    const Values bias = read(kBias, 0, channels);
    Values dweight(taps);
    Values dbias(channels);
    std::vector<Expectation> expected;
    for (std::int64_t n = 0; n < batch.sequences; ++n) {
      Values dx = reference(shape, read(kInput, n * size, size), read(kDy, n * size, size), weight,
                            bias, dweight, dbias);
      if (batch.is_sampled(n)) expected.push_back({kDx, n * size, std::move(dx)});
    }
    if (trains) expected.push_back({kDweight, 0, std::move(dweight)});
    if (trains && biases > 0) expected.push_back({kDbias, 0, std::move(dbias)});
    return expected;
  };
  return workload;
}

}  // namespace lathe::tools
