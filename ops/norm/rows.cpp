#include "ops/norm/rows.h"

#include <bit>
#include <cmath>

namespace lathe::norm {

Rows::Rows(const ops::Argument& x, int axes, ops::Data data,
           std::initializer_list<ops::Argument> like_x,
           std::initializer_list<ops::Argument> parameters)
    : x_(x), data_(data), axes_(axes == 0 ? 1 : axes), overlaps_(data) {
  ops::check_required(x, data);
  row_axes_ = axes_ < 0 ? -1 : x.tensor.rank - axes_;
  if (row_axes_ < 0) {
    reject("axes must be from 1 to the rank of x, ", x.tensor.rank, ", got ", axes_);
  }
  for (int axis = 0; axis < x.tensor.rank; ++axis) {
    (axis < row_axes_ ? rows_ : hidden_) *= x.tensor.shape[axis];
  }
  if (hidden_ < 1 || hidden_ > kMaxHidden) {
    reject("x must have rows of 1 to ", kMaxHidden, " elements, got ", hidden_);
  }
  if (rows_ > kMaxRows) reject("x may have up to ", kMaxRows, " rows, got ", rows_);

  unsigned breaks = check_like_x(x);
  for (const ops::Argument& argument : like_x) {
    ops::check_optional(argument, data);
    if (!argument.present()) continue;
    ops::require_dtype(argument, x.dtype(), "that of x");
    ops::require_shape(argument, x.shape(), "that of x");
    breaks |= check_like_x(argument);
  }
  for (const ops::Argument& argument : parameters) check_parameter(argument);
  choose_axes(breaks);
}

// Returns a bit for each axis that does not merge with the axes inside it.
unsigned Rows::check_like_x(const ops::Argument& argument) const {
  if (rows_ == 0) return 0;
  ops::require_contiguous(argument, axes_);
  const lathe_tensor& tensor = argument.tensor;
  unsigned breaks = 0;
  std::int64_t merging = -1;
  for (int axis = row_axes_ - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (merging >= 0 && tensor.strides[axis] != merging) breaks |= 1U << axis;
    merging = tensor.strides[axis] * tensor.shape[axis];
  }
  if ((breaks & (breaks - 1)) != 0) {
    reject(argument.name, " has the strides ",
           ops::shape_text({tensor.strides, argument.shape().size()}),
           ", but its rows may have two strides at most; make it contiguous");
  }
  return breaks;
}

void Rows::check_parameter(const ops::Argument& argument) {
  ops::check_optional(argument, data_);
  if (!argument.present()) return;
  if (row_axes_ > 0 && argument.tensor.rank == axes_ + 1) {
    ops::require_shape(argument, x_.shape().last(axes_ + 1),
                       "the heads and the normalised axes of x");
    weight_heads_ = larger<std::int64_t>(argument.tensor.shape[0], 1);
  } else {
    ops::require_shape(argument, x_.shape().last(axes_), "the normalised axes of x");
  }
  ops::require_contiguous(argument, axes_);
  if (weight_heads_ * hidden_ > kMaxHidden) {
    reject(argument.name, " may have up to ", kMaxHidden, " elements");
  }
}

void Rows::choose_axes(unsigned breaks) {
  const auto next_axis = [&](int axis) {
    while (--axis >= 0 && x_.tensor.shape[axis] == 1) continue;
    return axis;
  };
  const int innermost = next_axis(row_axes_);
  tokens_ = rows_;
  if (breaks == 0 && weight_heads_ == 1) {
    token_axis_ = innermost;
    return;
  }
  head_axis_ = innermost;
  token_axis_ = weight_heads_ > 1 ? next_axis(innermost) : std::countr_zero(breaks);
  if (breaks != 0 && breaks != 1U << token_axis_) {
    reject(
        "the rows of x and the tensors like it must merge into the same two strides, "
        "[tokens, heads]; make them contiguous");
  }
  for (int axis = token_axis_ + 1; axis < row_axes_; ++axis) heads_ *= x_.tensor.shape[axis];
  tokens_ = rows_ / heads_;
}

RowView Rows::like_x(const ops::Argument& argument, Access access) {
  if (!argument.present()) return {};
  const lathe_tensor& tensor = argument.tensor;
  const int size = size_of(x_.dtype());
  const auto stride = [&](int axis) {
    return axis < 0 || rows_ == 0 ? 0 : tensor.strides[axis] * size;
  };
  const RowView view{static_cast<char*>(tensor.data), stride(token_axis_), stride(head_axis_)};
  const auto start = reinterpret_cast<std::uintptr_t>(tensor.data);
  address_bits_ |= start | view.token_stride | view.head_stride;
  overlaps_.add({argument.name, start, hidden_ * size, tokens_, view.token_stride, heads_,
                 view.head_stride, access == Access::write, true});
  if (data_ == ops::Data::ignored) {
    // With more rows, the stride of an axis that now has a single position will count too.
    for (int axis = 0; axis < row_axes_; ++axis) {
      address_bits_ |= static_cast<std::uintptr_t>(tensor.strides[axis]) * size;
    }
  }
  return view;
}

RowView Rows::parameter(const ops::Argument& argument, Access access) {
  if (!argument.present()) return {};
  const lathe_tensor& tensor = argument.tensor;
  const int size = size_of(argument.dtype());
  const std::int64_t heads = tensor.rank > axes_ ? tensor.shape[0] : 1;
  const RowView view{static_cast<char*>(tensor.data), 0, heads > 1 ? tensor.strides[0] * size : 0};
  const auto start = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (access == Access::write) {
    ops::require_contiguous(argument, tensor.rank);
  } else {
    address_bits_ |= start | view.head_stride;
  }
  overlaps_.add({argument.name, start, hidden_ * size, heads, view.head_stride, 1, 0,
                 access == Access::write, false});
  return view;
}

void* Rows::statistic(const ops::Argument& argument, Access access) {
  const std::int64_t count = ops::check_optional(argument, data_);
  if (!argument.present()) return nullptr;
  ops::require_dtype(argument, accumulator_of(x_.dtype()), "that of the statistics of x");
  if (count != rows_) {
    reject(argument.name, " must have one element for each of the ", rows_, " rows, got the shape ",
           ops::shape_text(argument.shape()));
  }
  if (count > 0) ops::require_contiguous(argument, argument.tensor.rank);
  overlaps_.add(argument, access);
  return argument.tensor.data;
}

RowProblem Rows::problem(bool batch_invariant) const {
  return {rows_, static_cast<int>(hidden_), x_.dtype(), address_bits_ % kWordBytes == 0,
          batch_invariant};
}

void check_eps(double eps) {
  if (!std::isfinite(eps) || eps < 0) reject("eps must be finite and not negative, got ", eps);
}

}  // namespace lathe::norm
