// The kernel whose time is an op's floor: it only copies or reads.
#pragma once

#include <array>

#include "bench/floor.h"
#include "jit/kernel.h"

namespace lathe::tools {

// The floor is the fastest of these.
std::array<lathe::bench::FloorConfig, 4> floor_configs(bool copies);

jit::Launch floor_launch(const lathe::bench::FloorConfig& config, u64 words);

lathe::bench::FloorParams floor_params(const lathe::bench::FloorConfig& config, u64 words,
                                       const void* source, void* destination);

}  // namespace lathe::tools
