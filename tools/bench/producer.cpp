#include "tools/bench/producer.h"

#include "tools/bench/floor.h"

namespace lathe::tools {
namespace {

constexpr lathe::bench::FloorConfig kConfig{.threads = 128, .items = 1, .copies = 1, .overlaps = 0};

}  // namespace

Producer::Producer(jit::Runtime& runtime, const jit::DeviceScope& scope, const Timer& timer,
                   const BenchData& data, const Workload& workload)
    : timer_(timer),
      data_(data),
      offset_(data.offset_of(workload.activations.first) / kWordBytes * kWordBytes),
      words_(
          larger<u64>((data.offset_of(workload.activations.second + 1) - offset_) / kWordBytes, 1)),
      launch_(runtime.ready(floor_launch(kConfig, words_), scope)) {
  launch_.forbid_early_start();
  alone_ = timer.microseconds(data.sets(), [this](int set) { rewrite_activations(set); });
}

void Producer::rewrite_activations(int set) {
  char* memory = data_.set_memory(set) + offset_;
  const auto params = floor_params(kConfig, words_, memory, memory);
  launch_(&params, timer_.stream());
}

double Producer::microseconds_behind(const std::function<void(int set)>& call) {
  const double pair = timer_.microseconds(data_.sets(), [&](int set) {
    rewrite_activations(set);
    call(set);
  });
  constexpr double kResolution = 0.01;
  return std::max(pair - alone_, kResolution);
}

}  // namespace lathe::tools
