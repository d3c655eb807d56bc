// Hands a cubin to the driver.
#pragma once

#include "cache/entry.h"
#include "jit/device.h"

namespace lathe::jit {

// The kernel, fully loaded in the current context and with its attributes set for `device`. It
// stays loaded for good, since graphs may refer to it; loading the same cubin again costs nothing.
CUkernel load_kernel(const cache::Entry& entry, const Device& device, unsigned cluster,
                     unsigned shared_bytes);

// `params` points to the kernel's one argument. On architectures that have it, the kernel may start
// before the one before it has finished, and must call ptx::wait_for_prior_grid.
void launch_kernel(CUkernel kernel, const Device& device, unsigned blocks, unsigned threads,
                   unsigned cluster, unsigned shared_bytes, const void* params, CUstream stream);

}  // namespace lathe::jit
