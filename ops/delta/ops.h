// The family's entries in the registry.
#pragma once

#include "ops/common/op.h"

namespace lathe::delta {

ops::Op decode_op();
ops::Op prefill_op();
ops::Op conv_op();

}  // namespace lathe::delta
