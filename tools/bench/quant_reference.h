// The quantiser as a separate, plain step. Its formulas are defined in fp32, and so is this.
#pragma once

#include <cmath>
#include <vector>

#include "common/quant.h"

namespace lathe::tools {

struct QuantSettings {
  QuantConfig config;
  float given_scale = 1;
  float floor = 1e-10F;
  float ceiling = INFINITY;
  bool power_of_two = false;
};

// The numbers that the tensors hold: for NVFP4 the bytes of pairs, and for MXFP8 the exponents.
struct QuantisedToken {
  std::vector<double> codes;
  std::vector<double> scales;
};

// It rounds the result to `dtype` first.
QuantisedToken reference_quantise(const QuantSettings& settings, DType dtype,
                                  const std::vector<double>& result);

}  // namespace lathe::tools
