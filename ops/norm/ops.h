// The norms' entries in the registry.
#pragma once

#include "ops/common/op.h"
#include "ops/norm/problem.h"

namespace lathe::norm {

ops::Op forward_op(Kind kind);
ops::Op backward_op(Kind kind);

}  // namespace lathe::norm
