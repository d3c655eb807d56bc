// One small problem for each kernel template, with data and a float64 reference from the benchmark.
#pragma once

#include <string>
#include <vector>

#include "ops/common/op.h"
#include "ops/tooling/bench_data.h"

namespace lathe::test {

struct Sample {
  std::string problem;
  std::string config = {};
};

// Those that the current GPU can run.
std::vector<Sample> samples();

// With the environment's settings, but for these.
jit::Settings settings_with(const char* cache_dir = nullptr, lathe_jit jit = LATHE_JIT_ON,
                            const char* record = nullptr);

class SampleRun {
 public:
  explicit SampleRun(const Sample& given);

  // Brings a state to where one launch gives the expected results.
  void restart(jit::Runtime& runtime, CUstream stream) const;
  void launch(jit::Runtime& runtime, CUstream stream) const;
  bool runs_correctly(jit::Runtime& runtime, CUstream stream) const;

  const Sample sample;
  const ops::Spec spec;
  const ops::Plan plan;
  const ops::Workload workload;
  const tooling::BenchData data;

 private:
  void call(const std::function<void(const ops::Call&)>& function, jit::Runtime& runtime,
            CUstream stream) const;

  const tooling::DeviceMemory workspace_;
};

}  // namespace lathe::test
