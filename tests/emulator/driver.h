// The state behind the emulated driver. All work is done at once, under one lock.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "tests/emulator/grid.h"

// One for each GPU: its primary context.
struct CUctx_st {
  int device;
  int architecture;
  int sm_count;
};

struct CUgraph_st {
  std::vector<lathe::emulator::Grid> grids;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  CUcontext context;
  CUgraph capture = nullptr;
};

struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};

namespace lathe::emulator {

struct DriverState {
  std::recursive_mutex mutex;
  // From LATHE_EMULATED_GPUS: architecture and SM count, as in the default "90:16,80:5".
  std::vector<CUctx_st> gpus;
  bool initialised = false;
  bool reverse = false;
  bool dry = false;
  int captures = 0;
  unsigned last_shared_bytes = 0;
  Memory memory;
  std::map<std::string_view, long> calls;
};

DriverState& state();

// Null if the thread has none.
CUcontext current_context();

// Null for a default stream on a thread with no context.
CUcontext context_of(CUstream stream);
bool is_default(CUstream stream);

// Whether this thread must keep from calls that are unsafe during a capture.
bool capture_forbids();

// Keeps the reason for cuGetErrorString.
CUresult refuse(CUresult result, std::string reason);

}  // namespace lathe::emulator

// Opens each driver function: takes the lock, counts the call, and refuses it before cuInit.
#define LATHE_COUNT_CALL()                                     \
  const std::scoped_lock lock(lathe::emulator::state().mutex); \
  ++lathe::emulator::state().calls[__func__]
#define LATHE_ENTER() \
  LATHE_COUNT_CALL(); \
  if (!lathe::emulator::state().initialised) return CUDA_ERROR_NOT_INITIALIZED
#define LATHE_ENTER_WITH_CONTEXT() \
  LATHE_ENTER();                   \
  if (lathe::emulator::current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT
