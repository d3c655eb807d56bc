// The norms in plain float64, one row at a time. An empty vector is an absent tensor.
#pragma once

#include <vector>

#include "norm/backward.h"
#include "norm/forward.h"

namespace lathe::norm {

using Values = std::vector<double>;

struct ForwardRow {
  Values x;
  Values residual;
  Values gate;
  Values weight;
  Values bias;
};

struct ForwardResult {
  Values y;  // before its last rounding
  Values sum;
  double mean = 0;
  double variance = 0;
  double rstd = 0;
};

ForwardResult reference_forward(const ForwardOptions& options, DType dtype, double eps,
                                const ForwardRow& row);

struct BackwardRow {
  Values x;
  Values dy;
  Values dresidual;
  Values weight;
  double mean = 0;
  double rstd = 0;
  Values gate = {};
  Values bias = {};
};

// Returns dx and then any dgate, and adds the row's share to dweight and dbias.
Values reference_backward(const BackwardOptions& options, const BackwardRow& row, Values& dweight,
                          Values& dbias);

}  // namespace lathe::norm
