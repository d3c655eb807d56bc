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
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "jit/error.h"
#include "ops/common/knobs.h"
#include "ops/common/op.h"

namespace lathe::ops {

// The planner's choice, changed as `forced` says unless that is null.
template <class Problem>
auto config_for(const Problem& problem, const jit::Architecture& architecture, const char* forced) {
  auto config = choose(problem, architecture);
  if (forced == nullptr) return config;
  set_knobs(knobs(config), forced);
  if (const char* reason = objection(config, architecture)) {
    reject("config '", forced, "' is not legal on ", architecture.name, ": ", reason);
  }
  return config;
}

template <class Problem>
Plan plan_for(const Problem& problem, const jit::Target& target, const char* forced) {
  return plan(problem, config_for(problem, *target.architecture, forced), target);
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
    visit(plan_for(problem, target, forced));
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
