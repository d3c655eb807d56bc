// The family's entries in the registry.
#pragma once

#include "ops/common/op.h"

namespace lathe::beam {

ops::Op reset_op();
ops::Op finalize_op();
ops::Op top_op();
// Its kernels include those of beam_reset and beam_finalize.
ops::Op step_op();

}  // namespace lathe::beam
