// A chunk's gates, two tokens to a lane. One warp works out the decays, and another beta.
#pragma once

#include "delta/gates.cuh"
#include "delta/prefill/chunk.cuh"

namespace lathe::delta {

// Far enough for alpha to be zero in fp32, and near enough for sums to stay precise.
constexpr float kLeastLog2 = -127;

// The chunked form holds only for gates that do not grow, though a little is harmless.
LATHE_INLINE float checked_log2(float step) {
  return step <= 0x1p-18F ? larger(step, kLeastLog2) : not_a_number();
}

// To 2e-6, and with no branch. With e = exp(-|a|), log(1 + e) is 2 atanh(e / (2 + e)).
LATHE_INLINE float quick_softplus(float a) {
  const float e = ptx::exp(-ptx::size(a));
  const float x = e * ptx::reciprocal(2 + e);
  float series = 2.0F / 9;
#pragma unroll
  for (int odd = 7; odd > 0; odd -= 2)
    series = ptx::fma(x * x, series, 2.0F / static_cast<float>(odd));
  return ptx::fma(x, series, ptx::max(a, 0));
}

template <PrefillConfig C>
class ChunkGates {
 public:
  LATHE_INLINE ChunkGates(const Gates& gates, int warp) : gates_(gates), role_(warp) {}

  LATHE_INLINE void fetch(const Chunk& chunk) {
    left_ = chunk.left;
    values_[0] = values_[1] = {};
    if ((role_ != Gates::kBeta && !has_decays()) || left_ == 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 token = chunk.first + smaller(own_token(i), left_ - 1);
      values_[i] = GateValue::at(gates_.views[role_], chunk.sequence(), token, chunk.head());
    }
    // Once for each head, since the warp waits for these.
    if (!has_decays() || !gates_.are_raw() || chunk.head() == head_) return;
    head_ = chunk.head();
#pragma unroll
    for (int i = 0; i < 2; ++i)
      parameters_[i] = GateValue::at(gates_.views[Gates::kALog + i], 0, 0, chunk.head());
  }

  // Tokens past the end neither decay nor write.
  LATHE_INLINE void finish(ChunkVectors& vectors) const {
    if (has_decays()) finish_decays(vectors);
    if (role_ != Gates::kBeta) return;
    Pair given;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const GateValues own{{0, values_[i].value(gates_.views[Gates::kBeta]), 0, 0}};
      // Outside 0 to 2, writes make errors grow.
      const float value = own.beta(gates_);
      given.values[i] = value * (2 - value) >= 0 ? value : not_a_number();
    }
    clear_missing(given.values);
    if constexpr (C.scans != 0) {
      vectors.beta.pairs[lane_index()] = given;
    } else {
      // A NaN goes into the effects alone, since the inverse would spread it to earlier tokens.
      const auto stored = [&](int i) { return rounded<DType::f16>(ptx::max(given.values[i], 0)); };
      vectors.beta.pairs[lane_index()] = {{stored(0), stored(1)}};
      note_effects(given, vectors.effects);
    }
  }

 private:
  LATHE_INLINE bool has_decays() const { return C.shape.channel_decay == 0 && role_ == Gates::kG; }
  LATHE_INLINE static int own_token(int i) { return 2 * static_cast<int>(lane_index()) + i; }

  // A write along a random key erases beta (2 - beta) / K of any energy. Beta near 2 turns an error
  // round rather than erasing it. Counting lanes above rising thresholds sums without shuffles.
  LATHE_INLINE static void note_effects(const Pair& beta, GateEffects& effects) {
    constexpr float kOvershooting = 1.5F;
    const auto [first, second] = beta.values;
    const float threshold = (static_cast<float>(lane_index()) + 0.5F) * (2.0F / kWarpSize);
    const float erased = 2 * lanes_with(first * (2 - first) + second * (2 - second) > threshold);
    const float overshooting = lanes_with(larger(first, second) > kOvershooting);
    const float own = first + second >= 0 ? ptx::max_size(first, second) : not_a_number();
    float largest = largest_in_warp(own);
    // fp16 puts a tiny beta up to 2^-25 off, and so the products of two in the inverse. Unlike
    // noise, that piles up in one direction over the tokens that write.
    if (largest < 0x1p-11F) [[unlikely]] {
      if (lanes_with(own > 0) * 0x1p-16F > largest) largest = not_a_number();
    }
    if (lane_index() != 0) return;
    effects.surviving = ptx::exp(erased * (-1.0F / C.shape.key_dim));
    effects.overshoot = overshooting * overshooting * ptx::reciprocal(erased + 4) / 64;
    effects.largest_beta = largest;
  }

  LATHE_INLINE static float lanes_with(bool vote) {
    return static_cast<float>(ptx::count_ones(ptx::ballot(vote)));
  }

  // Zeroes the tokens past the end with a mask. A condition would compile to a slower branch.
  LATHE_INLINE void clear_missing(float (&values)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      values[i] = ptx::float_from_bits(ptx::bits_of(values[i]) & (own_token(i) - left_) >> 31);
  }

  LATHE_INLINE void finish_decays(ChunkVectors& vectors) const {
    GateValues given{};
#pragma unroll
    for (int i = Gates::kALog; i <= Gates::kDtBias; ++i)
      given.given[i] = parameters_[i - Gates::kALog].value(gates_.views[i]);
    float steps[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) steps[i] = values_[i].value(gates_.views[Gates::kG]);
    if (gates_.form == GateForm::raw) {
      const float factor = -kLog2E * ptx::exp(given.given[Gates::kALog]);
#pragma unroll
      for (float& step : steps) step = factor * quick_softplus(step + given.given[Gates::kDtBias]);
    } else {
#pragma unroll
      for (float& step : steps) {
        given.given[Gates::kG] = step;
        step = given.log2_alpha(gates_);
      }
    }
#pragma unroll
    for (float& step : steps) step = checked_log2(step);
    clear_missing(steps);
    const int lane = static_cast<int>(lane_index());
    float sum = steps[0] + steps[1];
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const float before = from_lane(sum, lane - step);
      sum += lane >= step ? before : 0;
    }
    const float first = sum - steps[1];
    const float total = from_lane(sum, kWarpSize - 1);
    vectors.log2_decay.pairs[lane] = {{first, sum}};
    const float gamma = ptx::exp2(first);
    vectors.from_start.pairs[lane] = {{gamma, ptx::exp2(sum)}};
    const bool lasts = larger(sum, total - first) > -1 && own_token(1) < left_;
    const float memory = ptx::fma(gamma, gamma, 2 * lanes_with(lasts));
    if (lane == 0) vectors.effects.memory = memory;
    vectors.to_end.pairs[lane] = {{ptx::exp2(total - first), ptx::exp2(total - sum)}};
  }

  const Gates& gates_;
  int left_ = 0;  // tokens
  u32 role_;
  u32 head_ = Chunk::kHeads;  // whose parameters these are
  GateValue values_[2];
  GateValue parameters_[2];  // A_log and dt_bias
};

}  // namespace lathe::delta
