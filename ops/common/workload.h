// What the benchmark needs to know to run and check one problem.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "common/types.h"
#include "jit/runtime.h"

namespace lathe::ops {

struct Buffer {
  DType dtype = DType::none;  // none: the op is given no such tensor
  std::int64_t count = 0;
  bool is_output = false;
  double mean = 0;  // of an input's normal distribution
  double deviation = 1;
  int misalignment = 0;              // bytes past an aligned address
  std::vector<double> pattern = {};  // repeated in place of random values, for indices
};

// Some elements of an output, as the float64 reference has them.
struct Expectation {
  std::size_t buffer;
  std::int64_t first;
  std::vector<double> values;
  int roundings = 1;
};

struct Call {
  jit::Runtime& runtime;
  std::span<void* const> buffers;
  void* workspace;
  std::size_t workspace_bytes;
  const char* config;
  CUstream stream;
};

// Gives `count` elements of an input from `first` on, and none for an absent one.
using InputReader =
    std::function<std::vector<double>(std::size_t buffer, std::int64_t first, std::int64_t count)>;

struct Workload {
  std::vector<Buffer> buffers;
  std::int64_t least_bytes = 0;  // that any kernel for this problem must move
  double tolerance = 0;          // relative; zero for that of the outputs' roundings
  std::function<void(const Call&)> run;
  std::function<std::vector<Expectation>(const InputReader&)> expect;
};

}  // namespace lathe::ops
