// The planner with the shipped tuning, for tests that need no context.
#pragma once

#include <algorithm>

#include "ops/core/planning.h"
#include "tools/documents/manifest.h"
#include "tools/documents/tuning.h"

namespace lathe::test {

inline const ops::Tunings& tunings() {
  static const ops::Tunings shipped{{}, tools::shipped_tuning()};
  return shipped;
}

template <class Own>
ops::Problem problem_for(const char* op, const Own& own) {
  return {*ops::find_op(op), Box::of(own)};
}

inline ops::Plan plan_for(const ops::Problem& problem, const jit::Target& target) {
  return ops::decide(problem, target, tunings(), nullptr).plan;
}

inline std::vector<jit::Kernel> warmed(const ops::Problem& problem,
                                       const jit::Architecture& architecture) {
  return ops::kernels_of(problem, architecture, tunings(), nullptr);
}

inline bool holds_all(const std::vector<jit::Kernel>& kernels, const ops::Plan& plan) {
  return std::ranges::all_of(plan.launches(), [&](const jit::Launch& launch) {
    return std::ranges::count(kernels, launch.kernel) > 0;
  });
}

}  // namespace lathe::test
