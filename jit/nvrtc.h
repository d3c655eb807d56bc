// Finding and opening NVRTC.
#pragma once

#include <nvrtc.h>

#include <limits>
#include <string>

#include "cache/entry.h"
#include "jit/target.h"

namespace lathe::jit {

#define LATHE_NVRTC_FUNCTIONS(X)              \
  X(get_version, nvrtcVersion)                \
  X(error_string, nvrtcGetErrorString)        \
  X(count_targets, nvrtcGetNumSupportedArchs) \
  X(list_targets, nvrtcGetSupportedArchs)     \
  X(create, nvrtcCreateProgram)               \
  X(destroy, nvrtcDestroyProgram)             \
  X(compile, nvrtcCompileProgram)             \
  X(log_size, nvrtcGetProgramLogSize)         \
  X(log, nvrtcGetProgramLog)                  \
  X(cubin_size, nvrtcGetCUBINSize)            \
  X(cubin, nvrtcGetCUBIN)                     \
  X(ptx_size, nvrtcGetPTXSize)                \
  X(ptx, nvrtcGetPTX)

struct Nvrtc {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define LATHE_DECLARE(field, name) decltype(&(name)) field = nullptr;
  LATHE_NVRTC_FUNCTIONS(LATHE_DECLARE)
#undef LATHE_DECLARE

  std::string path;
  cache::CompilerVersion version;

  bool is_at_least(unsigned major, unsigned minor) const {
    return version.major > major || (version.major == major && version.minor >= minor);
  }
  bool supports(const Architecture& architecture) const;
};

// For compiling with no driver at hand.
constexpr int kAnyDriver = std::numeric_limits<int>::max();

// The first NVRTC that compiles for the architecture, and whose output a driver of this major
// version can load. Failing that, for Cubins::or_ptx, the first whose output it can load. Fails
// with LATHE_ERROR_NO_COMPILER, and tries again on the next call.
const Nvrtc& nvrtc(int driver_major, const Architecture& architecture);

void add_nvrtc_path(const std::string& path);

}  // namespace lathe::jit
