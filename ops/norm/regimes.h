// Layouts by a problem's size, where the planners' general rules fall short. With a wave or two of
// blocks, how many fit on an SM at once decides up to a third of the time.
#pragma once

#include <optional>

#include "ops/norm/problem.h"

namespace lathe::norm {

// These give nothing where the general rule is as good. What they give may not be legal.
std::optional<ForwardConfig> config_by_regime(const ForwardProblem& problem);
std::optional<BackwardConfig> config_by_regime(const BackwardProblem& problem);

}  // namespace lathe::norm
