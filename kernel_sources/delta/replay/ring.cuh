// Replay. The stored state is an older one, and a ring has k, u and log alpha of each token since.
// A block rebuilds its rows in registers,
//
//   S = alpha_j S + u_j k_j^T   for each record j,
//
// takes its tokens as plain decode does, and stores either their records or, in a flush, the state.
#pragma once

#include "delta/replay/records.cuh"
#include "delta/state_rows.cuh"

namespace lathe::delta {

// Where a sequence's ring is, as that was read. Plain decode uses none, and so reads none.
struct RingIndices {
  LATHE_INLINE RingIndices(const RingParams& p, u32 sequence)
      : slot(Index::at(p.indices, sequence, 0, 0)), cursors(p.cursors, sequence) {}

  Index slot;
  CursorIndices cursors;
};

template <DecodeConfig C>
class Ring {
  static constexpr RuleShape kShape = C.shape;
  static constexpr int kSize = size_of(C.record);

 public:
  // `slot` is the state's.
  LATHE_INLINE Ring(const DecodeParams& p, const DecodeBlock<C>& block, RingIndices indices,
                    int slot, int tokens)
      : rule_(p.rule), p_(p.ring) {
    static_assert(sizeof(StagedRecords<C>) == C.record_bytes());
    if (p_.indices.columns != 0) {
      slot = indices.slot.value(p_.indices);
      if (slot < 0 || slot >= p_.slots) slot = kNoSlot;
    }
    const u32 key_head = p_.shares_keys != 0
                             ? rule_.head_in(kShape.key_heads, block.head, kShape.heads())
                             : block.head;
    place_ = {indices.cursors.step(p_.cursors, slot, tokens), slot, block.head, key_head,
              block.first_row};
  }

  // Asks for the first records.
  LATHE_INLINE void start() {
    fetch_.start(p_, place_, 0);
    const bool keeps_old_records = place_.step.count > 0 && !place_.step.flushes;
    if (p_.summed != 0 && keeps_old_records && stores_gates())
      sum_ = ptx::load(place_.g(p_, place_.step.count - 1));
  }

  // Waits for them. All threads of the block call this, and then replay.
  LATHE_INLINE void stage() const { fetch_.finish(p_, staged_records()); }

  // Brings the stored state up to date.
  LATHE_INLINE void replay(StateRows<C>& state) const {
    StagedRecords<C>& staged = staged_records();
    const int count = place_.step.count;
#pragma unroll 1
    for (int first = 0; first < count; first += kStagedRecords) {
      if (first > 0) {
        RecordFetch<C> next;
        next.start(p_, place_, first);
        ptx::sync_block();
        next.finish(p_, staged);
      }
      ptx::sync_block();
      const int staged_count = smaller(count - first, kStagedRecords);
      const int decaying = kShape.channel_decay != 0 || p_.exact != 0 ? staged_count : 1;
      int j = 0;
#pragma unroll 1
      for (; j < decaying; ++j) {
        if constexpr (kShape.channel_decay != 0) {
          state.decay_columns(staged.alphas(j));
        } else {
          state.decay(staged.decay[j]);
        }
        state.add(staged.k[j], staged.u[j]);
      }
#pragma unroll 1
      for (; j < staged_count; ++j) state.add(staged.k[j], staged.u[j]);
    }
    // Its records would be lost, and the results say so.
    if (!place_.step.fits) state.decay(not_a_number());
  }

  // Whether the state is stored before the step's tokens, or after them.
  LATHE_INLINE bool flushes_before() const { return place_.step.flushes && p_.cursors.drafts != 0; }
  LATHE_INLINE bool flushes_after() const { return place_.step.flushes && p_.cursors.drafts == 0; }
  LATHE_INLINE bool has_slot() const { return place_.slot != kNoSlot; }

