#include <algorithm>
#include <utility>

#include "ops/norm/backward.h"
#include "ops/norm/forward.h"
#include "tools/bench/norm_reference.h"
#include "tools/bench/quant_workload.h"

namespace lathe::tools {
namespace {

using namespace norm;

constexpr double kEps = 1e-6;

// Rows from all over the batch, the first and the last among them.
bool is_sampled(std::int64_t row, const RowProblem& problem) {
  const std::int64_t samples = std::clamp((1 << 20) / problem.bare.hidden, 2, 256);
  return row % (problem.count / samples | 1) == 0 || row == problem.count - 1;
}

Buffer like_x(const RowProblem& problem, bool given, bool is_output, DType own = DType::none) {
  if (problem.bare.batched != 0)
    reject("the benchmark makes only dense rows, so it cannot take three_strides");
  if (!given) return {};
  const DType dtype = own == DType::none ? problem.bare.dtype : own;
  return {.dtype = dtype,
          .count = problem.count * problem.bare.hidden,
          .is_output = is_output,
          .misalignment = problem.aligned != 0 ? 0 : size_of(dtype)};
}

Buffer parameter(const RowProblem& problem, DType dtype, bool is_output) {
  if (dtype == DType::none) return {};
  return {dtype, problem.bare.hidden, is_output, 1, 0.25};
}

// Only the tensors like x count: the rest is small, and stays in cache.
std::int64_t least_bytes(std::span<const Buffer> like_x) {
  std::int64_t bytes = 0;
  for (const Buffer& buffer : like_x) bytes += buffer.count * size_of(buffer.dtype);
  return bytes;
}

}  // namespace

template <>
Workload workload_for<Forward>(const ops::Problem& whole, const ForwardProblem& own) {
  const std::int64_t heads = larger(own.options.joined, 1);
  RowProblem problem = own.rows;
  problem.count = round_up(problem.count, heads);
  enum : std::size_t { kX, kY, kResidual, kSum, kGate, kWeight, kBias };
  const ForwardOptions& options = own.options;
  const bool added = options.residual != 0;
  const bool gated = options.gate != Gate::none;
  Workload workload;
  workload.buffers = {like_x(problem, true, false),
                      like_x(problem, !options.quant.is_on(), true, options.out),
                      like_x(problem, added, false, options.sum),
                      like_x(problem, added, true, options.sum),
                      like_x(problem, gated, false),
                      parameter(problem, options.weight, false),
                      parameter(problem, options.bias, false)};
  workload.least_bytes = least_bytes(std::span(workload.buffers).first(kWeight));

  const std::int64_t n = problem.bare.hidden;
  const QuantWorkload quantised(workload, options.quant, problem.count / heads, heads * n);

  workload.call = [=](const Views& views) {
    const auto rows = [&](std::size_t slot) {
      return heads == 1 ? views(slot, {n}) : views(slot, {heads, n});
    };
    lathe_norm_args args{};
    args.x = rows(kX);
    args.out = rows(kY);
    args.residual = rows(kResidual);
    args.residual_out = rows(kSum);
    args.gate = rows(kGate);
    args.quant_axes = heads == 1 ? 0 : 2;
    quantised.give(args, views);
    args.weight = views(kWeight);
    args.bias = views(kBias);
    args.eps = kEps;
    return Invocation(whole.op(), args).complete(whole, views);
  };

  workload.expect = [=](const InputReader& read) {
    std::vector<Expectation> expected;
    Values token;
    for (std::int64_t row = 0; row < problem.count; ++row) {
      if (!is_sampled(row / heads * heads + heads - 1, problem)) continue;
      ForwardResult result =
          reference_forward(options, problem.bare.dtype, kEps,
                            {read(kX, row * n, n), read(kResidual, row * n, n),
                             read(kGate, row * n, n), read(kWeight, 0, n), read(kBias, 0, n)});
      if (added) expected.push_back({kSum, row * n, std::move(result.sum)});
      if (!options.quant.is_on()) {
        expected.push_back({kY, row * n, std::move(result.y), options.round_twice != 0 ? 3 : 1});
        continue;
      }
      token.insert(token.end(), result.y.begin(), result.y.end());
      if (row % heads == heads - 1)
        quantised.expect(row / heads, problem.bare.dtype, std::exchange(token, {}), expected);
    }
    return expected;
  };
  return workload;
}

template <>
Workload workload_for<Backward>(const ops::Problem& whole, const BackwardProblem& own) {
  const RowProblem& problem = own.rows;
  enum : std::size_t {
    kX,
    kDy,
    kDresidual,
    kDx,
    kGate,
    kDgate,
    kWeight,
    kBias,
    kDweight,
    kDbias,
    kMean,
    kRstd
  };
  const BackwardOptions& options = own.options;
  // The formulas hold for any statistics, so these are drawn like the other inputs.
  const DType statistics = accumulator_of(problem.bare.dtype);
  Workload workload;
  workload.buffers = {
      like_x(problem, true, false),
      like_x(problem, true, false),
      like_x(problem, options.residual != 0, false),
      like_x(problem, options.dx != 0, true),
      like_x(problem, options.is_gated(), false),
      like_x(problem, options.is_gated() && options.dx != 0, true),
      parameter(problem, options.weight, false),
      parameter(problem, options.bias, false),
      parameter(problem, own.dweight, true),
      parameter(problem, own.dbias, true),
      options.centred != 0 ? Buffer{statistics, problem.count, false, 0, 0.1} : Buffer{},
      {statistics, problem.count, false, 1, 0.1}};
  workload.activations = {kDy, kDy};
  workload.least_bytes = least_bytes(std::span(workload.buffers).first(kWeight));

  workload.call = [=](const Views& views) {
    lathe_norm_backward_args args{};
    args.x = views(kX, {problem.bare.hidden});
    args.dy = views(kDy, {problem.bare.hidden});
    args.dresidual = views(kDresidual, {problem.bare.hidden});
    args.dx = views(kDx, {problem.bare.hidden});
    args.weight = views(kWeight);
    args.gate = views(kGate, {problem.bare.hidden});
    args.dgate = views(kDgate, {problem.bare.hidden});
    args.bias = views(kBias);
    args.dweight = views(kDweight);
    args.dbias = views(kDbias);
    args.mean = views(kMean);
    args.rstd = views(kRstd);
    return Invocation(whole.op(), args).complete(whole, views);
  };

  workload.expect = [=](const InputReader& read) {
    const std::int64_t n = problem.bare.hidden;
    std::vector<Expectation> expected;
    Values dweight(n);
    Values dbias(n);
    BackwardRow input;
    input.bias = read(kBias, 0, n);
    input.weight = read(kWeight, 0, n);
    for (std::int64_t row = 0; row < problem.count; ++row) {
      input.x = read(kX, row * n, n);
      input.dy = read(kDy, row * n, n);
      input.gate = read(kGate, row * n, n);
      input.dresidual = read(kDresidual, row * n, n);
      input.mean = options.centred != 0 ? read(kMean, row, 1)[0] : 0;
      input.rstd = read(kRstd, row, 1)[0];
      Values dx = reference_backward(options, input, dweight, dbias);
      if (options.dx != 0 && is_sampled(row, problem)) {
        expected.push_back({kDx, row * n, {dx.begin(), dx.begin() + n}});
        if (options.is_gated()) expected.push_back({kDgate, row * n, {dx.begin() + n, dx.end()}});
      }
    }
    if (options.dweight != 0) expected.push_back({kDweight, 0, std::move(dweight)});
    if (options.dbias != 0) expected.push_back({kDbias, 0, std::move(dbias)});
    return expected;
  };
  return workload;
}

}  // namespace lathe::tools
