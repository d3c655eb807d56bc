// Keeps a grid of short blocks from piling up on a few SMs.
//
// A dependent launch places its blocks while the grid before it still runs. If the GPU has room for
// some of them but not for all, the rest crowd onto the SMs that finish first, and those then
// take up to a third longer. Shared memory that nobody uses holds each SM to its share.
#pragma once

#include "jit/target.h"

namespace lathe::jit {

// The shared memory to ask for, or zero if the grid spreads by itself. `resident` of its blocks
// would otherwise fit on an SM.
unsigned spreading_bytes(const Target& target, unsigned blocks, unsigned resident);

// The most that spreading_bytes gives.
unsigned most_spreading_bytes(const Architecture& architecture);

}  // namespace lathe::jit
