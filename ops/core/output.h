// The shape of an output, in terms of one input's axes, so that it holds for symbolic sizes too.
#pragma once

#include "lathe/ops.h"
#include "ops/core/call.h"

namespace lathe::ops {

class Output {
 public:
  // With the model's dtype and its first `axes` axes.
  Output(const Tensor& model, int axes) : model_(&model.view) {
    shape_.dtype = model.view.dtype;
    for (int axis = 0; axis < axes; ++axis) then_axis(axis);
  }
  static Output like(const Tensor& model) { return {model, model.rank()}; }

  Output& then_axis(int axis) { return then_product(axis, 1, 1, 1); }
  Output& then_size(std::int64_t size) { return add(-1, size); }
  // Of `span` axes from `first` on, rounded up to a multiple and then divided.
  Output& then_product(int first, int span, int multiple, int divisor);
  Output& of(DType dtype) {
    shape_.dtype = static_cast<int>(dtype);
    return *this;
  }
  Output& keeping_layout() {
    shape_.keeps_layout = 1;
    return *this;
  }
  Output& by_columns() {
    shape_.by_columns = 1;
    return *this;
  }

  // The dtype and shape that the op's argument with this index must have.
  static lathe_output describe(const Op& op, const void* args, int index);

 private:
  Output& add(int axis, std::int64_t size) {
    if (shape_.rank == LATHE_MAX_RANK) fail(LATHE_ERROR_INTERNAL, "an output has too many axes");
    shape_.axes[shape_.rank] = axis;
    shape_.shape[shape_.rank++] = size;
    return *this;
  }

  const lathe_tensor* model_;
  lathe_output shape_{};
};

// For an output whose shape is the caller's to choose.
[[noreturn]] void refuse_to_shape(const Tensor& output);

}  // namespace lathe::ops
