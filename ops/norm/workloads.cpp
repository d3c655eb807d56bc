#include "ops/norm/workloads.h"

#include "ops/norm/calls.h"
#include "ops/norm/reference.h"

namespace lathe::norm {
namespace {

constexpr double kEps = 1e-6;

// Rows from all over the batch, the first and the last among them.
bool is_sampled(std::int64_t row, const RowProblem& problem) {
  const std::int64_t samples = std::clamp((1 << 20) / problem.hidden, 2, 256);
  return row % (problem.rows / samples | 1) == 0 || row == problem.rows - 1;
}

ops::Buffer like_x(const RowProblem& problem, bool given, bool is_output) {
  if (!given) return {};
  return {.dtype = problem.dtype,
          .count = problem.rows * problem.hidden,
          .is_output = is_output,
          .misalignment = problem.aligned ? 0 : size_of(problem.dtype)};
}

ops::Buffer parameter(const RowProblem& problem, DType dtype, bool is_output) {
  if (dtype == DType::none) return {};
  return {dtype, problem.hidden, is_output, 1, 0.25};
}

// Only the tensors like x count: the rest is small, and stays in cache.
std::int64_t least_bytes(const RowProblem& problem, int tensors) {
  return tensors * problem.rows * problem.hidden * size_of(problem.dtype);
}

// Views of one set of a workload's buffers.
struct Views {
  const RowProblem& problem;
  const std::vector<ops::Buffer>& buffers;
  const ops::Call& call;

  lathe_tensor vector(std::size_t slot) const {
    if (buffers[slot].dtype == DType::none) return {};
    return lathe_vector(call.buffers[slot], static_cast<lathe_dtype>(buffers[slot].dtype),
                        buffers[slot].count);
  }

  lathe_tensor matrix(std::size_t slot) const {
    if (buffers[slot].dtype == DType::none) return {};
    return lathe_matrix(call.buffers[slot], static_cast<lathe_dtype>(problem.dtype), problem.rows,
                        problem.hidden);
  }
};

}  // namespace

ops::Workload workload_for(const ForwardProblem& problem) {
  enum : std::size_t { kX, kY, kResidual, kSum, kGate, kWeight, kBias };
  const ForwardOptions& options = problem.options;
  const bool added = options.residual != 0;
  const bool gated = options.gate != Gate::none;
  ops::Workload workload;
  workload.buffers = {
      like_x(problem, true, false),           like_x(problem, true, true),
      like_x(problem, added, false),          like_x(problem, added, true),
      like_x(problem, gated, false),          parameter(problem, options.weight, false),
      parameter(problem, options.bias, false)};
  workload.least_bytes = least_bytes(problem, 2 + (added ? 2 : 0) + (gated ? 1 : 0));

  workload.run = [=, buffers = workload.buffers](const ops::Call& call) {
    const Views views{problem, buffers, call};
    lathe_norm_args args{};
    args.x = views.matrix(kX);
    args.out = views.matrix(kY);
    args.residual = views.matrix(kResidual);
    args.residual_out = views.matrix(kSum);
    args.gate = views.matrix(kGate);
    args.weight = views.vector(kWeight);
    args.bias = views.vector(kBias);
    args.eps = kEps;
    args.weight_offset = options.weight_offset;
    args.gate_mode = static_cast<int>(options.gate);
    args.rounding = options.round_twice;
    args.batch_invariant = problem.batch_invariant;
    args.config = call.config;
    launch(call.runtime, kind_of(options), args, call.stream);
  };

  workload.expect = [=](const ops::InputReader& read) {
    const std::int64_t n = problem.hidden;
    std::vector<ops::Expectation> expected;
    for (std::int64_t row = 0; row < problem.rows; ++row) {
      if (!is_sampled(row, problem)) continue;
      ForwardResult result =
          reference_forward(options, problem.dtype, kEps,
                            {read(kX, row * n, n), read(kResidual, row * n, n),
                             read(kGate, row * n, n), read(kWeight, 0, n), read(kBias, 0, n)});
      expected.push_back({kY, row * n, std::move(result.y), options.round_twice != 0 ? 3 : 1});
      if (added) expected.push_back({kSum, row * n, std::move(result.sum)});
    }
    return expected;
  };
  return workload;
}

ops::Workload workload_for(const BackwardProblem& problem) {
  enum : std::size_t { kX, kDy, kDresidual, kDx, kWeight, kDweight, kDbias, kMean, kRstd };
  const BackwardOptions& options = problem.options;
  // The formulas hold for any statistics, so these are drawn like the other inputs.
  const DType statistics = accumulator_of(problem.dtype);
  ops::Workload workload;
  workload.buffers = {
      like_x(problem, true, false),
      like_x(problem, true, false),
      like_x(problem, options.residual != 0, false),
      like_x(problem, options.dx != 0, true),
      parameter(problem, options.weight, false),
      parameter(problem, problem.dweight, true),
      parameter(problem, problem.dbias, true),
      options.centred != 0 ? ops::Buffer{statistics, problem.rows, false, 0, 0.1} : ops::Buffer{},
      {statistics, problem.rows, false, 1, 0.1}};
  workload.least_bytes = least_bytes(problem, options.inputs() + options.dx);

  workload.run = [=, buffers = workload.buffers](const ops::Call& call) {
    const Views views{problem, buffers, call};
    lathe_norm_backward_args args{};
    args.x = views.matrix(kX);
    args.dy = views.matrix(kDy);
    args.dresidual = views.matrix(kDresidual);
    args.dx = views.matrix(kDx);
    args.weight = views.vector(kWeight);
    args.dweight = views.vector(kDweight);
    args.dbias = views.vector(kDbias);
    args.mean = views.vector(kMean);
    args.rstd = views.vector(kRstd);
    args.weight_offset = options.weight_offset;
    args.batch_invariant = problem.batch_invariant;
    args.config = call.config;
    args.workspace = call.workspace;
    args.workspace_bytes = call.workspace_bytes;
    launch(call.runtime, kind_of(options), args, call.stream);
  };

  workload.expect = [=](const ops::InputReader& read) {
    const std::int64_t n = problem.hidden;
    std::vector<ops::Expectation> expected;
    Values dweight(n);
    Values dbias(n);
    BackwardRow input;
    input.weight = read(kWeight, 0, n);
    for (std::int64_t row = 0; row < problem.rows; ++row) {
      input.x = read(kX, row * n, n);
      input.dy = read(kDy, row * n, n);
      input.dresidual = read(kDresidual, row * n, n);
      input.mean = options.centred != 0 ? read(kMean, row, 1)[0] : 0;
      input.rstd = read(kRstd, row, 1)[0];
      Values dx = reference_backward(options, input, dweight, dbias);
      if (options.dx != 0 && is_sampled(row, problem)) {
        expected.push_back({kDx, row * n, std::move(dx)});
      }
    }
    if (options.dweight != 0) expected.push_back({kDweight, 0, std::move(dweight)});
    if (options.dbias != 0) expected.push_back({kDbias, 0, std::move(dbias)});
    return expected;
  };
  return workload;
}

}  // namespace lathe::norm
