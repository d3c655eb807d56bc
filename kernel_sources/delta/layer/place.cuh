// A cluster has one key head of one sequence, and each of its blocks some rows of one value head.
#pragma once

#include "delta/decode_token.cuh"
#include "delta/layer/layer.h"

namespace lathe::delta {

template <LayerConfig C>
struct LayerPlace {
  static constexpr RuleShape kShape = C.rule.shape;

  u32 rank;
  u32 key_head;
  u32 sequence;

  LATHE_INLINE explicit LayerPlace(u32 block)
      : rank(block % C.cluster()),
        key_head(block / C.cluster() % kShape.key_heads),
        sequence(block / C.cluster() / kShape.key_heads) {}

  // The leader collects the rule's outputs, and stores the windows of q and k.
  LATHE_INLINE bool leads() const { return rank == 0; }
  LATHE_INLINE u32 head_in_cluster() const { return rank / C.rule.blocks_per_head(); }

  // `member` counts among the key head's value heads.
  LATHE_INLINE u32 head(const RuleParams& p, u32 member) const {
    return p.cyclic != 0 ? key_head + member * kShape.key_heads : key_head * C.family() + member;
  }

  // While the cluster has the members from `first` on.
  LATHE_INLINE DecodeBlock<C.rule> block(const RuleParams& p, u32 first) const {
    return {sequence, head(p, first + head_in_cluster()),
            rank % C.rule.blocks_per_head() * C.rule.block_rows()};
  }
};

// The tokens that a block stages at once.
struct Round {
  int first;  // from the sequence's start
  int count;
};

}  // namespace lathe::delta
