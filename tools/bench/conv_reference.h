// The convolution in plain float64, for the benchmark and the tests.
#pragma once

#include <vector>

namespace lathe::conv {

using Values = std::vector<double>;

// `window` holds the last width - 1 inputs of each channel, and moves on by this token.
Values reference_convolution(Values& window, const Values& x, const Values& weight,
                             const Values& bias, bool silu);

}  // namespace lathe::conv
