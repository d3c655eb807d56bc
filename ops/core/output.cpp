#include "ops/core/output.h"

namespace lathe::ops {

Output& Output::then_product(int first, int span, int multiple, int divisor) {
  std::int64_t size = 1;
  bool overflows = false;
  for (int axis = first; axis < first + span; ++axis)
    overflows |= __builtin_mul_overflow(size, model_->shape[axis], &size);
  if (overflows || size > INT64_MAX - multiple) reject("an output's size would overflow");
  add(first, round_up<std::int64_t>(size, multiple) / divisor);
  shape_.spans[shape_.rank - 1] = span;
  shape_.multiples[shape_.rank - 1] = multiple;
  shape_.divisors[shape_.rank - 1] = divisor;
  return *this;
}

lathe_output Output::describe(const Op& op, const void* args, int index) {
  if (index < 0 || index >= std::ssize(op.arguments) ||
      op.arguments[index].role != Argument::Role::output ||
      !op.arguments[index].variants.hold(op.variant)) {
    reject("argument ", index, " is no output");
  }
  // Just enough that the hook can read the inputs' shapes. The launch checks the rest.
  for (const Argument& argument : op.arguments) {
    if (!argument.is_tensor()) continue;
    const Tensor tensor{argument.member.name, argument.tensor_in(args)};
    check_rank(tensor);
    if (argument.is_required && argument.role != Argument::Role::output &&
        argument.variants.hold(op.variant)) {
      require(tensor);
    }
  }
  const Tensors tensors(op, args);
  Output output = op.shape_output(tensors, op.arguments[index].tensor_in(args));
  output.shape_.like = static_cast<int>(&tensors.argument_of(*output.model_) - op.arguments.data());
  return output.shape_;
}

void refuse_to_shape(const Tensor& output) {
  reject(output.name, " must be given, since its shape does not follow from the inputs");
}

}  // namespace lathe::ops
