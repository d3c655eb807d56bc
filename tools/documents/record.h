// Records what a run needs in the manifest that LATHE_RECORD names.
#pragma once

#include <string>

#include "jit/runtime.h"

namespace lathe::tools {

// Adds the entry to the file's `list`, unless it is there. The file is replaced only by one that
// warm-up accepts. Failures are only warnings.
void record(jit::Runtime& runtime, const char* list, const std::string& entry);

}  // namespace lathe::tools
