// Runs one launch, a cluster at a time, and more strictly than a GPU does.
#pragma once

#include <string>
#include <vector>

#include "tests/emulator/machine.h"
#include "tests/emulator/memory.h"

namespace lathe::emulator {

struct Grid {
  const Entry* entry;
  std::vector<std::vector<char>> arguments;
  int device;
  u32 blocks;
  u32 threads;
  u32 cluster;
  u32 shared_bytes;
  bool dependent;  // launched so that it may overlap the kernel before
};

// Returns what went wrong, or nothing.
std::string run_grid(const Grid& grid, const Memory& memory, bool reverse);

}  // namespace lathe::emulator
