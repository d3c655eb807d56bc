#include "tools/bench/delta_reference.h"

#include <array>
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

namespace {

// Returns the factor.
double make_unit(Values& x) {
  const double factor = 1 / std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 1e-6));
  for (double& value : x) value *= factor;
  return factor;
}

void undo_unit(Values& gradient, const Values& unit, double factor) {
  const double along = std::inner_product(unit.begin(), unit.end(), gradient.begin(), 0.0);
  for (std::size_t i = 0; i < unit.size(); ++i)
    gradient[i] = factor * (gradient[i] - along * unit[i]);
}

// `d` is the gradient of the state after the token, and becomes that of the one before.
RuleToken undo_step(Values state, Values& d, RuleToken token, const Values& dout, double scale) {
  const std::size_t size = token.k.size();
  const auto decay = [&](std::size_t column) { return column % token.alpha.size(); };
  const std::array factors{make_unit(token.q), make_unit(token.k)};
  RuleToken found{Values(size), Values(size), Values(token.v.size()), Values(token.alpha.size()),
                  0};
  for (std::size_t row = 0; row < token.v.size(); ++row) {
    double* s = &state[row * size];
    double* own = &d[row * size];
    double x = token.v[row];
    double y = 0;
    for (std::size_t i = 0; i < size; ++i) {
      s[i] *= token.alpha[decay(i)];
      own[i] += scale * dout[row] * token.q[i];
      x -= s[i] * token.k[i];
      y += own[i] * token.k[i];
    }
    found.v[row] = token.beta * y;
    found.beta += x * y;
    for (std::size_t i = 0; i < size; ++i) {
      found.q[i] += scale * dout[row] * (s[i] + token.beta * x * token.k[i]);
      found.k[i] += token.beta * (x * own[i] - y * s[i]);
      own[i] -= token.beta * y * token.k[i];
      found.alpha[decay(i)] += own[i] * s[i];
      own[i] *= token.alpha[decay(i)];
    }
  }
  undo_unit(found.q, token.q, factors[0]);
  undo_unit(found.k, token.k, factors[1]);
  return found;
}

}  // namespace

// All states would take gigabytes, so those of a stretch are worked out again from its first.
std::vector<RuleToken> reference_gradients(const std::vector<RuleToken>& tokens,
                                           const std::vector<Values>& douts, double scale) {
  constexpr std::size_t kStretch = 128;
  Values state(tokens[0].k.size() * tokens[0].v.size());
  Values gradient = state;
  std::vector<Values> firsts;
  for (std::size_t t = 0; t < tokens.size(); ++t) {
    if (t % kStretch == 0) firsts.push_back(state);
    reference_step(state, tokens[t], true, scale);
  }
  std::vector<RuleToken> found(tokens.size());
  for (std::size_t end = tokens.size(); end > 0; firsts.pop_back()) {
    const std::size_t first = (end - 1) / kStretch * kStretch;
    std::vector<Values> states{firsts.back()};
    for (std::size_t t = first; t + 1 < end; ++t)
      reference_step(states.emplace_back(Values(states.back())), tokens[t], true, scale);
    for (; end > first; --end)
      found[end - 1] =
          undo_step(states[end - 1 - first], gradient, tokens[end - 1], douts[end - 1], scale);
  }
  return found;
}

}  // namespace lathe::delta
