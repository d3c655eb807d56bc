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

// Calls visit(plan, scope) for the plans of every row count up to `max_rows`.
template <class Args, class Visit>
void visit_plans(Kind kind, const Args& args, std::int64_t max_rows, CUstream stream,
                 const Visit& visit) {
  const auto problem = describe(kind, args);
  if (max_rows < 0 || max_rows > kMaxRows) {
    reject("max_rows must be from 0 to ", kMaxRows, ", got ", max_rows);
  }
  const jit::DeviceScope scope(stream, args.x.data);
  sweep_plans(problem, max_rows == 0 ? problem.rows : max_rows, scope.device().target(),
              args.config, [&](const ops::Plan& planned) { visit(planned, scope); });
}

}  // namespace lathe::norm
