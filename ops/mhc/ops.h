// The family's entries in the registry.
#pragma once

#include "mhc/mhc.h"
#include "ops/common/op.h"

namespace lathe::mhc {

ops::Op op(Kind kind);

}  // namespace lathe::mhc
