// The family's entry points behind the C border: validate, plan, launch.
#pragma once

#include "jit/runtime.h"
#include "lathe/delta.h"
#include "ops/delta/planner.h"

namespace lathe::delta {

void launch_decode(jit::Runtime& runtime, const lathe_gated_delta_args& args, CUstream stream);
void launch_prefill(jit::Runtime& runtime, const lathe_gated_delta_args& args, CUstream stream);
void launch_conv(jit::Runtime& runtime, const lathe_causal_conv1d_args& args, CUstream stream);

// These need no data.
DecodeProblem describe_decode(const lathe_gated_delta_args& args);
PrefillProblem describe_prefill(const lathe_gated_delta_args& args);
ConvProblem describe_conv(const lathe_causal_conv1d_args& args);

}  // namespace lathe::delta
