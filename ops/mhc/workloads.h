// The family's benchmark workload.
#pragma once

#include "ops/common/workload.h"
#include "ops/mhc/problem.h"

namespace lathe::mhc {

ops::Workload workload_for(const Problem& problem);

}  // namespace lathe::mhc
