#include "ops/core/batch.h"

namespace lathe::ops {
namespace {

std::int64_t byte_stride(const Tensor& tensor, int axis) {
  const bool steps = axis >= 0 && axis < tensor.rank() && tensor.view.shape[axis] > 1;
  return steps ? tensor.view.strides[axis] * size_of(tensor.dtype()) : 0;
}

void check_combination(const StateTensors& states) {
  if (states.pool.present()) {
    if (states.initial_state.present() || states.final_state.present())
      reject("give either pool, or initial_state and final_state");
    if (!states.indices.present()) reject("pool needs indices");
  } else {
    for (const Tensor& tensor : {states.indices, states.write_indices, states.accepted,
                                 states.draft_pool, states.checkpoint_offsets}) {
      if (tensor.present()) reject(tensor.name, " needs pool");
    }
    if (states.first_valid_slot > 0) reject("first_valid_slot needs pool");
  }
  if (states.first_valid_slot < 0)
    reject("first_valid_slot must not be negative, got ", states.first_valid_slot);
}

}  // namespace

void BatchProblem::settle() {
  if (rows > 0) {
    length = ceil_div(all_tokens(), larger<std::int64_t>(sequences, 1));
    return;
  }
  const std::int64_t total = sequences * length;
  if (total > kMaxTokens) reject("there may be up to ", kMaxTokens, " tokens, got ", total);
  // Single tokens need no cu_seqlens.
  rows = length > 1 ? 1 : total;
  tokens = length > 1 ? total : 1;
}

void BatchProblem::settle_packed() {
  settle();
  *this = in_one_row();
  settle();
}

int bounded(std::int64_t size, std::int64_t most, const char* tensor, const char* unit) {
  if (size < 1 || size > most) reject(tensor, " must have 1 to ", most, " ", unit, ", got ", size);
  return static_cast<int>(size);
}

void spread_drafts(Sequences& all, std::int64_t drafts, std::int64_t bytes) {
  all.write_indices.columns = static_cast<u32>(smaller(drafts, kMaxTokens));
  all.draft_stride = bytes;
  all.per_token = 1;
}

Batch::Batch(Call& call, const Tensor& first, int own_axes, const char* axes,
             const StateTensors& states)
    : call_(call), first_(first), states_(states), token_axes_(first.rank() - own_axes) {
  require_rank(first, own_axes + 1, own_axes + 2, axes);
  const std::int64_t* shape = first.view.shape;
  problem_ = {.sequences = shape[0],
              .length = 0,
              .rows = shape[0],
              .tokens = token_axes_ == 2 ? shape[1] : 1,
              .aligned = 1,
              .is_even = !states.cu_seqlens.present()};

  const Tensor& starts = states.cu_seqlens;
  if (starts.present()) {
    require_rank(starts, 1, 1, "[sequences + 1]");
    if (starts.view.shape[0] == 0)
      reject("cu_seqlens must have one element more than there are sequences, got none");
    if (token_axes_ == 2 && shape[0] != 1) {
      reject("with cu_seqlens, the token axes of ", first.name,
             " must be [total] or [1, total], got the shape ", shape_text(first.shape()));
    }
    problem_ = problem_.packed(starts.view.shape[0] - 1, shape[token_axes_ - 1]);
  }
  if (problem_.sequences > kMaxSequences)
    reject("there may be up to ", kMaxSequences, " sequences, got ", problem_.sequences);
  if (problem_.tokens > kMaxTokens || problem_.all_tokens() > kMaxTokens) {
    reject(first.name, " may have up to ", kMaxTokens, " tokens, got the shape ",
           shape_text(first.shape()));
  }
  call.skip_if(problem_.sequences == 0);
}

std::int64_t Batch::own_size(const Tensor& tensor, int axis) const {
  if (tensor.rank() != first_.rank()) {
    reject(tensor.name, " must have ", first_.rank(), " axes, as ", first_.name,
           " has, got the shape ", shape_text(tensor.shape()));
  }
  return tensor.view.shape[token_axes_ + axis];
}

void Batch::take_tokens(TokenView& view, const Tensor& tensor, Shape own, const char* reason) {
  if (!tensor.present()) return;
  require_shape(tensor, first_.shape().first(token_axes_), own, reason);
  const bool packed = states_.cu_seqlens.present();
  view.sequence_stride = packed ? 0 : byte_stride(tensor, 0);
  view.token_stride = packed || token_axes_ == 2 ? byte_stride(tensor, token_axes_ - 1) : 0;
  view.head_stride = byte_stride(tensor, token_axes_);
  call_.point(view.data, tensor);
}

void Batch::take_indices(IndexView& view, const Tensor& tensor) {
  constexpr std::int64_t kMaxStride = std::int64_t{1} << 31;
  if (!tensor.present()) return;
  if (larger(byte_stride(tensor, 0), byte_stride(tensor, 1)) > kMaxStride)
    reject(tensor.name, " may have strides of up to 2 GiB");
  view.row_stride = static_cast<u32>(byte_stride(tensor, 0));
  view.column_stride = static_cast<u32>(byte_stride(tensor, 1));
  view.columns = tensor.rank() == 2 ? static_cast<u32>(tensor.view.shape[1]) : 1;
  view.high_offset = tensor.dtype() == DType::i64 ? 4 : 0;
  call_.point(view.data, tensor);
}

void Batch::take_state(StateView& view, const Tensor& tensor) {
  view = {nullptr, byte_stride(tensor, 0), byte_stride(tensor, 1), byte_stride(tensor, 2)};
  call_.point(view.data, tensor);
}

void Batch::needs_alignment(const Tensor& tensor) {
  std::uintptr_t bits = tensor.address();
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis) {
    // In a later call, the stride of an axis that now has a single position will count too.
    if (!call_.has_data() || tensor.view.shape[axis] > 1)
      bits |= static_cast<std::uintptr_t>(tensor.view.strides[axis]) * size_of(tensor.dtype());
  }
  if (bits % kWordBytes != 0) problem_.aligned = 0;
}

