// The config for each range of widths and rows, from tables that are fitted to sweeps on an H100.
// With a wave or two of blocks, how they fall on the SMs decides up to a third of the time, and no
// short rule follows that.
#pragma once

#include <optional>

#include "ops/norm/problem.h"

namespace lathe::norm {

// These give nothing where the general rule must serve: for rows wider than the tables', or for a
// batch-invariant problem, whose layout may depend on neither the rows nor the cut. What they give
// may not be legal.
std::optional<ForwardConfig> config_by_regime(const ForwardProblem& problem);
std::optional<BackwardConfig> config_by_regime(const BackwardProblem& problem);

}  // namespace lathe::norm
