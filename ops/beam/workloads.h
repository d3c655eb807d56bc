// The family's benchmark workloads.
#pragma once

#include "ops/beam/problem.h"
#include "ops/common/workload.h"

namespace lathe::beam {

enum class Logits { random, flat, ascending };

struct BenchProblem : SearchProblem {
  Logits logits;
};

ops::Workload workload_for(const BenchProblem& problem);

// It fails: there is nothing to time.
ops::Workload workload_for(const SlotProblem& problem);

}  // namespace lathe::beam
