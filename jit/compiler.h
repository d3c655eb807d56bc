// Turns a Source into a cubin, and shields the process from NVRTC's side effects.
#pragma once

#include "cache/entry.h"
#include "jit/nvrtc.h"
#include "jit/source.h"

namespace lathe::jit {

// Thread-safe. Fails with LATHE_ERROR_COMPILE and the compiler's log.
cache::Entry compile(const Nvrtc& compiler, const Source& source);

}  // namespace lathe::jit
