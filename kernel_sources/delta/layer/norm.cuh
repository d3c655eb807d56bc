// The gated norm. Every block sends the rule's outputs to its cluster's leader, where a team of
// lanes takes one head of one token, eight columns to a lane.
#pragma once

#include "delta/layer/head_norm.cuh"
#include "delta/layer/place.cuh"

namespace lathe::delta {

template <LayerConfig C>
class GatedNorm {
  static constexpr RuleShape kShape = C.rule.shape;
  static constexpr HeadNormConfig kNorm{kShape, C.options};
  static constexpr int kLanes = kNorm.lanes();
  static constexpr int kTeams = C.rule.threads / kLanes;
  static constexpr int kWarpTeams = kWarpSize / kLanes;
  using Row = typename HeadNorm<kNorm>::Row;

 public:
  // A block takes no message until the cluster has waited for this.
  LATHE_INLINE static void begin() {
    if constexpr (C.cluster() > 1) {
      if (ptx::thread_index() == 0) ptx::init_barrier(barrier());
      ptx::cluster_arrive();
    }
  }

  LATHE_INLINE GatedNorm(const LayerParams& p, const LayerPlace<C>& place)
      : p_(p), place_(place), norm_(p) {
    norm_.write_padding(C.rule.threads);
  }

  // Once, before the first message.
  LATHE_INLINE static void wait_for_peers() {
    if constexpr (C.cluster() > 1) ptx::cluster_wait();
  }

  // So that the first gates are there when the outputs come.
  LATHE_INLINE void start(Span span, Round round, u32 first_head) {
    first_token_ = span.first + round.first;
    count_ = round.count;
    first_head_ = first_head;
    if (!place_.leads() || !warp_has(team())) return;
    norm_.load_weights();
    gates_ = load_gates(team());
  }

  LATHE_INLINE void send(int token, u32 row, float value) const {
    float* slot = inbox(token * C.heads + place_.head_in_cluster()) + row;
    if constexpr (C.cluster() > 1) {
      ptx::send_to_block(0, slot, value, barrier());
    } else {
      *slot = value;
    }
  }

  LATHE_INLINE void finish() {
    if (!place_.leads()) return;
    if constexpr (C.cluster() > 1) {
      if (ptx::thread_index() == C.rule.threads - 1)
        ptx::expect_bytes(barrier(), units() * kShape.value_dim * sizeof(float));
      ptx::wait_for_messages(barrier(), phase_++ % 2);
    } else {
      ptx::sync_block();
    }
#pragma unroll 1
    for (u32 unit = team(); warp_has(unit); unit += kTeams) {
      if (unit >= kTeams) gates_ = load_gates(unit);
      store(unit, normalised(unit));
    }
  }

  // For padding, whose gates may hold anything.
  LATHE_INLINE void store_zeros(Span span) {
    count_ = 1;
#pragma unroll 1
    for (int t = 0; place_.leads() && t < span.length; ++t) {
      first_token_ = span.first + t;
#pragma unroll 1
      for (first_head_ = 0; first_head_ < C.family(); first_head_ += C.heads) {
#pragma unroll 1
        for (u32 unit = team(); warp_has(unit); unit += kTeams) store(unit, {});
      }
    }
  }

 private:
  LATHE_INLINE static u64* barrier() {
    return reinterpret_cast<u64*>(ptx::shared_memory() + C.barrier_at());
  }
  // A unit is one head of one token of the round.
  LATHE_INLINE static float* inbox(u32 unit) {
    return reinterpret_cast<float*>(ptx::shared_memory() + C.inbox_at()) + unit * kShape.value_dim;
  }
  // From the last warp on, which has no windows to store.
  LATHE_INLINE static u32 team() { return kTeams - 1 - ptx::thread_index() / kLanes; }

  LATHE_INLINE u32 units() const { return count_ * C.heads; }
  LATHE_INLINE bool warp_has(u32 unit) const { return unit / kWarpTeams * kWarpTeams < units(); }
  LATHE_INLINE bool has_work(u32 unit) const { return unit < units() && norm_.has_columns(); }
  LATHE_INLINE u32 token(u32 unit) const { return first_token_ + unit / C.heads; }
  LATHE_INLINE u32 head(u32 unit) const {
    return place_.head(p_.decode.rule, first_head_ + unit % C.heads);
  }

  // Hidden, or all warps would work out their addresses before their tokens.
  LATHE_INLINE u32 sequence() const { return ptx::hidden(place_.sequence); }

  LATHE_INLINE Row load_gates(u32 unit) const {
    return Row::load(p_.z.at(sequence(), token(unit), head(unit)) + 2 * norm_.column(),
                     has_work(unit));
  }

  LATHE_INLINE Row normalised(u32 unit) const {
    using Outputs = typename StagedToken<C.rule>::Four;
    const auto* sent = reinterpret_cast<const Outputs*>(inbox(unit) + norm_.column());
    const Outputs fours[] = {has_work(unit) ? sent[0] : Outputs{},
                             has_work(unit) ? sent[1] : Outputs{}};
    float values[kQuantColumns];
#pragma unroll
    for (int i = 0; i < kQuantColumns; ++i) values[i] = fours[i / 4].values[i % 4];
    return norm_.normalised(Row::round(values), gates_);
  }

  LATHE_INLINE void store(u32 unit, const Row& result) const {
    norm_.store(result, sequence(), token(unit), head(unit), has_work(unit));
  }

  const LayerParams& p_;
  const LayerPlace<C>& place_;
  HeadNorm<kNorm> norm_;
  Row gates_;
  int first_token_ = 0;  // of the round
  int count_ = 0;
  u32 first_head_ = 0;
  u32 phase_ = 0;
};

}  // namespace lathe::delta
