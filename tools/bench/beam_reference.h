// The rules in float64, for one request.
#pragma once

#include <cstddef>
#include <vector>

#include "beam/beam.h"

namespace lathe::beam {

using Values = std::vector<double>;

// With its bias, if that is not empty. A row that has no finite log-sum-exp gives only -inf.
Values reference_log_probs(Values logits, const Values& bias, Bias place);

// The k best tokens, without those at -inf.
std::vector<int> reference_top(const Values& log_probs, std::size_t k);

struct ReferenceSearch {
  struct Options {
    int beams = 4;
    int max_steps = 8;
    std::vector<int> ends = {};
    double length_penalty = 1;
    Stopping stopping = Stopping::heuristic;
    double diversity_rate = 0;
    bool pooled = true;
  };

  struct Path {
    std::vector<int> tokens;
    Values log_probs;
    double cum = 0;
    double score = 0;
    int parent = 0;
    bool finished = false;
  };

  // A row for each beam, or one for all.
  void step(const std::vector<Values>& log_probs, bool stop = false);

  Options options;
  std::vector<Path> beams{1};  // the live ones
  std::vector<Path> pool = {};
  int steps = 0;
  bool done = false;
  // The least gap between two unequal numbers whose order has mattered, for their size.
  double margin = 1;
};

}  // namespace lathe::beam
