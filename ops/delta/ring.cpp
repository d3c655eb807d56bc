#include "ops/delta/ring.h"

namespace lathe::delta {
namespace {

using ops::Tensor;

constexpr int kMaxReplayedKeyDim = 256;

void take_view(ops::Call& call, RingView& view, const Tensor& tensor) {
  const auto stride = [&](int axis) { return tensor.view.strides[axis] * size_of(tensor.dtype()); };
  if (larger(stride(1), stride(2)) > std::int64_t{1} << 31)
    reject(tensor.name, " may have strides of up to 2 GiB between heads and rows");
  view = {nullptr, stride(0), static_cast<u32>(stride(1)), static_cast<u32>(stride(2))};
  call.point(view.data, tensor);
}

void take_records(ops::Call& call, const RingTensors& ring, const RuleShape& shape,
                  RingParams& params) {
  for (const Tensor& tensor : {ring.k, ring.u, ring.g}) {
    if (!tensor.present())
      reject("replay needs ring_k, ring_u and ring_g; ", tensor.name, " is absent");
  }
  ops::require_rank(ring.k, 4, 4, "[slots, key heads, rows, K]");
  const std::int64_t* sizes = ring.k.view.shape;
  const int slots = params.slots = ops::bounded(sizes[0], ops::kMaxSlots, "ring_k", "slots");
  const int rows = params.cursors.rows = ops::bounded(sizes[2], kMaxRingRows, "ring_k", "rows");
  params.shares_keys = sizes[1] != shape.heads();
  const int key_heads = params.shares_keys != 0 ? shape.key_heads : shape.heads();
  const auto take = [&](RingView& view, const Tensor& tensor, int heads, int size,
                        const char* axes) {
    if (!tensor.present()) return;
    ops::require_shape(tensor, {}, {slots, heads, rows, size}, axes);
    ops::require_dtype(tensor, ring.k.dtype(), "that of ring_k");
    ops::require_contiguous(tensor, 1);
    ops::require_aligned(tensor, 1, kWordBytes);
    take_view(call, view, tensor);
  };
  take(params.k, ring.k, key_heads, shape.key_dim, "slots, key heads or heads, rows, K");
  take(params.k_low, ring.k_low, key_heads, shape.key_dim, "that of ring_k");
  take(params.u, ring.u, shape.heads(), shape.value_dim, "slots, heads, rows, V");
  take(params.u_low, ring.u_low, shape.heads(), shape.value_dim, "that of ring_u");
  if (shape.channel_decay != 0) {
    ops::require_shape(ring.g, {}, {slots, shape.heads(), rows, shape.key_dim},
                       "slots, heads, rows, K");
    ops::require_contiguous(ring.g, 1);
    ops::require_aligned(ring.g, 1, kWordBytes);
    if (ring.summed) reject("summed_gates does not go with a decay for each channel");
  } else {
    ops::require_shape(ring.g, {}, {slots, shape.heads(), rows}, "slots, heads, rows");
  }
  take_view(call, params.g, ring.g);
}

void check_states(const ops::StateTensors& states) {
  for (const Tensor& tensor :
       {states.accepted, states.has_initial_state, states.draft_pool, states.checkpoint_indices}) {
    if (tensor.present()) reject(tensor.name, " does not go with replay");
  }
  if (!states.source().present() ||
      !ops::is_same_view(states.source().view, states.destination().view))
    reject("replay needs its states in place, in one pool");
  for (const Tensor& tensor : {states.indices, states.write_indices}) {
    if (tensor.present()) ops::require_rank(tensor, 1, 1, "[sequences], with replay");
  }
}

void refuse_unused(const RingTensors& ring, const FlushRule& flushes) {
  const auto refuse_if = [](bool is_given, const char* name) {
    if (is_given) reject(name, " needs ring_k, ring_u and ring_g");
  };
  for (const Tensor& tensor :
       {ring.k_low, ring.u_low, ring.indices, ring.cursors, ring.starts, flushes.forced})
    refuse_if(tensor.present(), tensor.name);
  refuse_if(ring.by_slot, "cursors_by_slot");
  refuse_if(ring.summed, "summed_gates");
  refuse_if(flushes.length != 0, "ring_length");
  refuse_if(flushes.drafts, "ring_drafts");
}

}  // namespace

void check_replayable(const RuleShape& shape) {
  if (shape.key_dim % 8 != 0 || shape.value_dim % 8 != 0 || shape.key_dim > kMaxReplayedKeyDim) {
    reject("replay needs K and V to be multiples of 8, and K up to ", kMaxReplayedKeyDim, ", got ",
           shape.key_dim, " and ", shape.value_dim);
  }
}

DType take_ring(ops::Call& call, const RingTensors& ring, CheckedRule& rule, RingParams& params) {
  auto& [batch, shape] = rule;
  check_replayable(shape);
  check_states(batch.states());
  take_records(call, ring, shape, params);
  const std::int64_t sequences = batch.problem().sequences;
  const std::int64_t states = batch.states().source().view.shape[0];
  if (!ring.indices.present() && params.slots != states)
    reject("without ring_indices, ring_k must have the ", states, " slots of pool, got ",
           params.slots);
  const auto take = [&](IndexView& view, const Tensor& tensor, bool by_slot) {
    if (!tensor.present()) return;
    ops::require_shape(tensor, {}, {by_slot ? params.slots : sequences},
                       by_slot ? "the slots of ring_k" : "the sequences");
    batch.take_indices(view, tensor);
  };
  take(params.indices, ring.indices, false);
  take(params.cursors.counts, ring.cursors, ring.by_slot);
  take(params.cursors.starts, ring.starts, ring.by_slot);
  params.cursors.by_slot = ring.by_slot;
  params.cursors.length = params.cursors.rows;
  params.summed = ring.summed;
  params.exact = ring.exact;
  return ring.k.dtype();
}

void take_flush_rule(const FlushRule& flushes, ops::Batch& batch, Cursors& cursors) {
  if (flushes.length < 0 || flushes.length > cursors.rows)
    reject("ring_length must be from 1 to the ring's ", cursors.rows, " rows, got ",
           flushes.length);
  if (flushes.drafts && cursors.counts.columns != 0 &&
      (flushes.length == 0 || cursors.starts.columns == 0))
    reject("drafts with cursors need ring_starts and ring_length");
  cursors.length = flushes.length != 0 ? flushes.length : cursors.rows;
  cursors.drafts = flushes.drafts;
  if (!flushes.forced.present()) return;
  ops::require_shape(flushes.forced, {}, {batch.problem().sequences}, "the sequences");
  batch.take_indices(cursors.forced, flushes.forced);
  cursors.forced_bytes = size_of(flushes.forced.dtype());
}

DType take_replay(ops::Call& call, const RingTensors& ring, const FlushRule& flushes,
                  CheckedRule& rule, RingParams& params) {
  if (!ring.k.present() && !ring.u.present() && !ring.g.present()) {
    refuse_unused(ring, flushes);
    return DType::none;
  }
  const DType record = take_ring(call, ring, rule, params);
  // Each step would then write over the record of the one before.
  if (!flushes.drafts && !ring.cursors.present()) reject("replay needs cursors, or ring_drafts");
  take_flush_rule(flushes, rule.batch, params.cursors);
  const ops::BatchProblem batch = rule.batch.problem();
  if (flushes.drafts && !rule.batch.states().cu_seqlens.present() &&
      batch.tokens > params.cursors.rows)
    reject(batch.tokens, " drafts do not fit in a ring of ", params.cursors.rows, " rows");
  return record;
}

}  // namespace lathe::delta
