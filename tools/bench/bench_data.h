// A workload's buffers on the GPU: several sets, so that a benchmark does not measure the cache.
#pragma once

#include <vector>

#include "tools/bench/workload.h"

namespace lathe::tools {

class DeviceMemory {
 public:
  explicit DeviceMemory(std::size_t bytes);
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  char* data() const { return data_; }

 private:
  char* data_ = nullptr;
};

struct Accuracy {
  double error = 0;  // the largest relative L2 error of an output
  bool correct = true;
};

class BenchData {
 public:
  // Takes 2 sets or more, which total 256 MB where `most_sets` allow, and fills their inputs.
  explicit BenchData(const Workload& workload, std::size_t most_sets = 64);

  int sets() const { return sets_; }
  std::size_t set_bytes() const { return set_bytes_; }
  char* set_memory(int set) const { return memory_.data() + set * set_bytes_; }
  // Within a set. One past the last buffer gives its end.
  std::size_t offset_of(std::size_t buffer) const { return offsets_[buffer]; }
  std::vector<void*> buffers(int set) const;

  // These two look at the first set.
  void poison_outputs() const;
  Accuracy check_outputs() const;

 private:
  void fill(std::size_t buffer);
  std::vector<double> read_input(std::size_t buffer, std::int64_t first, std::int64_t count) const;

  const Workload& workload_;
  std::vector<std::size_t> offsets_;  // of each buffer in a set, and of the set's end
  std::size_t set_bytes_;
  int sets_;
  DeviceMemory memory_;
  std::vector<std::vector<double>> patterns_;  // random values, which an input repeats
  std::vector<Expectation> expected_;
};

}  // namespace lathe::tools
