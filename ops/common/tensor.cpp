#include "ops/common/tensor.h"

#include <algorithm>
#include <array>

#include "ops/common/dtype.h"

namespace lathe::ops {

static_assert(static_cast<int>(DType::f16) == LATHE_FP16 &&
              static_cast<int>(DType::bf16) == LATHE_BF16 &&
              static_cast<int>(DType::f32) == LATHE_FP32 &&
              static_cast<int>(DType::f64) == LATHE_FP64 &&
              static_cast<int>(DType::i32) == LATHE_INT32 &&
              static_cast<int>(DType::i64) == LATHE_INT64 &&
              static_cast<int>(DType::flag) == LATHE_BOOL);

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t size : shape) append_item(text, std::to_string(size));
  return "[" + text + "]";
}

std::int64_t check_given(const Argument& argument, Data data) {
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;
  const lathe_tensor& tensor = argument.tensor;
  if (!argument.accepted.hold(argument.dtype())) {
    const bool known = tensor.dtype >= LATHE_FP16 && tensor.dtype <= LATHE_BOOL;
    reject(argument.name, " must have the dtype ", argument.accepted.names, ", got ",
           known ? name_of(argument.dtype()) : concat("the value ", tensor.dtype));
  }
  if (tensor.rank < 0 || tensor.rank > LATHE_MAX_RANK) {
    reject(argument.name, " may have 0 to ", LATHE_MAX_RANK, " axes, got ", tensor.rank);
  }
  std::int64_t count = 1;
  bool empty = false;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const std::int64_t size = tensor.shape[axis];
    if (size < 0) reject(argument.name, " has a negative size: ", shape_text(argument.shape()));
    empty = empty || size == 0;
    if (size <= 1) continue;
    if (tensor.strides[axis] < 0) {
      reject(argument.name, " has a negative stride, ", tensor.strides[axis], ", on axis ", axis);
    }
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(count, size, &count) || count > kMaxElements ||
        __builtin_mul_overflow(size, tensor.strides[axis], &reach) || reach > kMaxElements) {
      reject(argument.name, " spans more than 2^48 elements");
    }
  }
  if (empty) return 0;
  if (data == Data::needed && tensor.data == nullptr) {
    reject(argument.name, " has a null data pointer");
  }
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (size_of(argument.dtype()) - 1)) != 0) {
    reject(argument.name, " must be aligned to its ", size_of(argument.dtype()),
           "-byte elements, got the address ", tensor.data);
  }
  return count;
}

void require(const Argument& argument) {
  if (!argument.present()) reject(argument.name, " is required, but is absent");
}

void require_dtype(const Argument& argument, DType expected, const char* reason) {
  if (argument.dtype() != expected) {
    reject(argument.name, " must have the dtype ", name_of(expected), " (", reason, "), got ",
           name_of(argument.dtype()));
  }
}

void require_shape(const Argument& argument, std::span<const std::int64_t> expected,
                   const char* reason) {
  const std::span<const std::int64_t> shape = argument.shape();
  bool same = shape.size() == expected.size();
  for (std::size_t axis = 0; same && axis < shape.size(); ++axis)
    same = shape[axis] == expected[axis];
  if (!same) {
    reject(argument.name, " must have the shape ", shape_text(expected), " (", reason, "), got ",
           shape_text(shape));
  }
}

void require_shape(const Argument& argument, std::span<const std::int64_t> leading,
                   std::initializer_list<std::int64_t> rest, const char* reason) {
  std::array<std::int64_t, LATHE_MAX_RANK> shape{};
  std::ranges::copy(rest, std::ranges::copy(leading, shape.begin()).out);
  require_shape(argument, std::span(shape).first(leading.size() + rest.size()), reason);
}

void require_rank(const Argument& argument, int least, int most, const char* axes) {
  if (argument.tensor.rank < least || argument.tensor.rank > most) {
    reject(argument.name, " must have the axes ", axes, ", got the shape ",
           shape_text(argument.shape()));
  }
}

void require_contiguous(const Argument& argument, int axes) {
  const lathe_tensor& tensor = argument.tensor;
  std::int64_t expected = 1;
  for (int axis = tensor.rank - 1; axis >= tensor.rank - axes; --axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != expected) {
      reject(argument.name, " must have the stride ", expected, " on axis ", axis,
             " (it must be contiguous there), got ", tensor.strides[axis]);
    }
    expected *= tensor.shape[axis];
  }
}

std::int64_t count_positions(const Argument& argument, int axes) {
  std::int64_t count = 1;
  for (const std::int64_t size : argument.shape().first(axes)) {
    if (__builtin_mul_overflow(count, size, &count)) count = INT64_MAX;
  }
  return count;
}

std::int64_t merged_stride(const Argument& argument, int axes) {
  const lathe_tensor& tensor = argument.tensor;
  std::int64_t stride = 0;
  std::int64_t positions = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (positions == 1) stride = tensor.strides[axis];
    std::int64_t expected = 0;
    if (__builtin_mul_overflow(stride, positions, &expected) || tensor.strides[axis] != expected) {
      reject(argument.name, " must have the stride ", expected, " on axis ", axis,
             " (one stride must step through its first ", axes, " axes), got ",
             tensor.strides[axis]);
    }
    positions *= tensor.shape[axis];
  }
  return stride;
}

void require_aligned(const Argument& argument, int axes, int bytes) {
  const lathe_tensor& tensor = argument.tensor;
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % bytes != 0)
    reject(argument.name, " must be aligned to ", bytes, " bytes, got the address ", tensor.data);
  for (int axis = 0; axis < tensor.rank - axes; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] * size_of(argument.dtype()) % bytes != 0) {
      reject(argument.name, " must have strides that are multiples of ", bytes, " bytes, got ",
             tensor.strides[axis], " elements on axis ", axis);
    }
  }
}

}  // namespace lathe::ops
