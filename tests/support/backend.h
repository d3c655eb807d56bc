// What the device tests run on: a GPU, or the emulator.
#pragma once

#include <functional>
#include <string>

#include "jit/device.h"
#include "tests/support/context.h"

namespace lathe::test {

constexpr int kExitSkipped = 77;

// LATHE_TEST_DEVICE may be "gpu" or "emulator"; by default a GPU is taken where there is one.
// Prints the choice. Returns false if a GPU was asked for and there is none.
bool choose_backend();

bool emulated();

// These print the reason and return true where the test cannot run.
bool report_skip(const std::string& test, const char* reason);
bool skip_without_gpu(const std::string& test);
bool skip_without_emulator(const std::string& test);

// These do nothing on a GPU. See emulator/control.h.
void set_reverse(bool reverse);
void set_dry(bool dry);
long driver_calls(const char* function = "");
unsigned last_shared_bytes();

// The GPU of the current context.
const jit::Device& current_device();

// One for all tests that count nothing.
const Context& shared_context();

// As lathe_explain lists them for the current GPU.
std::vector<std::string> legal_configs(const Json& problem);
// The same, compiled in parallel, which is most of what a test of them all costs.
std::vector<std::string> compiled_configs(const Json& problem);

class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  operator CUstream() const { return stream_; }
  void synchronize() const;

  // Captures in global mode. The graph lives until the process ends.
  CUgraphExec capture(const std::function<void()>& work) const;

 private:
  CUstream stream_ = nullptr;
};

}  // namespace lathe::test
