// Makes a registry entry from a family's planner and workload.
#pragma once

#include "ops/common/op.h"
#include "ops/common/planning.h"

namespace lathe::ops {

// kProblemOf turns a Spec into the family's Problem.
template <auto kProblemOf>
Op make_op(const char* name, const char* summary, std::vector<Field> fields) {
  return {name,
          summary,
          std::move(fields),
          [](const Spec& spec, const jit::Target& target, const char* config) {
            return plan_for(kProblemOf(spec), target, config);
          },
          [](const Spec& spec, const jit::Architecture& architecture) {
            return legal_configs(kProblemOf(spec), architecture);
          },
          [](const Spec& spec, const jit::Architecture& architecture) {
            const auto problem = kProblemOf(spec);
            std::vector<jit::Kernel> kernels;
            sweep_plans(problem, problem.kMaxCount, jit::typical_target(architecture), nullptr,
                        [&](const Plan& planned) {
                          for (const jit::Launch& launch : planned.launches()) {
                            kernels.push_back(launch.kernel);
                          }
                        });
            return kernels;
          },
          [](const Spec& spec) { return workload_for(kProblemOf(spec)); }};
}

}  // namespace lathe::ops
