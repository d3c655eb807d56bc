// Refuses calls whose outputs would overwrite each other or an input. Views that interleave, such
// as q and k in one packed buffer, do not overlap.
#pragma once

#include <cstdint>

#include "ops/core/op.h"
#include "ops/core/tensor.h"

namespace lathe::ops {

// The bytes of a tensor, as runs at [outer, inner] positions. An axis of one position has the
// stride 0. If there are more than two strides, the runs take in the narrowest gaps.
struct Region {
  std::uintptr_t start;
  std::int64_t run_bytes;
  std::int64_t outer_count = 1;
  std::int64_t outer_stride = 0;
  std::int64_t inner_count = 1;
  std::int64_t inner_stride = 0;

  // Of a tensor that is well formed and not empty. Fails if it is written and overlaps itself.
  static Region of(const Tensor& tensor, bool is_written);

  std::int64_t outer_bytes() const { return (inner_count - 1) * inner_stride + run_bytes; }
  std::uintptr_t end() const { return start + (outer_count - 1) * outer_stride + outer_bytes(); }
};

// One of a call's tensors that is not empty.
struct Claim {
  const Argument* argument;
  Region region;
};

// Gives the inputs' claims, and then those of the tensors that are written.
void check_overlaps(const Op& op, const void* args, std::vector<Claim>& claims);

void check_workspace_overlap(const Op& op, const void* args, const Region& workspace);

}  // namespace lathe::ops
