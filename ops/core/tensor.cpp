#include "ops/core/tensor.h"

#include <algorithm>
#include <array>

namespace lathe::ops {

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t size : shape) append_item(text, std::to_string(size));
  return "[" + text + "]";
}

void check_well_formed(const Tensor& tensor, DTypeSet accepted) {
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;
  const lathe_tensor& view = tensor.view;
  if (!accepted.holds(tensor.dtype())) {
    const bool known = tensor.present() && is_dtype(view.dtype);
    reject(tensor.name, " must have the dtype ", accepted.names(), ", got ",
           known ? name_of(tensor.dtype()) : concat("the value ", view.dtype));
  }
  check_rank(tensor);
  std::int64_t count = 1;
  bool empty = false;
  for (int axis = 0; axis < view.rank; ++axis) {
    const std::int64_t size = view.shape[axis];
    if (size < 0) reject(tensor.name, " has a negative size: ", shape_text(tensor.shape()));
    empty = empty || size == 0;
    if (size <= 1) continue;
    if (view.strides[axis] < 0) {
      reject(tensor.name, " has a negative stride, ", view.strides[axis], ", on axis ", axis);
    }
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(count, size, &count) || count > kMaxElements ||
        __builtin_mul_overflow(size, view.strides[axis], &reach) || reach > kMaxElements) {
      reject(tensor.name, " spans more than 2^48 elements");
    }
  }
  if (!empty && (tensor.address() & (size_of(tensor.dtype()) - 1)) != 0) {
    reject(tensor.name, " must be aligned to its ", size_of(tensor.dtype()),
           "-byte elements, got the address ", view.data);
  }
}

void require(const Tensor& tensor) {
  if (!tensor.present()) reject(tensor.name, " is required, but is absent");
}

void require_dtype(const Tensor& tensor, DType expected, const char* reason) {
  if (tensor.dtype() != expected) {
    reject(tensor.name, " must have the dtype ", name_of(expected), " (", reason, "), got ",
           name_of(tensor.dtype()));
  }
}

void require_shape(const Tensor& tensor, std::span<const std::int64_t> expected,
                   const char* reason) {
  const std::span<const std::int64_t> shape = tensor.shape();
  bool same = shape.size() == expected.size();
  for (std::size_t axis = 0; same && axis < shape.size(); ++axis)
    same = shape[axis] == expected[axis];
  if (!same) {
    reject(tensor.name, " must have the shape ", shape_text(expected), " (", reason, "), got ",
           shape_text(shape));
  }
}

void require_shape(const Tensor& tensor, std::span<const std::int64_t> leading,
                   std::initializer_list<std::int64_t> rest, const char* reason) {
  std::array<std::int64_t, LATHE_MAX_RANK> shape{};
  std::ranges::copy(rest, std::ranges::copy(leading, shape.begin()).out);
  require_shape(tensor, std::span(shape).first(leading.size() + rest.size()), reason);
}

void require_rank(const Tensor& tensor, int least, int most, const char* axes) {
  if (tensor.rank() < least || tensor.rank() > most) {
    reject(tensor.name, " must have the axes ", axes, ", got the shape ",
           shape_text(tensor.shape()));
  }
}

void require_contiguous(const Tensor& tensor, int axes) {
  const lathe_tensor& view = tensor.view;
  std::int64_t expected = 1;
  for (int axis = view.rank - 1; axis >= view.rank - axes; --axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != expected) {
      reject(tensor.name, " must have the stride ", expected, " on axis ", axis,
             " (it must be contiguous there), got ", view.strides[axis]);
    }
    expected *= view.shape[axis];
  }
}

std::int64_t count_positions(const Tensor& tensor, int axes) {
  std::int64_t count = 1;
  for (const std::int64_t size : tensor.shape().first(axes)) {
    if (__builtin_mul_overflow(count, size, &count)) count = INT64_MAX;
  }
  return count;
}

std::int64_t count_elements(const Tensor& tensor) {
  return tensor.present() ? count_positions(tensor, tensor.rank()) : 0;
}

std::int64_t merged_stride(const Tensor& tensor, int axes) {
  const lathe_tensor& view = tensor.view;
  std::int64_t stride = 0;
  std::int64_t positions = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (view.shape[axis] == 1) continue;
    if (positions == 1) stride = view.strides[axis];
    std::int64_t expected = 0;
    if (__builtin_mul_overflow(stride, positions, &expected) || view.strides[axis] != expected) {
      reject(tensor.name, " must have the stride ", expected, " on axis ", axis,
             " (one stride must step through its first ", axes, " axes), got ", view.strides[axis]);
    }
    positions *= view.shape[axis];
  }
  return stride;
}

void require_aligned(const Tensor& tensor, int axes, int bytes) {
  const lathe_tensor& view = tensor.view;
  if (tensor.address() % bytes != 0)
    reject(tensor.name, " must be aligned to ", bytes, " bytes, got the address ", view.data);
  for (int axis = 0; axis < view.rank - axes; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] * size_of(tensor.dtype()) % bytes != 0) {
      reject(tensor.name, " must have strides that are multiples of ", bytes, " bytes, got ",
             view.strides[axis], " elements on axis ", axis);
    }
  }
}

bool is_same_view(const lathe_tensor& a, const lathe_tensor& b) {
  bool same = a.data == b.data && a.dtype == b.dtype && a.rank == b.rank;
  for (int axis = 0; same && axis < a.rank; ++axis) {
    same = a.shape[axis] == b.shape[axis] &&
           (a.shape[axis] == 1 || a.strides[axis] == b.strides[axis]);
  }
  return same;
}

}  // namespace lathe::ops
