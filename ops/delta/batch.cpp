#include "ops/delta/batch.h"

#include <algorithm>

namespace lathe::delta {
namespace {

std::int64_t byte_stride(const ops::Argument& argument, int axis) {
  const lathe_tensor& tensor = argument.tensor;
  const bool steps = axis >= 0 && axis < tensor.rank && tensor.shape[axis] > 1;
  return steps ? tensor.strides[axis] * size_of(argument.dtype()) : 0;
}

void check_combination(const StateFields& fields) {
  if (fields.pool.present()) {
    if (fields.initial_state.present() || fields.final_state.present()) {
      reject("give either pool, or initial_state and final_state");
    }
    if (!fields.indices.present()) reject("pool needs indices");
  } else {
    for (const ops::Argument* field : {&fields.indices, &fields.write_indices, &fields.accepted}) {
      if (field->present()) reject(field->name, " needs pool");
    }
    if (fields.first_valid_slot > 0) reject("first_valid_slot needs pool");
  }
  if (fields.first_valid_slot < 0) {
    reject("first_valid_slot must not be negative, got ", fields.first_valid_slot);
  }
}

}  // namespace

IndexView index_view(const ops::Argument& argument) {
  constexpr std::int64_t kMaxStride = std::int64_t{1} << 31;
  if (!argument.present()) return {};
  const std::int64_t row_stride = byte_stride(argument, 0);
  const std::int64_t column_stride = byte_stride(argument, 1);
  if (larger(row_stride, column_stride) > kMaxStride)
    reject(argument.name, " may have strides of up to 2 GiB");
  return {static_cast<const char*>(argument.tensor.data), static_cast<u32>(row_stride),
          static_cast<u32>(column_stride),
          argument.tensor.rank == 2 ? static_cast<u32>(argument.tensor.shape[1]) : 1,
          argument.dtype() == DType::i64 ? 4U : 0U};
}

StateView state_view(const ops::Argument& argument) {
  return {static_cast<char*>(argument.tensor.data), byte_stride(argument, 0),
          byte_stride(argument, 1), byte_stride(argument, 2)};
}

bool is_same_view(const lathe_tensor& a, const lathe_tensor& b) {
  bool same = a.data == b.data && a.dtype == b.dtype && a.rank == b.rank;
  for (int axis = 0; same && axis < a.rank; ++axis) {
    same = a.shape[axis] == b.shape[axis] &&
           (a.shape[axis] == 1 || a.strides[axis] == b.strides[axis]);
  }
  return same;
}

int bounded(std::int64_t size, std::int64_t most, const char* tensor, const char* unit) {
  if (size < 1 || size > most) reject(tensor, " must have 1 to ", most, " ", unit, ", got ", size);
  return static_cast<int>(size);
}

Batch::Batch(const ops::Argument& first, int own_axes, const char* axes, const StateFields& fields,
             ops::Data data)
    : first_(first),
      fields_(fields),
      data_(data),
      token_axes_(first.tensor.rank - own_axes),
      overlaps_(data) {
  ops::check_required(first, data);
  ops::require_rank(first, own_axes + 1, own_axes + 2, axes);
  const std::int64_t* shape = first.tensor.shape;
  problem_ = {shape[0], shape[0], token_axes_ == 2 ? shape[1] : 1, true};

  const ops::Argument& starts = fields.cu_seqlens;
  const std::int64_t bounds = ops::check_optional(starts, data);
  if (starts.present()) {
    ops::require_rank(starts, 1, 1, "[sequences + 1]");
    if (bounds == 0)
      reject("cu_seqlens must have one element more than there are sequences, got none");
    if (token_axes_ == 2 && shape[0] != 1) {
      reject("with cu_seqlens, the token axes of ", first.name,
             " must be [total] or [1, total], got the shape ", ops::shape_text(first.shape()));
    }
    problem_ = {bounds - 1, 1, shape[token_axes_ - 1], true};
    claim(starts, Access::read);
  }
  if (problem_.sequences > kMaxSequences) {
    reject("there may be up to ", kMaxSequences, " sequences, got ", problem_.sequences);
  }
  if (problem_.tokens > kMaxTokens || problem_.rows * problem_.tokens > kMaxTokens) {
    reject(first.name, " may have up to ", kMaxTokens, " tokens, got the shape ",
           ops::shape_text(first.shape()));
  }
}

std::int64_t Batch::own_size(const ops::Argument& argument, int axis) const {
  ops::check_required(argument, data_);
  if (argument.tensor.rank != first_.tensor.rank) {
    reject(argument.name, " must have ", first_.tensor.rank, " axes, as ", first_.name,
           " has, got the shape ", ops::shape_text(argument.shape()));
  }
  return argument.tensor.shape[token_axes_ + axis];
}

TokenView Batch::tokens(const ops::Argument& argument, Shape own, const char* reason) {
  ops::check_optional(argument, data_);
  if (!argument.present()) return {};
  ops::require_shape(argument, first_.shape().first(token_axes_), own, reason);
  const bool packed = fields_.cu_seqlens.present();
  return {static_cast<char*>(argument.tensor.data), packed ? 0 : byte_stride(argument, 0),
          packed || token_axes_ == 2 ? byte_stride(argument, token_axes_ - 1) : 0,
          byte_stride(argument, token_axes_)};
}

void Batch::needs_alignment(const ops::Argument& argument) {
  const lathe_tensor& tensor = argument.tensor;
  auto bits = reinterpret_cast<std::uintptr_t>(tensor.data);
  for (int axis = 0; axis + 1 < tensor.rank; ++axis) {
    // In a later call, the stride of an axis that now has a single position will count too.
    if (data_ == ops::Data::ignored || tensor.shape[axis] > 1) {
      bits |= static_cast<std::uintptr_t>(tensor.strides[axis]) * size_of(argument.dtype());
    }
  }
  problem_.aligned = problem_.aligned && bits % kWordBytes == 0;
}

void Batch::check_state(const ops::Argument& state, Shape shape, const char* reason) {
  ops::check_optional(state, data_);
  if (!state.present()) return;
  const bool pooled = &state == &fields_.pool && state.tensor.rank > 0;
  const std::int64_t count = pooled ? state.tensor.shape[0] : problem_.sequences;
  ops::require_shape(state, {&count, 1}, shape, reason);
  if (count > kMaxSlots) reject("pool may have up to ", kMaxSlots, " slots, got ", count);
  if (state_dtype_ != DType::none) ops::require_dtype(state, state_dtype_, "that of initial_state");
  state_dtype_ = state.dtype();
}

IndexView Batch::per_sequence(const ops::Argument& argument, int most_axes) {
  ops::check_optional(argument, data_);
  if (!argument.present()) return {};
  ops::require_rank(argument, 1, most_axes,
                    most_axes == 1 ? "[sequences]" : "[sequences] or [sequences, drafts]");
  if (argument.tensor.shape[0] != problem_.sequences) {
    reject(argument.name, " must have a row for each of the ", problem_.sequences,
           " sequences, got the shape ", ops::shape_text(argument.shape()));
  }
  if (argument.tensor.rank == 2)
    bounded(argument.tensor.shape[1], kMaxTokens, argument.name, "drafts");
  claim(argument, Access::read);
  return index_view(argument);
}

Sequences Batch::states(Shape shape, const char* reason, DType otherwise) {
  const StateFields& fields = fields_;
  for (const ops::Argument* state : {&fields.initial_state, &fields.final_state, &fields.pool}) {
    check_state(*state, shape, reason);
  }
  if (state_dtype_ == DType::none) state_dtype_ = otherwise;
  if (!is_same_view(fields.source().tensor, fields.destination().tensor)) {
    claim(fields.source(), Access::read);
  }
  claim(fields.destination(), Access::write);

  const bool pooled = fields.pool.present();
  Sequences all{};
  all.cu_seqlens = index_view(fields.cu_seqlens);
  all.indices = per_sequence(fields.indices, 2);
  all.write_indices = per_sequence(fields.write_indices, 2);
  if (!fields.write_indices.present()) all.write_indices = all.indices;
  all.accepted = per_sequence(fields.accepted, 1);
  all.has_initial_state = per_sequence(fields.has_initial_state, 1);
  check_combination(fields);
  all.source = state_view(fields.source());
  all.destination = state_view(fields.destination());
  all.first_slot = pooled ? fields.first_valid_slot : 0;
  all.slots = static_cast<int>(pooled ? fields.pool.tensor.shape[0] : problem_.sequences);
  all.count = static_cast<int>(problem_.sequences);
  all.tokens = static_cast<int>(problem_.tokens);
  all.per_token = fields.destination_indices().tensor.rank == 2;
  return all;
}

}  // namespace lathe::delta
