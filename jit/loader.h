// Hands a cubin to the driver.
#pragma once

#include <array>

#include "cache/entry.h"
#include "jit/device.h"

namespace lathe::jit {

// The kernel, fully loaded in the current context and with its attributes set for `device`. It
// stays loaded for good, since graphs may refer to it; loading the same cubin again costs nothing.
CUfunction load_kernel(const cache::Entry& entry, const Device& device, unsigned cluster,
                       unsigned shared_bytes);

// How many of its blocks an SM can run at once.
unsigned resident_blocks(CUfunction function, unsigned threads, unsigned shared_bytes);

// A launch in the driver's terms, good for the context that its function was loaded in. Where the
// architecture allows, the kernel may start before the one before it has finished, and must call
// ptx::wait_for_prior_grid.
class ReadyLaunch {
 public:
  ReadyLaunch() = default;
  ReadyLaunch(CUfunction function, const Device& device, unsigned blocks, unsigned threads,
              unsigned cluster, unsigned shared_bytes, std::size_t params_offset = 0);

  // The kernel's one argument lies `params_offset` bytes into `params`.
  void operator()(const void* params, CUstream stream) {
    void* argument = static_cast<char*>(const_cast<void*>(params)) + params_offset_;
    config_.hStream = stream;
    config_.attrs = attributes_.data();
    check(launch_(&config_, function_, &argument, nullptr), "launch a kernel");
  }

  unsigned blocks() const { return config_.gridDimX; }

  // It then starts only once the kernel before it has ended, as other libraries' kernels do.
  void forbid_early_start();

  // How many of its clusters the GPU can run at once.
  unsigned resident_clusters();

 private:
  decltype(Driver::launch) launch_ = nullptr;
  CUfunction function_ = nullptr;
  std::size_t params_offset_ = 0;
  CUlaunchConfig config_{};
  std::array<CUlaunchAttribute, 2> attributes_{};
};

}  // namespace lathe::jit
