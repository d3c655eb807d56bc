// Stands for the matrix product that writes an op's input in a model. Back-to-back calls overlap
// through dependent launch and prefetching, and calls behind a producer cannot.
#pragma once

#include "jit/runtime.h"
#include "tools/bench/bench_data.h"
#include "tools/bench/timer.h"

namespace lathe::tools {

// Calls that take fewer microseconds than this are timed behind a producer too.
constexpr double kShortCall = 15;

class Producer {
 public:
  Producer(jit::Runtime& runtime, const jit::DeviceScope& scope, const Timer& timer,
           const BenchData& data, const Workload& workload);

  // The time of a producer and a call, less that of the producer alone.
  double microseconds_behind(const std::function<void(int set)>& call);

 private:
  // It stores the values that are there, so the expected results hold.
  void rewrite_activations(int set);

  const Timer& timer_;
  const BenchData& data_;
  std::size_t offset_;
  u64 words_;
  jit::ReadyLaunch launch_;
  double alone_;
};

}  // namespace lathe::tools
