// The GPU architectures that lathe compiles for.
#pragma once

#include <span>
#include <string_view>

namespace lathe::jit {

// The driver takes this much of an SM's shared memory for each block.
constexpr int kSystemSharedBytes = 1024;

// A larger cluster needs a card with large groups of SMs, whatever its architecture allows.
constexpr int kPortableCluster = 8;

// Which cards run what is compiled for an architecture.
enum class Cubins {
  family,  // later ones of the same major version too, but for Jetsons
  exact,
  or_ptx,  // a card that lathe does not know: it gets PTX if NVRTC does not know it either
};

struct Architecture {
  const char* name;
  int major;
  int minor;
  int max_cluster;       // 1 where there are no clusters
  int max_shared_bytes;  // for one block; an SM has 1 KiB more
  int threads_per_sm;
  int typical_sm_count;  // for plans made with no GPU
  Cubins cubins = Cubins::family;

  int number() const { return 10 * major + minor; }
  bool has_dependent_launch() const { return major >= 9; }
  bool has_bulk_prefetch() const { return major >= 9; }
  bool has_warp_groups() const { return number() == 90; }
};

// What a planner knows of a GPU. The SM count may shape a grid but never a Config, so that one
// cache serves every card of an architecture.
struct Target {
  const Architecture* architecture;
  int sm_count;
};

std::span<const Architecture> architectures();

// The one that serves the card of this name, such as "sm_90", "sm_90a" or "SM_121".
const Architecture& architecture_named(std::string_view name);

// The one that serves a card of this compute capability, or null before Ampere.
const Architecture* architecture_for(int major, int minor);

// LATHE_PLAN_AS="sm_80 on sm_90" tests one architecture's plans and instructions on a card of
// another. Without it, both of these give their argument.
const Architecture* planned_on(const Architecture* card);
const Architecture* compiled_for(const Architecture* planned);

inline Target typical_target(const Architecture& architecture) {
  return {&architecture, architecture.typical_sm_count};
}

}  // namespace lathe::jit
