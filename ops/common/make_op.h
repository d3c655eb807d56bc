// Makes a registry entry from a family's planner and workload.
#pragma once

#include "ops/common/op.h"
#include "ops/common/planning.h"

namespace lathe::ops {

// At any run-time size.
template <class Problem>
std::vector<jit::Kernel> kernels_of(const Problem& problem, const jit::Architecture& architecture,
                                    const std::string& config = {}) {
  std::vector<jit::Kernel> kernels;
  sweep_plans(problem, Problem::kMaxCount, jit::typical_target(architecture),
              config.empty() ? nullptr : config.c_str(), [&](const Plan& planned) {
                for (const jit::Launch& launch : planned.launches())
                  kernels.push_back(launch.kernel);
              });
  return kernels;
}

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
            return kernels_of(kProblemOf(spec), architecture, spec.config);
          },
          [](const Spec& spec) { return workload_for(kProblemOf(spec)); },
          [](const Spec& spec) { return spec_of(kProblemOf(spec)); }};
}

}  // namespace lathe::ops
