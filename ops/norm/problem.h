// Everything that a norm's planner may look at.
#pragma once

#include <cstdint>

#include "norm/backward.h"
#include "norm/forward.h"

namespace lathe::norm {

enum class Kind { rms, layer };

template <class Options>
Kind kind_of(const Options& options) {
  return options.centred != 0 ? Kind::layer : Kind::rms;
}

constexpr std::int64_t kMaxHidden = std::int64_t{1} << 26;
constexpr std::int64_t kMaxRows = (std::int64_t{1} << 31) - 1;

struct RowProblem {
  std::int64_t rows;
  int hidden;
  DType dtype;
  bool aligned;  // all pointers and strides are multiples of 16 bytes
  bool batch_invariant;

  int row_bytes() const { return hidden * size_of(dtype); }
  int vectors() const { return ceil_div(row_bytes(), kWordBytes); }
};

struct ForwardProblem : RowProblem {
  ForwardOptions options;
};

struct BackwardProblem : RowProblem {
  BackwardOptions options;
  DType dweight;
  DType dbias;
  std::int64_t weight_heads;
};

}  // namespace lathe::norm
