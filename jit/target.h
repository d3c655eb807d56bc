// The GPU architectures that lathe compiles for.
#pragma once

#include <span>
#include <string_view>

namespace lathe::jit {

// The driver takes this much of an SM's shared memory for each block.
constexpr int kSystemSharedBytes = 1024;

// A larger cluster needs a card with large groups of SMs, whatever its architecture allows.
constexpr int kPortableCluster = 8;

struct Architecture {
  const char* name;
  int major;
  int minor;
  int max_cluster;       // 1 where there are no clusters
  int max_shared_bytes;  // for one block; an SM has 1 KiB more
  int threads_per_sm;
  int typical_sm_count;  // for plans made with no GPU

  bool has_dependent_launch() const { return major >= 9; }
  bool has_warp_groups() const { return major == 9; }
};

// What a planner knows of a GPU. The SM count may shape a grid but never a Config, so that one
// cache serves every card of an architecture.
struct Target {
  const Architecture* architecture;
  int sm_count;
};

std::span<const Architecture> architectures();

// From "sm_90", in any letter case.
const Architecture& architecture_named(std::string_view name);

// The newest architecture whose cubins run on a device of this compute capability, or null.
const Architecture* architecture_for(int major, int minor);

inline Target typical_target(const Architecture& architecture) {
  return {&architecture, architecture.typical_sm_count};
}

}  // namespace lathe::jit
