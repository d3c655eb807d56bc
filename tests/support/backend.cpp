#include "tests/support/backend.h"

#include <dlfcn.h>

#include <cstdlib>
#include <iostream>

#include "base/error.h"
#include "base/parallel.h"
#include "base/text.h"
#include "tests/emulator/control.h"

namespace lathe::test {
namespace {

using jit::check;
using jit::driver;

void* emulator = nullptr;

#define LATHE_EMULATOR_FUNCTION(name) reinterpret_cast<decltype(&(name))>(::dlsym(emulator, #name))

bool has_gpu() {
  try {
    return jit::devices().front().architecture != nullptr;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

bool choose_backend() {
  const std::string wanted = environment("LATHE_TEST_DEVICE");
  if (wanted == "emulator" || (wanted != "gpu" && !has_gpu())) {
    ::setenv("LATHE_CUDA_LIBRARY", LATHE_EMULATOR_PATH, 1);
    ::setenv("LATHE_NVRTC_LIBRARY", LATHE_EMULATOR_PATH, 1);
    emulator = ::dlopen(LATHE_EMULATOR_PATH, RTLD_LAZY);
  } else if (!has_gpu()) {
    report_skip("all tests", "no GPU");
    return false;
  }
  std::cout << "Running on " << (emulated() ? "the CPU: " : "a GPU: ")
            << jit::devices().front().name << "\n"
            << std::flush;
  return true;
}

bool emulated() { return emulator != nullptr; }

bool report_skip(const std::string& test, const char* reason) {
  std::cout << "SKIPPED (" << reason << "): " << test << "\n";
  return true;
}

bool skip_without_gpu(const std::string& test) {
  return emulated() && report_skip(test, "needs a GPU");
}

bool skip_without_emulator(const std::string& test) {
  return !emulated() && report_skip(test, "needs the emulator");
}

void set_reverse(bool reverse) {
  if (emulated()) LATHE_EMULATOR_FUNCTION(lathe_emulator_set_reverse)(reverse);
}

void set_dry(bool dry) {
  if (emulated()) LATHE_EMULATOR_FUNCTION(lathe_emulator_set_dry)(dry);
}

long driver_calls(const char* function) {
  return emulated() ? LATHE_EMULATOR_FUNCTION(lathe_emulator_calls)(function) : 0;
}

unsigned last_shared_bytes() {
  return emulated() ? LATHE_EMULATOR_FUNCTION(lathe_emulator_last_shared_bytes)() : 0;
}

const jit::Device& current_device() { return jit::DeviceScope(nullptr, nullptr).device(); }

const Context& shared_context() {
  static const Context context;
  return context;
}

std::vector<std::string> legal_configs(const Json& problem) {
  return shared_context().explain(problem, current_device().architecture->name)["configs"];
}

std::vector<std::string> compiled_configs(const Json& problem) {
  const char* target = current_device().architecture->name;
  std::vector<std::string> configs = legal_configs(problem);
  run_in_parallel(configs.size(), usable_cores(), [&](std::size_t i) {
    shared_context().explain(problem, target, configs[i].c_str(), false);
  });
  return configs;
}

Stream::Stream() { check(driver().create_stream(&stream_, CU_STREAM_DEFAULT), "create a stream"); }

Stream::~Stream() { driver().destroy_stream(stream_); }

void Stream::synchronize() const { check(driver().synchronize(stream_), "run a stream"); }

CUgraphExec Stream::capture(const std::function<void()>& work) const {
  CUgraph graph = nullptr;
  CUgraphExec instance = nullptr;
  check(driver().begin_capture(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL), "begin a capture");
  work();
  check(driver().end_capture(stream_, &graph), "end a capture");
  check(driver().instantiate_graph(&instance, graph, 0), "instantiate a graph");
  driver().destroy_graph(graph);
  return instance;
}

}  // namespace lathe::test
