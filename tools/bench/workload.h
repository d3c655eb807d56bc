// What the benchmark needs to know to run and check one problem.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "ops/core/problem.h"
#include "ops/core/serving.h"

namespace lathe::tools {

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

// One set of a workload's buffers, and what else a call is given.
struct Views {
  const std::vector<Buffer>& buffers;
  std::vector<void*> pointers;
  void* workspace;
  std::size_t workspace_bytes;
  const char* config;

  // The first axis takes up the rest.
  lathe_tensor operator()(std::size_t slot, std::initializer_list<std::int64_t> rest = {}) const {
    if (buffers[slot].dtype == DType::none) return {};
    std::vector<std::int64_t> shape{buffers[slot].count};
    shape.insert(shape.end(), rest);
    for (const std::int64_t size : rest) shape[0] /= size;
    return lathe_contiguous(pointers[slot], static_cast<lathe_dtype>(buffers[slot].dtype),
                            static_cast<int>(shape.size()), shape.data());
  }
};

// Gives `count` elements of an input from `first` on, and none for an absent one.
using InputReader =
    std::function<std::vector<double>(std::size_t buffer, std::int64_t first, std::int64_t count)>;

// An op with its struct.
class Invocation {
 public:
  template <class Args>
  Invocation(const ops::Op& op, const Args& args) : op_(&op), words_(sizeof(args) / sizeof(u64)) {
    std::memcpy(words_.data(), &args, sizeof(args));
    words_[0] = sizeof(args);
  }

  // Takes the config and the workspace, and each flag or choice that the problem has as a key.
  Invocation& complete(const ops::Problem& problem, const Views& views);

  const ops::Op& op() const { return *op_; }
  void* args() { return words_.data(); }
  void launch(ops::Context& context, CUstream stream) const {
    ops::launch(context, *op_, words_.data(), stream);
  }

 private:
  const ops::Op* op_;
  std::vector<u64> words_;
};

struct Workload {
  std::vector<Buffer> buffers;
  std::int64_t least_bytes = 0;  // that any kernel for this problem must move
  bool only_reads = false;       // those bytes; else half of them are written
  // The first and the last of the buffers that a model has just written when it makes the call.
  std::pair<std::size_t, std::size_t> activations{0, 0};
  std::function<Invocation(const Views&)> call;
  // For an op with a state: the calls that bring it to where one more gives the expected results.
  std::function<std::vector<Invocation>(const Views&)> restart = [](const Views&) {
    return std::vector<Invocation>();
  };
  std::function<std::vector<Expectation>(const InputReader&)> expect;
};

Workload workload_of(const ops::Problem& problem);

// Each family's file defines this for its ops. `own` is the same problem, as its op's type.
template <class Description>
Workload workload_for(const ops::Problem& problem, const typename Description::Problem& own);

}  // namespace lathe::tools