  // Stores the record of the step's token t.
  LATHE_INLINE void append(int t, const StagedToken<C>& token, const StateRows<C>& state,
                           const RowValues<C>& u) {
    if (!place_.step.fits || flushes_after()) return;
    const int record = place_.step.count + t;
    const Row updates = row_of(p_.u, p_.u_low, place_.head, record);
    state.for_each_value(u, [&](u32 row, float value) { updates.template store<1>(row, &value); });
    if (place_.first_row != 0) return;
    if (stores_keys()) {
#pragma unroll 1
      for (u32 quad = ptx::thread_index(); 4 * quad < kShape.key_dim; quad += C.threads) {
        const auto four = token.k[quad];
        row_of(p_.k, p_.k_low, place_.key_head, record).template store<4>(4 * quad, four.values);
      }
    }
    if constexpr (kShape.channel_decay != 0) {
      char* gates = place_.at(p_, p_.g, place_.head, record);
#pragma unroll 1
      for (u32 quad = ptx::thread_index(); 4 * quad < kShape.key_dim; quad += C.threads)
        Packed<DType::f32, 4>::round(token.log_alphas()[quad].values)
            .store(gates + quad * kWordBytes);
      return;
    }
    if (!stores_gates()) return;
    // Below this, alpha is 0 in fp32. A larger step would round the weak gates after it away.
    constexpr float kLeastSummed = -88;
    sum_ += token.log_alpha < kLeastSummed ? kLeastSummed : token.log_alpha;
    ptx::store(place_.g(p_, record), p_.summed != 0 ? sum_ : token.log_alpha);
  }

 private:
  LATHE_INLINE static StagedRecords<C>& staged_records() {
    return *reinterpret_cast<StagedRecords<C>*>(ptx::shared_memory() + C.token_bytes());
  }

  LATHE_INLINE bool stores_gates() const {
    return place_.first_row == 0 && ptx::thread_index() == 0;
  }

  // The first of the heads that share them does.
  LATHE_INLINE bool stores_keys() const {
    return place_.head ==
           place_.key_head *
               (p_.shares_keys == 0 || rule_.cyclic != 0 ? 1 : kShape.heads() / kShape.key_heads);
  }

  // Where the k or the u of one record goes.
  struct Row {
    char* high;
    char* low;

    template <int kCount>
    LATHE_INLINE void store(u32 column, const float* values) const {
      using Numbers = Packed<C.record, kCount>;
      const Numbers rounded = Numbers::round(values);
      rounded.store(high + column * kSize);
      if (low == nullptr) return;
      float rest[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) rest[i] = values[i] - rounded[i];
      Numbers::round(rest).store(low + column * kSize);
    }
  };

  LATHE_INLINE Row row_of(const RingView& high, const RingView& low, u32 head, int record) const {
    const bool has_low = kSize == 2 && low.data != nullptr;
    return {place_.at(p_, high, head, record),
            has_low ? place_.at(p_, low, head, record) : nullptr};
  }

  const RuleParams& rule_;
  const RingParams& p_;
  RingPlace place_;
  RecordFetch<C> fetch_;
  float sum_ = 0;
};

// Plain decode has no records, and stores the state after every step.
template <DecodeConfig C>
struct NoRing {
  LATHE_INLINE void start() {}
  LATHE_INLINE void stage() const {}
  LATHE_INLINE void replay(StateRows<C>&) const {}
  LATHE_INLINE bool flushes_before() const { return false; }
  LATHE_INLINE bool flushes_after() const { return true; }
  LATHE_INLINE void append(int, const StagedToken<C>&, const StateRows<C>&, RowValues<C>) {}
};

template <DecodeConfig C>
LATHE_INLINE auto ring_of(const DecodeParams& p, const DecodeBlock<C>& block,
                          const RingIndices& indices, int slot, int tokens) {
  if constexpr (C.replays()) {
    return Ring<C>(p, block, indices, slot, tokens);
  } else {
    return NoRing<C>();
  }
}

}  // namespace lathe::delta
