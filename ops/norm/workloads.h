// The norms as the benchmark runs and checks them.
#pragma once

#include "ops/common/workload.h"
#include "ops/norm/problem.h"

namespace lathe::norm {

ops::Workload workload_for(const ForwardProblem& problem);
ops::Workload workload_for(const BackwardProblem& problem);

}  // namespace lathe::norm
