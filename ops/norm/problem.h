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
  static constexpr bool kForcedFromPortable = true;

  std::int64_t rows;
  int hidden;
  DType dtype;
  bool aligned;  // all pointers and strides are multiples of 16 bytes
  bool batch_invariant;
  bool portable = false;  // see ops/common/planning.h

  // One thread's worth: a planner fills in the rest.
  RowLayout bare_layout() const {
    const bool whole_words = aligned && hidden * size_of(dtype) % kWordBytes == 0;
    const Cut cut = whole_words ? Cut::aligned : batch_invariant ? Cut::fixed : Cut::peeled;
    return {hidden, dtype, cut, 1, 1, 1, 1};
  }

  static constexpr std::int64_t kMaxCount = kMaxRows;
  std::int64_t& count() { return rows; }

  int vectors() const { return bare_layout().vectors(); }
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
