#include "ops/mhc/problem.h"

#include <array>

#include "jit/error.h"
#include "ops/common/dtype.h"

namespace lathe::mhc {

const char* name_of(Kind kind) {
  constexpr std::array kNames{"mhc_pre", "mhc_post", "mhc_fused", "mhc_head"};
  return kNames.at(static_cast<std::size_t>(kind));
}

Shape checked_shape(Kind kind, std::int64_t hidden, std::int64_t streams, DType dtype) {
  if (hidden < kWordColumns || hidden > kMaxHidden || hidden % kWordColumns != 0) {
    reject("the hidden size must be a multiple of 8 from 8 to ", kMaxHidden, ", got ", hidden);
  }
  if (streams != 2 && streams != 4) reject("there must be 2 or 4 streams, got ", streams);
  if (size_of(dtype) != 2) reject("the dtype must be fp16 or bf16, got ", ops::name_of(dtype));
  return {kind, static_cast<int>(hidden), static_cast<int>(streams), dtype};
}

}  // namespace lathe::mhc
