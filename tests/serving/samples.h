// One small problem for each kernel template, with data and a float64 reference from the benchmark.
#pragma once

#include <string>
#include <vector>

#include "ops/core/serving.h"
#include "tools/bench/bench_data.h"

namespace lathe::test {

struct Sample {
  std::string problem;
  std::string config = {};
};

// Those that the current GPU can run.
std::vector<Sample> samples();

// One for each op, with one row, sequence, token or request.
std::vector<Sample> smallest_samples();

// With the environment's settings, but for these.
ops::Context context_with(const char* cache_dir = nullptr, lathe_jit jit = LATHE_JIT_ON,
                          const char* record = nullptr);

class SampleRun {
 public:
  explicit SampleRun(const Sample& given);

  tools::Invocation invocation(int set = 0) const { return workload.call(views(set)); }

  // Brings a state to where one launch gives the expected results.
  void restart(ops::Context& context, CUstream stream) const;
  void launch(ops::Context& context, CUstream stream) const;
  bool runs_correctly(ops::Context& context, CUstream stream) const;

  const Sample sample;
  const ops::Problem problem;
  const ops::Plan plan;
  const tools::Workload workload;
  const tools::BenchData data;

 private:
  tools::Views views(int set) const;

  const tools::DeviceMemory workspace_;
};

}  // namespace lathe::test
