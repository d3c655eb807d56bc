#include "tools/bench/mhc_reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dtype.h"

namespace lathe::mhc {
namespace {

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

double inverse_rms(const Values& values, double eps) {
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  return 1 / std::sqrt(squares / static_cast<double>(values.size()) + eps);
}

void normalise(Values& matrix, std::size_t n, bool rows, double eps) {
  for (std::size_t line = 0; line < n; ++line) {
    const auto at = [&](std::size_t i) -> double& {
      return matrix[rows ? line * n + i : i * n + line];
    };
    double sum = eps;
    for (std::size_t i = 0; i < n; ++i) sum += at(i);
    for (std::size_t i = 0; i < n; ++i) at(i) /= sum;
  }
}

Values sinkhorn(Values matrix, std::size_t n, const Site& site) {
  for (double* row = matrix.data(); row < matrix.data() + n * n; row += n) {
    const double most = *std::max_element(row, row + n);
    for (std::size_t d = 0; d < n; ++d) row[d] = std::exp(row[d] - most);
  }
  normalise(matrix, n, true, 0);
  for (double& element : matrix) element += site.sinkhorn_eps;
  for (int i = 0; i < site.sinkhorn_iters; ++i) {
    if (i > 0) normalise(matrix, n, true, site.sinkhorn_eps);
    normalise(matrix, n, false, site.sinkhorn_eps);
  }
  return matrix;
}

}  // namespace

Values reference_post(const Values& x, const Values& residual, const Values& post,
                      const Values& comb) {
  const std::size_t n = post.size();
  Values mixed;
  for (std::size_t d = 0; d < n; ++d) {
    for (std::size_t h = 0; h < x.size(); ++h) {
      double& sum = mixed.emplace_back(post[d] * x[h]);
      for (std::size_t s = 0; s < n; ++s)
        sum += (comb.empty() ? (s == d ? 1 : 0) : comb[s * n + d]) * residual[s * x.size() + h];
    }
  }
  return mixed;
}

Boundary reference_pre(const Values& residual, std::size_t streams, const Site& site, DType dtype) {
  const std::size_t hidden = residual.size() / streams;
  const double rho = site.eps_outside ? 1 / (1 / inverse_rms(residual, 0) + site.rms_eps)
                                      : inverse_rms(residual, site.rms_eps);
  Boundary result{Values(hidden), {}, {}};
  for (std::size_t row = 0; row < site.base.size(); ++row) {
    const double z = rho * std::inner_product(residual.begin(), residual.end(),
                                              site.fn.data() + row * residual.size(), 0.0);
    const double logit = z * site.scale[smaller<std::size_t>(row / streams, 2)] + site.base[row];
    if (row < streams) {
      result.pre.push_back(sigmoid(logit) + site.pre_eps);
    } else if (row < 2 * streams) {
      result.post.push_back(site.post_mult * sigmoid(logit) +
                            (site.comb_form == CombForm::none ? site.pre_eps : 0));
    } else {
      result.comb.push_back(logit);
    }
  }
  if (!result.comb.empty()) result.comb = sinkhorn(result.comb, streams, site);
  for (std::size_t s = 0; site.comb_form == CombForm::transposed && s < streams; ++s) {
    for (std::size_t d = 0; d < s; ++d)
      std::swap(result.comb[s * streams + d], result.comb[d * streams + s]);
  }
  const Values& pre = site.pre.empty() ? result.pre : site.pre;
  for (std::size_t i = 0; i < residual.size(); ++i)
    result.out[i % hidden] += pre[i / hidden] * residual[i];
  if (!site.weight.empty()) {
    for (double& value : result.out) value = round_to(dtype, value);
    const double factor = inverse_rms(result.out, site.norm_eps);
    for (std::size_t h = 0; h < hidden; ++h) result.out[h] *= factor * site.weight[h];
  }
  return result;
}

}  // namespace lathe::mhc
