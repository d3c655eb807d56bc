// Stores the outputs of the path in fp32. After chunks, it leaves theirs alone for as long as they
// are accurate. So a late token that sends a head down that path changes no earlier output.
//
// The very first outputs sum so few terms that they may cancel by chance. So the first round is
// judged only at the end, against all outputs.
#pragma once

#include "common/packed.cuh"

namespace lathe::delta {

// A lane's part of a round of four tokens: two rows of one token. Lane l has token l % 4.
struct ExactOutputs {
  float values[2] = {};
  float usual_energy = 0;  // what those rows would give for any q of this length
  u16* places[2] = {};     // null where there is no such row or token

  LATHE_INLINE float energy() const {
    return ptx::fma(values[0], values[0], values[1] * values[1]);
  }
};

template <DType T>
class OutputMender {
 public:
  LATHE_INLINE explicit OutputMender(bool follows_chunks) : keeps_(follows_chunks) {}

  LATHE_INLINE bool keeps() const { return keeps_; }

  LATHE_INLINE void store(const ExactOutputs& exact) {
    const bool is_first = first_.places[0] == nullptr;
    if (is_first) first_ = exact;
    const float error = keeps_ ? error_of(exact) : 0;
    const u32 kept = keeps_ ? accurate_tokens(exact, error, is_first) : 0;
    keeps_ = (kept >> 3) != 0;
    const bool is_kept = (kept >> own_token()) != 0;
    balance_ += ptx::fma(kOverall, exact.energy(), is_kept ? -error : 0);
    put(exact, !is_kept);
  }

  LATHE_INLINE void finish() const { put(first_, sum_over_lanes<kWarpSize>(balance_) < 0); }

 private:
  // Errors, as a share of the energy: over all tokens so far, and in one alone. The second keeps
  // large tokens from hiding that small ones are lost.
  static constexpr float kOverall = 0.004F * 0.004F;
  static constexpr float kSingle = 0x1p-12F;
  static constexpr float kLeastError = 0x1p-120F;  // for one whose square underflows

  LATHE_INLINE static u32 own_token() { return ptx::thread_index() % 4; }

  LATHE_INLINE static void put(const ExactOutputs& exact, bool wanted) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Packed<T, 1>::round(exact.values + r)
          .store(reinterpret_cast<char*>(exact.places[r]), wanted && exact.places[r] != nullptr);
    }
  }

  // The energy by which the stored outputs are off.
  LATHE_INLINE static float error_of(const ExactOutputs& exact) {
    float error = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (exact.places[r] == nullptr) continue;
      const u32 stored = ptx::load(exact.places[r]);
      const float off = unpack<T>(&stored, 0) - exact.values[r];
      error += ptx::fma(off, off, off != 0 ? kLeastError : 0);
    }
    return error;
  }

  // A bit for each token of the round up to which the warp's stored rows are accurate.
  LATHE_INLINE u32 accurate_tokens(const ExactOutputs& exact, float own_error, bool is_first) {
    const float error = sum_over_every<4>(own_error);
    const float energy = sum_over_every<4>(exact.energy());
    const float yardstick = energy + sum_over_every<4>(exact.usual_energy);
    const u32 lost = ptx::ballot(!(error <= kSingle * yardstick && yardstick < 0x1p100F));

    const float gain = ptx::fma(kOverall, energy, is_first ? 0 : -error);
    u32 accurate = 0;
#pragma unroll
    for (int token = 0; token < 4; ++token) {
      margin_ += from_lane(gain, token);
      accurate |= u32{margin_ >= 0} << token;
    }
    return accurate & (lost - 1) & ~lost;
  }

  bool keeps_;
  float margin_ = 0;   // the error that the warp may still keep, apart from the first round's
  float balance_ = 0;  // the lane's share of the same, with that round and with all later outputs
  ExactOutputs first_;
};

}  // namespace lathe::delta
