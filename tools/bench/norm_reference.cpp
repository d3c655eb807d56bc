#include "tools/bench/norm_reference.h"

#include <cmath>

#include "base/dtype.h"

namespace lathe::norm {
namespace {

double sigmoid(double z) { return 1 / (1 + std::exp(-z)); }

}  // namespace

ForwardResult reference_forward(const ForwardOptions& options, DType dtype, double eps,
                                const ForwardRow& row) {
  const std::size_t n = row.x.size();
  ForwardResult result{.y = Values(n), .sum = row.x};
  for (std::size_t i = 0; i < row.residual.size(); ++i) {
    result.sum[i] = round_to(options.sum, row.x[i] + row.residual[i]);
  }
  Values input = result.sum;
  if (options.gate == Gate::silu_before) {
    for (std::size_t i = 0; i < n; ++i) input[i] *= row.gate[i] * sigmoid(row.gate[i]);
  }

  // Long sums, so that this is a reference for fp64 kernels too.
  long double total = 0;
  for (const double value : input) total += value;
  const long double mean = options.centred != 0 ? total / n : 0;
  long double squares = 0;
  for (const double value : input) squares += (value - mean) * (value - mean);
  result.mean = static_cast<double>(mean);
  result.variance = static_cast<double>(squares / n);
  result.rstd = 1 / std::sqrt(result.variance + eps);

  const auto between = [&](double value) {
    return options.round_twice != 0 ? round_to(dtype, value) : value;
  };
  for (std::size_t i = 0; i < n; ++i) {
    double y = between(static_cast<double>(input[i] - mean) * result.rstd);
    if (!row.weight.empty()) y *= row.weight[i] + options.weight_offset;
    if (!row.bias.empty()) y += row.bias[i];
    if (options.gate == Gate::silu) y = between(y) * row.gate[i] * sigmoid(row.gate[i]);
    if (options.gate == Gate::sigmoid) y = between(y) * sigmoid(row.gate[i]);
    result.y[i] = y;
  }
  return result;
}

Values reference_backward(const BackwardOptions& options, const BackwardRow& row, Values& dweight,
                          Values& dbias) {
  const std::size_t n = row.x.size();
  Values before(n, 1);  // the gate's factor on the input
  Values after(n, 1);
  Values slope(n);
  for (std::size_t i = 0; i < row.gate.size(); ++i) {
    const double z = row.gate[i];
    const double s = sigmoid(z);
    (options.gates_output() ? after : before)[i] = options.gate == Gate::sigmoid ? s : z * s;
    slope[i] = options.gate == Gate::sigmoid ? s * (1 - s) : s + z * s * (1 - s);
  }
  const auto u = [&](std::size_t i) { return (row.x[i] * before[i] - row.mean) * row.rstd; };
  const auto w = [&](std::size_t i) {
    return row.weight.empty() ? 1 : row.weight[i] + options.weight_offset;
  };
  const auto g = [&](std::size_t i) { return row.dy[i] * after[i] * w(i); };
  double mean_g = 0;
  double mean_gu = 0;
  for (std::size_t i = 0; i < n; ++i) {
    mean_g += g(i);
    mean_gu += g(i) * u(i);
    dweight[i] += row.dy[i] * after[i] * u(i);
    dbias[i] += row.dy[i] * after[i];
  }
  mean_g = options.centred != 0 ? mean_g / static_cast<double>(n) : 0;
  mean_gu /= static_cast<double>(n);
  Values dx(n);
  for (std::size_t i = 0; i < n; ++i) {
    const double of_input = row.rstd * (g(i) - mean_g - u(i) * mean_gu);
    const double y = u(i) * w(i) + (row.bias.empty() ? 0 : row.bias[i]);
    if (options.is_gated())
      dx.push_back(slope[i] * (options.gates_output() ? row.dy[i] * y : of_input * row.x[i]));
    dx[i] = of_input * before[i];
    if (!row.dresidual.empty()) dx[i] += row.dresidual[i];
  }
  return dx;
}

}  // namespace lathe::norm
