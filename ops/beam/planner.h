// The family's planners, as ops/common/planning.h describes them. They are pure.
#pragma once

#include <array>
#include <vector>

#include "ops/beam/problem.h"
#include "ops/common/planning.h"

namespace lathe::beam {

SearchConfig choose(const SearchProblem& problem, const jit::Architecture& architecture);
std::vector<SearchConfig> candidates(const SearchProblem& problem);
const char* objection(const SearchConfig& config, const jit::Architecture& architecture);
std::array<ops::Knob, 2> knobs(SearchConfig& config);
ops::Plan plan(const SearchProblem& problem, const SearchConfig& config, const jit::Target& target);

// These leave nothing to choose.
inline SlotConfig choose(const SlotProblem& /*problem*/,
                         const jit::Architecture& /*architecture*/) {
  return {kSlotThreads};
}
inline const char* objection(const SlotConfig& /*config*/,
                             const jit::Architecture& /*architecture*/) {
  return nullptr;
}
inline std::array<ops::Knob, 0> knobs(SlotConfig& /*config*/) { return {}; }
ops::Plan plan(const SlotProblem& problem, const SlotConfig& config, const jit::Target& target);
inline std::vector<SlotConfig> candidates(const SlotProblem& /*problem*/) { return {}; }

ops::Spec spec_of(const SearchProblem& problem);
ops::Spec spec_of(const SlotProblem& problem);

}  // namespace lathe::beam
