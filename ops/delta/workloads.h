// The family's benchmark workloads.
#pragma once

#include "ops/common/workload.h"
#include "ops/delta/problem.h"

namespace lathe::delta {

ops::Workload workload_for(const DecodeProblem& problem);
ops::Workload workload_for(const PrefillProblem& problem);
ops::Workload workload_for(const ConvProblem& problem);

}  // namespace lathe::delta
