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

void Tables::require(const ops::Argument& argument, int least_rank, int most_rank,
                     const char* axes) const {
  ops::check_required(argument, data_);
  ops::require_rank(argument, least_rank, most_rank, axes);
}

Table Tables::view(const ops::Argument& argument, std::span<const std::int64_t> shape,
                   Access access, int merged) {
  const std::int64_t count = ops::check_optional(argument, data_);
  if (!argument.present()) return {};
  ops::require_shape(argument, shape, "from the other arguments");
  if (count == 0) return {};
  const lathe_tensor& tensor = argument.tensor;
  const int element = size_of(argument.dtype());
  Table table{static_cast<char*>(tensor.data),
              {ops::merged_stride(argument, merged) * element},
              argument.dtype() == DType::i64};
  for (int axis = merged; axis < tensor.rank; ++axis)
    table.strides[1 + axis - merged] = tensor.shape[axis] == 1 ? 0 : tensor.strides[axis] * element;
  overlaps.add(argument, access);
  return table;
}

Table Tables::indirection(const lathe_tensor& tensor, const Slots& slots, u32& positions) {
  const ops::Argument table{"indirection", tensor, ops::kInts};
  if (table.present()) {
    require(table, 3, 3, "[slots, beams, positions]");
    ops::require_contiguous(table, 1);
    positions = checked_size("indirection's positions", tensor.shape[2], INT32_MAX);
  }
  return view(table, {slots.count, slots.layout.beams, positions}, Access::write);
}

Slots Tables::slots(const lathe_tensor& state, const lathe_tensor& indices, SlotLayout layout,
                    std::int64_t& requests, Access access) {
  const ops::Argument all{"state", state, ops::kInts};
  const ops::Argument slots{"slots", indices, ops::kIndices};
  require(all, 2, 2, "[slots, bytes / 4]");
  const int count = checked_size("the number of slots", state.shape[0], Requests::kMaxCount);
  if (state.shape[1] < layout.bytes() / 4) {
    reject("state must have ", layout.bytes(), " bytes in each slot, for ", layout.beams,
           " beams of ", layout.max_length, " tokens; got ", state.shape[1] * 4);
  }
  ops::require_contiguous(all, 1);
  ops::require_aligned(all, 1, kWordBytes);
  if (slots.present()) require(slots, 1, 1, "[requests]");
  if (requests < 0) requests = slots.present() ? indices.shape[0] : count;
  if (requests > (slots.present() ? Requests::kMaxCount : count)) {
    reject("there are ", requests, " requests, for ", count, " slots");
  }
  return {view(all, all.shape(), access), view(slots, {requests}, Access::read),
          static_cast<u32>(count), layout};
}

}  // namespace lathe::beam
