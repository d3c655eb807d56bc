// Configs that a tuning file prefers to the planner's. It does not change once a context serves.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "jit/target.h"

namespace lathe::jit {

struct Tuned {
  const Architecture* architecture;
  std::vector<std::int64_t> sizes;  // at run time, each rounded up to a power of two
  std::string config;
};

// By the problem's manifest entry.
using Tuning = std::multimap<std::string, Tuned>;

// Calls visit(tuned) for each size of one problem on one architecture.
template <class Visit>
void for_each_tuned(const Tuning& tuning, const std::string& entry,
                    const Architecture& architecture, const Visit& visit) {
  const auto [first, end] = tuning.equal_range(entry);
  for (auto at = first; at != end; ++at) {
    if (at->second.architecture == &architecture) visit(at->second);
  }
}

}  // namespace lathe::jit
