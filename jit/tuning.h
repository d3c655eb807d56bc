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

}  // namespace lathe::jit
