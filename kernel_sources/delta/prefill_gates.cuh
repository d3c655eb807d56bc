// A chunk's gates, two tokens to a lane. One warp works out the decays, and another beta.
#pragma once

#include "delta/gates.cuh"
#include "delta/prefill_chunk.cuh"

namespace lathe::delta {

class ChunkGates {
 public:
  LATHE_INLINE ChunkGates(const Gates& gates, int warp) : gates_(gates), role_(warp) {}

  LATHE_INLINE void fetch(const Chunk& chunk) {
    chunk_ = chunk;
    if (role_ > Gates::kBeta || chunk_.left == 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 token = chunk.first + smaller(own_token(i), chunk_.left - 1);
      values_[i] = GateValue::at(gates_.views[role_], chunk.sequence(), token, chunk.head());
    }
  }

  // Tokens past the end neither decay nor write.
  LATHE_INLINE void finish(ChunkVectors& vectors) const {
    if (role_ == Gates::kG) finish_decays(vectors);
    if (role_ != Gates::kBeta) return;
    Pair beta;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const GateValues given{{0, values_[i].value(gates_.views[Gates::kBeta]), 0, 0}};
      beta.values[i] = rounded<DType::f16>(given.beta(gates_));
    }
    clear_missing(beta.values);
    vectors.beta.pairs[lane_index()] = beta;
  }

 private:
  LATHE_INLINE static int own_token(int i) { return 2 * static_cast<int>(lane_index()) + i; }

  // By a mask: a condition would become a branch around the work before it.
  LATHE_INLINE void clear_missing(float (&values)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      values[i] =
          ptx::float_from_bits(ptx::bits_of(values[i]) & (own_token(i) - chunk_.left) >> 31);
  }

  LATHE_INLINE static float from_lane(float value, int lane) {
    return ptx::float_from_bits(ptx::shuffle(ptx::bits_of(value), lane));
  }

  LATHE_INLINE void finish_decays(ChunkVectors& vectors) const {
    // Far enough to forget a state, and near enough for sums to stay precise. NaN passes.
    constexpr float kLeastLog2 = -60;
    GateValues given{};
    if (gates_.form == GateForm::raw) {
#pragma unroll
      for (int i = Gates::kALog; i <= Gates::kDtBias; ++i) {
        given.given[i] = GateValue::at(gates_.views[i], 0, 0, chunk_.head()).value(gates_.views[i]);
      }
    }
    float steps[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      given.given[Gates::kG] = values_[i].value(gates_.views[Gates::kG]);
      steps[i] = larger(given.log2_alpha(gates_), kLeastLog2);
    }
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
    vectors.from_start.pairs[lane] = {{ptx::exp2(first), ptx::exp2(sum)}};
    vectors.to_end.pairs[lane] = {{ptx::exp2(total - first), ptx::exp2(total - sum)}};
  }

  const Gates& gates_;
  Chunk chunk_{};
  u32 role_;
  GateValue values_[2];
};

}  // namespace lathe::delta
