// The norms' entry points behind the C border: validate, plan, launch.
#pragma once

#include "jit/runtime.h"
#include "lathe/norm.h"
#include "ops/norm/planner.h"

namespace lathe::norm {

void launch(jit::Runtime& runtime, Kind kind, const lathe_norm_args& args, CUstream stream);
void launch(jit::Runtime& runtime, Kind kind, const lathe_norm_backward_args& args,
            CUstream stream);

// These need no data.
ForwardProblem describe(Kind kind, const lathe_norm_args& args);
BackwardProblem describe(Kind kind, const lathe_norm_backward_args& args);

}  // namespace lathe::norm
