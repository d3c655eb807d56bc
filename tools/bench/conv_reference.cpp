#include "tools/bench/conv_reference.h"

#include <cmath>
#include <numeric>

namespace lathe::conv {

Values reference_convolution(Values& window, const Values& x, const Values& weight,
                             const Values& bias, bool silu) {
  const std::size_t kept = window.size() / x.size();
  Values out(x.size());
  for (std::size_t c = 0; c < x.size(); ++c) {
    double* inputs = &window[c * kept];
    const double* filter = &weight[c * (kept + 1)];
    const double sum = std::inner_product(inputs, inputs + kept, filter, filter[kept] * x[c]) +
                       (bias.empty() ? 0 : bias[c]);
    out[c] = silu ? sum / (1 + std::exp(-sum)) : sum;
    for (std::size_t j = 0; j < kept; ++j) inputs[j] = j + 1 < kept ? inputs[j + 1] : x[c];
  }
  return out;
}

}  // namespace lathe::conv
