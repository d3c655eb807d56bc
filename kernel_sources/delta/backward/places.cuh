// Finds a chunk's parts of the backward pass's workspace.
#pragma once

#include "delta/backward/backward.h"
#include "delta/prefill/chunk.cuh"

namespace lathe::delta {

// Its panels are by words, so that a warp's lanes write whole lines from a tile.
template <PrefillConfig C>
LATHE_INLINE char* snapshot_of(const BackwardParams& p, const Chunk& chunk, u32 panel,
                               bool is_gradient) {
  const u64 index = (chunk.number<C>(p.scans) * C.value_panels() + panel) * 2 + is_gradient;
  return p.snapshots + index * C.key_panels() * kPanelBytes;
}

template <PrefillConfig C>
LATHE_INLINE Exponents* exponents_of(const BackwardParams& p, const Chunk& chunk, u32 panel) {
  return p.exponents + chunk.number<C>(p.scans) * C.value_panels() + panel;
}

template <RuleShape kShape>
LATHE_INLINE u32* mark_of(const BackwardParams& p, u32 sequence, u32 head) {
  return p.marks + u64{sequence} * kShape.key_heads +
         p.scans.rule.head_in(kShape.key_heads, head, kShape.heads());
}

template <BackwardConfig B>
LATHE_INLINE u32 head_of(const RuleParams& p, u32 key_head, u32 member) {
  return p.cyclic != 0 ? key_head + member * B.shape.key_heads : key_head * B.family() + member;
}

// The head's partial gradients of A_log and of dt_bias.
template <BackwardConfig B>
LATHE_INLINE float* partial_rate(const BackwardParams& p, u64 record, u32 part, u32 head) {
  return p.partial_rates + (record * B.rate_parts() + part) * B.rate_row() + head;
}

template <BackwardConfig B>
LATHE_INLINE float* partial_bias(const BackwardParams& p, u64 record, u32 part, u32 head) {
  return p.partial_biases + (record * B.bias_parts() + part) * B.bias_row() +
         head * B.shape.decays();
}

}  // namespace lathe::delta
