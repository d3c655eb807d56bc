// Checks a norm's tensors against x, and reduces their axes to [tokens, heads, hidden].
#pragma once

#include <initializer_list>

#include "ops/common/overlap.h"
#include "ops/common/tensor.h"
#include "ops/norm/problem.h"

namespace lathe::norm {

using ops::Access;

// Every tensor but x may be absent, and then gives an empty view.
class Rows {
 public:
  // The tensors are listed here first, since the axes must merge alike in all of them.
  Rows(const ops::Argument& x, int axes, ops::Data data,
       std::initializer_list<ops::Argument> like_x,
       std::initializer_list<ops::Argument> parameters);

  RowView like_x(const ops::Argument& argument, Access access);
  RowView parameter(const ops::Argument& argument, Access access);
  void* statistic(const ops::Argument& argument, Access access);
  ops::OverlapCheck& overlaps() { return overlaps_; }

  // Complete once every view has been taken.
  RowProblem problem(bool batch_invariant) const;

  std::uint32_t heads() const { return static_cast<std::uint32_t>(heads_); }
  std::int64_t weight_heads() const { return weight_heads_; }

 private:
  unsigned check_like_x(const ops::Argument& argument) const;
  void check_parameter(const ops::Argument& argument);
  void choose_axes(unsigned breaks);

  ops::Argument x_;
  ops::Data data_;
  int axes_;
  int row_axes_ = 0;
  std::int64_t hidden_ = 1;
  std::int64_t rows_ = 1;
  std::int64_t tokens_ = 1;
  std::int64_t heads_ = 1;
  std::int64_t weight_heads_ = 1;
  int token_axis_ = -1;  // the innermost axis of those merged into the tokens
  int head_axis_ = -1;
  std::uintptr_t address_bits_ = 0;  // the OR of all addresses and strides
  ops::OverlapCheck overlaps_;
};

void check_eps(double eps);

}  // namespace lathe::norm
