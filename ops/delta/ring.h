// The arguments and checks of replay, which decode, the layer and the flush have alike.
#pragma once

#include "delta/replay/ring.h"
#include "ops/delta/rule.h"

namespace lathe::delta {

constexpr int kMaxRingRows = 1024;
inline constexpr DTypeSet kForcedFlags{DType::flag, DType::u8, DType::i8, DType::i32, DType::i64};

constexpr Field record_key(Member member) {
  return fields::key(member, "dtype of a ring's k and u, for replay")
      .named("record_dtype")
      .of(kFloats);
}

// The rows for an op's table. `role` says whether it reads the records, or updates them too.
// clang-format off
#define LATHE_RING_ARGUMENTS(role, variants)                                    \
    role(LATHE_MEMBER(ring_k), kFloats).only(variants),                         \
    role(LATHE_MEMBER(ring_u), kFloats).only(variants),                         \
    role(LATHE_MEMBER(ring_g), kSingles).only(variants),                        \
    role(LATHE_MEMBER(ring_k_low), kHalves).only(variants),                     \
    role(LATHE_MEMBER(ring_u_low), kHalves).only(variants),                     \
    input(LATHE_MEMBER(ring_indices), kIndices).only(variants),                 \
    input(LATHE_MEMBER(cursors), kIndices).only(variants),                      \
    input(LATHE_MEMBER(ring_starts), kIndices).only(variants),                  \
    flag(LATHE_MEMBER(cursors_by_slot)).only(variants),                         \
    flag(LATHE_MEMBER(summed_gates)).only(variants)

// And for one that takes a step.
#define LATHE_REPLAY_ARGUMENTS(variants)                                        \
    LATHE_RING_ARGUMENTS(updated, variants),                                    \
    input(LATHE_MEMBER(force_flush), kForcedFlags).only(variants),              \
    number(LATHE_MEMBER(ring_length)).only(variants).zero_for_default(),        \
    flag(LATHE_MEMBER(ring_drafts)).only(variants)
// clang-format on

struct RingTensors {
  template <class Args>
  static RingTensors of(const ops::Call& call, const Args& args) {
    return {call[args.ring_k],      call[args.ring_u],        call[args.ring_g],
            call[args.ring_k_low],  call[args.ring_u_low],    call[args.ring_indices],
            call[args.cursors],     call[args.ring_starts],   args.cursors_by_slot != 0,
            args.summed_gates != 0, args.batch_invariant != 0};
  }

  ops::Tensor k;
  ops::Tensor u;
  ops::Tensor g;
  ops::Tensor k_low;
  ops::Tensor u_low;
  ops::Tensor indices;
  ops::Tensor cursors;
  ops::Tensor starts;
  bool by_slot;
  bool summed;
  bool exact;
};

// When a step flushes.
struct FlushRule {
  template <class Args>
  static FlushRule of(const ops::Call& call, const Args& args) {
    return {call[args.force_flush], args.ring_length, args.ring_drafts != 0};
  }

  ops::Tensor forced;
  int length;
  bool drafts;
};

// Refuses sizes that the kernels of replay cannot take.
void check_replayable(const RuleShape& shape);

// After the states. Returns the records' dtype.
DType take_ring(ops::Call& call, const RingTensors& ring, CheckedRule& rule, RingParams& params);

// After the cursors and their rows.
void take_flush_rule(const FlushRule& flushes, ops::Batch& batch, Cursors& cursors);

// Both, for a step of decode or of the layer. Without a ring, it returns none.
DType take_replay(ops::Call& call, const RingTensors& ring, const FlushRule& flushes,
                  CheckedRule& rule, RingParams& params);

}  // namespace lathe::delta
