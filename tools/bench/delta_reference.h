// The gated delta rule in plain float64, for the benchmark and the tests.
#pragma once

#include <vector>

namespace lathe::delta {

using Values = std::vector<double>;

// The relative error that the chunked form may have.
constexpr double kChunkedTolerance = 0.005;

// One token of one head.
struct RuleToken {
  Values q;
  Values k;
  Values v;
  Values alpha;  // one, or one for each column
  double beta;
};

// Updates the state of V rows and K columns, and returns the output.
Values reference_step(Values& state, RuleToken token, bool l2norm, double scale);

// For one sequence from a state of zeros, with the L2 norm. Each member of a result is the gradient
// of that member, but `alpha` is that of its logarithm.
std::vector<RuleToken> reference_gradients(const std::vector<RuleToken>& tokens,
                                           const std::vector<Values>& douts, double scale);

}  // namespace lathe::delta
