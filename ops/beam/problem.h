// What the beam search planners are given.
#pragma once

#include <cstdint>

#include "beam/beam.h"

namespace lathe::beam {

inline constexpr int kMaxLength = 1 << 20;

struct Requests {
  static constexpr std::int64_t kMaxCount = 1 << 20;

  std::int64_t requests;
  bool aligned = true;  // any view has the same kernels

  std::int64_t& count() { return requests; }
};

// For log_softmax_topk, a request is a row.
struct SearchProblem : Requests {
  bool steps;
  int rows;  // of logits, for each request
  int k;
  int vocabulary;
  DType dtype;
  Bias bias;
};

struct SlotProblem : Requests {
  int results;  // that are finalized for each request; 0 for a reset
};

// Fails past the limits.
SlotLayout checked_layout(std::int64_t beams, std::int64_t max_length);

}  // namespace lathe::beam
