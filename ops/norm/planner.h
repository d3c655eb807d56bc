// The norms' planners. They are pure: no GPU and no I/O.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "jit/error.h"
#include "ops/common/knobs.h"
#include "ops/common/plan.h"
#include "ops/norm/problem.h"

namespace lathe::norm {

const char* forward_name(Kind kind);
ForwardConfig choose(const ForwardProblem& problem, const jit::Architecture& architecture);
std::vector<ForwardConfig> candidates(const ForwardProblem& problem);
const char* objection(const ForwardConfig& config, const jit::Architecture& architecture);
std::array<ops::Knob, 5> knobs(ForwardConfig& config);
ops::Plan plan(const ForwardProblem& problem, const ForwardConfig& config,
               const jit::Target& target);

// How far ahead of its own a row's block prefetches.
std::uint32_t rows_ahead(const ForwardProblem& problem);

const char* backward_name(Kind kind);
BackwardConfig choose(const BackwardProblem& problem, const jit::Architecture& architecture);
std::vector<BackwardConfig> candidates(const BackwardProblem& problem);
const char* objection(const BackwardConfig& config, const jit::Architecture& architecture);
std::array<ops::Knob, 6> knobs(BackwardConfig& config);
ops::Plan plan(const BackwardProblem& problem, const BackwardConfig& config,
               const jit::Target& target);

// The length of one part's partial row of dw or db, over all weight heads.
inline std::int64_t partial_words(const BackwardProblem& problem) {
  return problem.weight_heads * problem.bare_layout().padded_hidden() *
         size_of(accumulator_of(problem.dtype)) / kWordBytes;
}

// How many blocks or clusters share the rows of one weight head.
std::uint32_t count_parts(const BackwardProblem& problem, const BackwardConfig& config,
                          const jit::Target& target);

// The planner's choice, changed as `forced` says unless that is null.
template <class Problem>
auto config_for(const Problem& problem, const jit::Architecture& architecture, const char* forced) {
  auto config = choose(problem, architecture);
  if (forced == nullptr) return config;
  ops::set_knobs(knobs(config), forced);
  if (const char* reason = objection(config, architecture)) {
    reject("config '", forced, "' is not legal on ", architecture.name, ": ", reason);
  }
  return config;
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
    std::string text = ops::knobs_text(knobs(config));
    if (std::find(texts.begin(), texts.end(), text) == texts.end())
      texts.push_back(std::move(text));
  }
  return texts;
}

// Visits the plans for 1 to `max_rows` rows. Each row count has the kernels of one of them, and no
// more workspace. Misaligned rows also get the aligned plans, since a single row may be aligned.
template <class Problem, class Visit>
void sweep_plans(Problem problem, std::int64_t max_rows, const jit::Target& target,
                 const char* forced, const Visit& visit) {
  for (const bool aligned : {problem.aligned, true}) {
    problem.aligned = aligned;
    for (std::int64_t rows = 1; rows < 2 * max_rows; rows *= 2) {
      problem.rows = std::min(rows, max_rows);
      visit(plan(problem, config_for(problem, *target.architecture, forced), target));
    }
  }
}

}  // namespace lathe::norm
