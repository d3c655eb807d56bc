#include "tools/bench/delta_reference.h"

#include <cmath>
#include <numeric>

namespace lathe::delta {
namespace {

double dot(const double* row, const Values& other) {
  return std::inner_product(other.begin(), other.end(), row, 0.0);
}

void normalise(Values& values) {
  const double length = std::sqrt(dot(values.data(), values) + 1e-6);
  for (double& value : values) value /= length;
}

}  // namespace

Values reference_step(Values& state, RuleToken token, bool l2norm, double scale) {
  if (l2norm) {
    normalise(token.q);
    normalise(token.k);
  }
  for (std::size_t i = 0; i < state.size(); ++i) state[i] *= token.alpha[i % token.alpha.size()];
  Values out(token.v.size());
  for (std::size_t i = 0; i < out.size(); ++i) {
    double* row = &state[i * token.k.size()];
    const double u = token.beta * (token.v[i] - dot(row, token.k));
    for (std::size_t j = 0; j < token.k.size(); ++j) row[j] += u * token.k[j];
    out[i] = scale * dot(row, token.q);
  }
  return out;
}

}  // namespace lathe::delta