DType Batch::check_states(Shape shape, const char* reason) const {
  DType dtype = DType::none;
  for (const Tensor* state : {&states_.initial_state, &states_.final_state, &states_.pool}) {
    if (!state->present()) continue;
    const bool pooled = state == &states_.pool && state->rank() > 0;
    const std::int64_t count = pooled ? state->view.shape[0] : problem_.sequences;
    require_shape(*state, {&count, 1}, shape, reason);
    if (count > kMaxSlots) reject("pool may have up to ", kMaxSlots, " slots, got ", count);
    if (dtype != DType::none) require_dtype(*state, dtype, "that of initial_state");
    dtype = state->dtype();
  }
  return dtype;
}

void Batch::take_per_sequence(IndexView& view, const Tensor& tensor, int most_axes) {
  if (!tensor.present()) return;
  require_rank(tensor, 1, most_axes,
               most_axes == 1 ? "[sequences]" : "[sequences] or [sequences, drafts]");
  if (tensor.view.shape[0] != problem_.sequences) {
    reject(tensor.name, " must have a row for each of the ", problem_.sequences,
           " sequences, got the shape ", shape_text(tensor.shape()));
  }
  if (tensor.rank() == 2) bounded(tensor.view.shape[1], kMaxTokens, tensor.name, "drafts");
  take_indices(view, tensor);
}

DType Batch::take_sequences(Sequences& all, Shape shape, const char* reason) {
  const DType dtype = check_states(shape, reason);
  take_indices(all.cu_seqlens, states_.cu_seqlens);
  take_per_sequence(all.indices, states_.indices, 2);
  take_per_sequence(all.write_indices, states_.destination_indices(), 2);
  take_per_sequence(all.accepted, states_.accepted, 1);
  take_per_sequence(all.has_initial_state, states_.has_initial_state, 1);
  check_combination(states_);
  take_state(all.source, states_.source());
  if (!states_.draft_pool.present()) take_state(all.destination, states_.destination());
  const bool pooled = states_.pool.present();
  all.first_slot = pooled ? states_.first_valid_slot : 0;
  all.slots = static_cast<int>(pooled ? states_.pool.view.shape[0] : problem_.sequences);
  all.destination_slots = all.slots;
  all.count = static_cast<int>(problem_.sequences);
  all.tokens = static_cast<int>(problem_.tokens);
  all.per_token = states_.destination_indices().rank() == 2 && !states_.stores_last;
  return dtype;
}

void Batch::take_draft_pool(Sequences& all, int axes, Shape shape, const char* reason) {
  const Tensor& drafts = states_.draft_pool;
  const int rank = axes + static_cast<int>(shape.size());
  require_rank(drafts, rank, rank, reason);
  require_shape(drafts, drafts.shape().first(axes), shape, reason);
  require_dtype(drafts, states_.pool.dtype(), "that of pool");
  if (all.per_token != 0)
    reject("with draft_pool, ", states_.destination_indices().name, " must have one axis");
  all.destination_slots = bounded(drafts.view.shape[0], kMaxSlots, drafts.name, "slots");
  all.destination = {nullptr, byte_stride(drafts, 0), byte_stride(drafts, axes),
                     byte_stride(drafts, axes + 1)};
  call_.point(all.destination.data, drafts);
  if (axes == 1) return;
  spread_drafts(all, bounded(drafts.view.shape[1], kMaxTokens, drafts.name, "drafts"),
                byte_stride(drafts, 1));
}

void Batch::take_checkpoint_offsets(Checkpoints& points, const Sequences& all) {
  if (!states_.checkpoint_indices.present()) reject("checkpoint_offsets needs checkpoint_indices");
  if (all.per_token != 0) reject("checkpoints do not go with a state for each draft");
  take_per_sequence(points.offsets, states_.checkpoint_offsets, 1);
  take_per_sequence(points.indices, states_.checkpoint_indices, 1);
  take_state(points.states, states_.pool);
  points.interval = kCheckpointGrain;
}

}  // namespace lathe::ops
