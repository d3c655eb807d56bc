#include "ops/norm/rows.h"

#include "lathe/norm.h"

#include <bit>
#include <cmath>

namespace lathe::norm {

int count_row_axes(const ops::Tensor& x, int axes) {
  if (axes < 0 || larger(axes, 1) > x.rank())
    reject("axes must be from 1 to the rank of x, ", x.rank(), ", got ", axes == 0 ? 1 : axes);
  return x.rank() - larger(axes, 1);
}

Rows::Rows(ops::Call& call, const ops::Tensor& x, int axes,
           std::initializer_list<ops::Tensor> like_x, std::initializer_list<ops::Tensor> parameters)
    : call_(call), x_(x), row_axes_(count_row_axes(x, axes)), axes_(x.rank() - row_axes_) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    (axis < row_axes_ ? rows_ : hidden_) *= x.view.shape[axis];
  }
  if (hidden_ < 1 || hidden_ > kMaxHidden) {
    reject("x must have rows of 1 to ", kMaxHidden, " elements, got ", hidden_);
  }
  if (rows_ > kMaxRows) reject("x may have up to ", kMaxRows, " rows, got ", rows_);

  unsigned breaks = check_like_x(x);
  for (const ops::Tensor& tensor : like_x) {
    if (!tensor.present()) continue;
    ops::require_shape(tensor, x.shape(), "that of x");
    breaks |= check_like_x(tensor);
  }
  for (const ops::Tensor& tensor : parameters) check_parameter(tensor);
  choose_axes(breaks);
}

// Returns a bit for each axis that does not merge with the axes inside it.
unsigned Rows::check_like_x(const ops::Tensor& tensor) const {
  if (rows_ == 0) return 0;
  ops::require_contiguous(tensor, axes_);
  const lathe_tensor& view = tensor.view;
  unsigned breaks = 0;
  std::int64_t merging = -1;
  for (int axis = row_axes_ - 1; axis >= 0; --axis) {
    if (view.shape[axis] == 1) continue;
    if (merging >= 0 && view.strides[axis] != merging) breaks |= 1U << axis;
    merging = view.strides[axis] * view.shape[axis];
  }
  if (std::popcount(breaks) >= kMergedAxes) {
    reject(tensor.name, " has the strides ", ops::shape_text({view.strides, tensor.shape().size()}),
           ", but its rows may have three strides at most; make it contiguous");
  }
  return breaks;
}

void Rows::check_parameter(const ops::Tensor& tensor) {
  if (!tensor.present()) return;
  if (row_axes_ > 0 && tensor.rank() == axes_ + 1) {
    ops::require_shape(tensor, x_.shape().last(axes_ + 1),
                       "the heads and the normalised axes of x");
    weight_heads_ = larger<std::int64_t>(tensor.view.shape[0], 1);
  } else {
    ops::require_shape(tensor, x_.shape().last(axes_), "the normalised axes of x");
  }
  ops::require_contiguous(tensor, axes_);
  if (weight_heads_ * hidden_ > kMaxHidden) {
    reject(tensor.name, " may have up to ", kMaxHidden, " elements");
  }
}

void Rows::choose_axes(unsigned breaks) {
  // Rows with one stride are tokens, which spares the kernel a division.
  int part = breaks == 0 && weight_heads_ == 1 ? kTokens : kHeads;
  for (int axis = row_axes_ - 1; axis >= 0 && rows_ > 0; --axis) {
    if (x_.view.shape[axis] == 1) continue;
    // The weights' heads are one axis of x, which merges with no other.
    const bool ends_heads = part == kHeads && weight_heads_ > 1 && merged_[kHeads].innermost >= 0;
    if ((ends_heads || (breaks >> axis & 1) != 0) && ++part == kMergedAxes) {
      reject(
          "the rows of x and the tensors like it must merge into the same three strides, "
          "[batch, tokens, heads]; make them contiguous");
    }
    Merged& merged = merged_.at(part);
    if (merged.innermost < 0) merged.innermost = axis;
    merged.size *= static_cast<u32>(x_.view.shape[axis]);
  }
}

void Rows::take_like_x(RowView& view, const ops::Tensor& tensor) {
  if (tensor.present()) ops::require_dtype(tensor, x_.dtype(), "that of x");
  take_in_any_dtype(view, tensor);
}

void Rows::take_in_any_dtype(RowView& view, const ops::Tensor& tensor) {
  if (!tensor.present()) return;
  const int size = size_of(tensor.dtype());
  const auto stride = [&](int part) {
    const int axis = merged_.at(part).innermost;
    return axis < 0 ? 0 : tensor.view.strides[axis] * size;
  };
  view = {nullptr, stride(kTokens), stride(kHeads), stride(kBatch)};
  call_.point(view.data, tensor);
  std::uintptr_t bits = tensor.address() | view.token_stride | view.head_stride | view.batch_stride;
  // With more rows, the stride of an axis that now has a single position will count too.
  for (int axis = 0; !call_.has_data() && axis < row_axes_; ++axis)
    bits |= static_cast<std::uintptr_t>(tensor.view.strides[axis]) * size;
  // A narrower dtype moves in half words.
  address_bits_ |= size < size_of(x_.dtype()) ? 2 * bits : bits;
}

void Rows::take_parameter(RowView& view, const ops::Tensor& tensor) {
  if (!tensor.present()) return;
  const bool has_heads = tensor.rank() > axes_ && tensor.view.shape[0] > 1;
  view.head_stride = has_heads ? tensor.view.strides[0] * size_of(tensor.dtype()) : 0;
  call_.point(view.data, tensor);
  address_bits_ |= tensor.address() | view.head_stride;
}

void Rows::check_statistic(const ops::Tensor& tensor) const {
  if (!tensor.present()) return;
  ops::require_dtype(tensor, accumulator_of(x_.dtype()), "that of the statistics of x");
  if (ops::count_elements(tensor) != rows_) {
    reject(tensor.name, " must have one element for each of the ", rows_, " rows, got the shape ",
           ops::shape_text(tensor.shape()));
  }
  if (rows_ > 0) ops::require_contiguous(tensor, tensor.rank());
}

RowProblem Rows::problem(bool batch_invariant) const {
  RowProblem problem{rows_, {}, address_bits_ % kWordBytes == 0, batch_invariant};
  problem.bare.hidden = static_cast<int>(hidden_);
  problem.bare.dtype = x_.dtype();
  problem.bare.batched = merged_[kBatch].innermost >= 0;
  return problem;
}

void check_gate_mode(const lathe_tensor& gate, std::int64_t mode) {
  if (ops::is_present(gate) != (mode != LATHE_GATE_NONE))
    reject("gate and gate_mode must be given together");
}

void check_eps(double eps) {
  if (!std::isfinite(eps) || eps < 0) reject("eps must be finite and not negative, got ", eps);
}

}  // namespace lathe::norm
