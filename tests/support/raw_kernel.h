// Runs a few lines of device code, for tests of the primitives and of the emulator.
#pragma once

#include <string>
#include <vector>

#include "common/types.h"
#include "jit/device.h"

namespace lathe::test {

struct Geometry {
  unsigned blocks = 1;
  unsigned threads = 32;
  unsigned cluster = 1;
  unsigned shared_bytes = 0;
};

// The body sees `u32* data`, `u32* shared`, its indices `t` and `b`, and the names of lathe::ptx
// and common/panel.cuh.
class RawKernel {
 public:
  RawKernel(const std::string& body, Geometry geometry, bool waits = true);

  void launch(void* data, CUstream stream) const;

  // Returns the data as the kernel left it. A fault throws.
  std::vector<u32> run(std::vector<u32> data) const;

 private:
  Geometry geometry_;
  CUfunction kernel_;
};

}  // namespace lathe::test
