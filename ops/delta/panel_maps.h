// Describes a prefill's tensors to the copy engine.
#pragma once

#include "delta/prefill.h"

namespace lathe::delta {

// Leaves params.mapped at zero if some view cannot be described. Needs a current CUDA context.
void map_panels(PrefillParams& params, const RuleShape& shape);

}  // namespace lathe::delta
