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
  double tolerance = 0;  // relative; zero for that of the roundings
};

struct Call {
  jit::Runtime& runtime;
  std::span<void* const> buffers;
  void* workspace;
  std::size_t workspace_bytes;
  const char* config;
  CUstream stream;
};

// Views of one set of a workload's buffers.
struct Views {
  const std::vector<Buffer>& buffers;
  const Call& call;

  // The first axis takes up the rest.
  lathe_tensor operator()(std::size_t slot, std::initializer_list<std::int64_t> rest = {}) const {
    if (buffers[slot].dtype == DType::none) return {};
    std::vector<std::int64_t> shape{buffers[slot].count};
    shape.insert(shape.end(), rest);
    for (const std::int64_t size : rest) shape[0] /= size;
    return lathe_contiguous(call.buffers[slot], static_cast<lathe_dtype>(buffers[slot].dtype),
                            static_cast<int>(shape.size()), shape.data());
  }
};

// Gives `count` elements of an input from `first` on, and none for an absent one.
using InputReader =
    std::function<std::vector<double>(std::size_t buffer, std::int64_t first, std::int64_t count)>;

struct Workload {
  std::vector<Buffer> buffers;
  std::int64_t least_bytes = 0;  // that any kernel for this problem must move
  bool only_reads = false;       // those bytes; else half of them are written
  std::function<void(const Call&)> run;
  // For an op with a state: brings that to where one run gives the expected results.
  std::function<void(const Call&)> restart;
  std::function<std::vector<Expectation>(const InputReader&)> expect;
};

}  // namespace lathe::ops
