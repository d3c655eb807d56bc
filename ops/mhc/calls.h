// The family's entry points behind the C border: validate, plan, launch.
#pragma once

#include "jit/runtime.h"
#include "lathe/mhc.h"
#include "ops/mhc/planner.h"

namespace lathe::mhc {

void launch(jit::Runtime& runtime, Kind kind, const lathe_mhc_args& args, CUstream stream);

// It needs no data.
Problem describe(Kind kind, const lathe_mhc_args& args);

}  // namespace lathe::mhc
