#include "ops/beam/ops.h"
#include "ops/common/op.h"
#include "ops/delta/ops.h"
#include "ops/mhc/ops.h"
#include "ops/norm/ops.h"

namespace lathe::ops {

std::span<const Op> registry() {
  static const auto& ops = *new std::vector<Op>{
      norm::forward_op(norm::Kind::rms),
      norm::forward_op(norm::Kind::layer),
      norm::backward_op(norm::Kind::rms),
      norm::backward_op(norm::Kind::layer),
      delta::decode_op(),
      delta::prefill_op(),
      delta::conv_op(),
      mhc::op(mhc::Kind::pre),
      mhc::op(mhc::Kind::post),
      mhc::op(mhc::Kind::fused),
      mhc::op(mhc::Kind::head),
      beam::top_op(),
      beam::reset_op(),
      beam::step_op(),
      beam::finalize_op(),
  };
  return ops;
}

}  // namespace lathe::ops
