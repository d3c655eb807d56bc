#include "ops/beam/tables.h"

namespace lathe::beam {

int checked_size(const char* what, std::int64_t size, std::int64_t most) {
  if (size < 1 || size > most) reject(what, " must be from 1 to ", most, ", got ", size);
  return static_cast<int>(size);
}

SlotLayout checked_layout(std::int64_t beams, std::int64_t max_length) {
  return {checked_size("beams", beams, kMaxBeams),
          checked_size("max_length", max_length, kMaxLength)};
}

void Checker::take(Table& table, const lathe_tensor& member, std::span<const std::int64_t> shape,
                   int merged) const {
  const ops::Tensor tensor = call_[member];
  if (!tensor.present()) return;
  ops::require_shape(tensor, shape, "from the other arguments");
  if (ops::count_elements(tensor) == 0) return;
  const int element = size_of(tensor.dtype());
  table.strides[0] = ops::merged_stride(tensor, merged) * element;
  for (int axis = merged; axis < member.rank; ++axis)
    table.strides[1 + axis - merged] = member.shape[axis] == 1 ? 0 : member.strides[axis] * element;
  table.wide = tensor.dtype() == DType::i64;
  call_.point(table.data, tensor);
}

u32 Checker::take_indirection(Table& table, const lathe_tensor& member, const Slots& slots) const {
  const ops::Tensor tensor = call_[member];
  if (!tensor.present()) return 0;
  ops::require_rank(tensor, 3, 3, "[slots, beams, positions]");
  ops::require_contiguous(tensor, 1);
  const int positions = checked_size("indirection's positions", member.shape[2], INT32_MAX);
  take(table, member, {slots.count, slots.layout.beams, positions});
  return positions;
}

std::int64_t Checker::take_slots(Slots& slots, const lathe_tensor& state,
                                 const lathe_tensor& indices, std::int64_t requests) const {
  const ops::Tensor all = call_[state];
  const SlotLayout& layout = slots.layout;
  const bool is_indexed = ops::is_present(indices);
  ops::require_rank(all, 2, 2, "[slots, bytes / 4]");
  const int count = checked_size("the number of slots", state.shape[0], kMaxRequests);
  if (state.shape[1] < layout.bytes() / 4) {
    reject("state must have ", layout.bytes(), " bytes in each slot, for ", layout.beams,
           " beams of ", layout.max_length, " tokens; got ", state.shape[1] * 4);
  }
  ops::require_contiguous(all, 1);
  ops::require_aligned(all, 1, kWordBytes);
  if (is_indexed) ops::require_rank(call_[indices], 1, 1, "[requests]");
  if (requests < 0) requests = is_indexed ? indices.shape[0] : count;
  if (requests > (is_indexed ? kMaxRequests : count))
    reject("there are ", requests, " requests, for ", count, " slots");
  take(slots.state, state, all.shape());
  take(slots.slots, indices, {requests});
  slots.count = count;
  call_.skip_if(requests == 0);
  return requests;
}

}  // namespace lathe::beam
