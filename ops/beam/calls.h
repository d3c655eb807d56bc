// The family's entry points behind the C border: validate, plan, launch.
#pragma once

#include "jit/runtime.h"
#include "lathe/beam.h"
#include "ops/beam/planner.h"

namespace lathe::beam {

void launch(jit::Runtime& runtime, const lathe_log_softmax_topk_args& args, CUstream stream);
void launch(jit::Runtime& runtime, const lathe_beam_reset_args& args, CUstream stream);
void launch(jit::Runtime& runtime, const lathe_beam_step_args& args, CUstream stream);
void launch(jit::Runtime& runtime, const lathe_beam_finalize_args& args, CUstream stream);

// These need no data.
SearchProblem describe(const lathe_log_softmax_topk_args& args);
SlotProblem describe(const lathe_beam_reset_args& args);
SearchProblem describe(const lathe_beam_step_args& args);
SlotProblem describe(const lathe_beam_finalize_args& args);

}  // namespace lathe::beam
