// What every family's planner is asked. A family provides, for its Problem and Config:
//
//   choose(problem, architecture)     the Config to use
//   candidates(problem)               those worth trying
//   objection(config, architecture)   why one is not legal, or null
//   knobs(config)                     its free choices
//   plan(problem, config, target)     the launches
//   spec_of(problem)                  the problem as the tools name it
//
// A Problem has `aligned`, and count(): its one run-time size, such as rows, up to kMaxCount. If
// its Config depends on a second one, extremes() gives problems with that at its ends. If some
// range of counts with one Config may hold no power of two, edges(problem) gives the largest count
// of each range.
//
// If a Problem has `portable`, its planner may choose a cluster that not every card can run, unless
// that is set. A call sets it where its card turns out to be one of those. With
// kForcedFromPortable, it is also set for the knobs that a forced config leaves out.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "jit/error.h"
#include "ops/common/knobs.h"
#include "ops/common/op.h"

namespace lathe::ops {

template <class Problem>
Problem as_portable(Problem problem) {
  if constexpr (requires { problem.portable; }) problem.portable = true;
  return problem;
}

// Whether some cards need the plan for as_portable(problem) in place of the planner's own.
template <class Problem>
bool has_fallback(const Problem& /*problem*/, const Plan& planned) {
  return requires { &Problem::portable; }
  &&planned.count > 0 && planned.slots[0].kernel.cluster > jit::kPortableCluster;
}

// The planner's choice, changed as `forced` says unless that is null.
template <class Problem>
auto config_for(const Problem& problem, const jit::Architecture& architecture, const char* forced) {
  if (forced == nullptr) return choose(problem, architecture);
  constexpr bool kFromPortable = requires { Problem::kForcedFromPortable; };
  auto config = choose(kFromPortable ? as_portable(problem) : problem, architecture);
  set_knobs(knobs(config), forced);
  const char* reason = objection(config, architecture);
  if (reason == nullptr) return config;
  // The planner's other knobs change between releases, and must not make `forced` illegal.
  // The candidates depend on the count, so they cannot stand in where the bits must not.
  bool may_vary = true;
  if constexpr (requires { problem.batch_invariant; }) may_vary = !problem.batch_invariant;
  if (may_vary) {
    for (auto& other : candidates(problem)) {
      set_knobs(knobs(other), forced);
      if (objection(other, architecture) == nullptr) return other;
    }
  }
  reject("config '", forced, "' is not legal on ", architecture.name, ": ", reason);
}

// Where it has a fallback, the workspace is enough for that too.
template <class Problem>
Plan plan_for(const Problem& problem, const jit::Target& target, const char* forced) {
  Plan planned = plan(problem, config_for(problem, *target.architecture, forced), target);
  if (forced == nullptr && has_fallback(problem, planned)) {
    const Plan fallback = plan(problem, choose(as_portable(problem), *target.architecture), target);
    planned.workspace_bytes = std::max(planned.workspace_bytes, fallback.workspace_bytes);
  }
  return planned;
}

// The planner's choice comes first.
template <class Problem>
std::vector<std::string> legal_configs(const Problem& problem,
                                       const jit::Architecture& architecture) {
  auto configs = candidates(problem);
  configs.insert(configs.begin(), choose(problem, architecture));
  std::vector<std::string> texts;
  for (auto& config : configs) {
    if (objection(config, architecture) != nullptr) continue;
    std::string text = knobs_text(knobs(config));
    if (std::find(texts.begin(), texts.end(), text) == texts.end()) {
      texts.push_back(std::move(text));
    }
  }
  return texts;
}

// Visits the plans for counts from 1 to `max_count`. Each count has the kernels of one of them, and
// no more workspace. Misaligned views also get the aligned plans, since a single row may be
// aligned.
template <class Problem, class Visit>
void sweep_plans(Problem problem, std::int64_t max_count, const jit::Target& target,
                 const char* forced, const Visit& visit) {
  const auto visit_count = [&](std::int64_t count) {
    problem.count() = std::min(count, max_count);
    const Plan planned = plan_for(problem, target, forced);
    visit(planned);
    if (forced == nullptr && has_fallback(problem, planned)) {
      visit(plan_for(as_portable(problem), target, nullptr));
    }
    if constexpr (requires { problem.extremes(); }) {
      for (const Problem& extreme : problem.extremes()) visit(plan_for(extreme, target, forced));
    }
  };
  for (const bool aligned : {problem.aligned, true}) {
    problem.aligned = aligned;
    for (std::int64_t count = 1; count < 2 * max_count; count *= 2) visit_count(count);
    if constexpr (requires { edges(problem); }) {
      for (const std::int64_t count : edges(problem)) {
        if (count < max_count) visit_count(count);
      }
    }
  }
}

}  // namespace lathe::ops
