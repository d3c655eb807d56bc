// Turns words of a rounded result into codes and scales, in any format of quant.h. The kernel finds
// the largest size among the words that share a scale, since only it knows which threads have them.
#pragma once

#include "common/codes.cuh"
#include "common/numbers.cuh"

namespace lathe {

constexpr float kLargestFloat = 0x1.fffffep127F;

// Gives the bits of a true division in four instructions. A product with the reciprocal would move
// the many quotients that lie halfway between two codes.
class Divisor {
 public:
  LATHE_INLINE explicit Divisor(float value) : value_(value), inverse_(ptx::reciprocal(value)) {}

  LATHE_INLINE float into(float dividend) const {
    return corrected(ptx::clamp_size(dividend * inverse_, kLargestFloat), dividend);
  }

  // One instruction less, and NaN in place of an infinite quotient.
  LATHE_INLINE float into_finite(float dividend) const {
    return corrected(dividend * inverse_, dividend);
  }

 private:
  // The signs here keep that of a zero.
  LATHE_INLINE float corrected(float guess, float dividend) const {
    return ptx::fma(-ptx::fma(guess, value_, -dividend), inverse_, guess);
  }

  float value_;
  float inverse_;
};

// A size is the bits of a T with no sign, so sizes compare as integers. NaN has none.
template <DType T>
LATHE_INLINE u32 largest_size_in(const Word& word) {
  u32 pair = 0;
#pragma unroll
  for (const u32 part : word.part) pair = ptx::max_size_pairs<T>(pair, part);
  return ptx::max_size_pairs<T>(pair, pair >> 16) & 0x7fff;
}

// Over each run of kLanes neighbouring lanes.
template <int kLanes>
LATHE_INLINE u32 largest_over_lanes(u32 size) {
  if constexpr (kLanes == kWarpSize) return ptx::largest_in_warp(size);
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) size = larger(size, ptx::shuffle_xor(size, mask));
  return size;
}

template <QuantConfig Q, DType T>
class Quantiser {
  static constexpr QuantFormat kFormat = Q.format();
  static constexpr float kLargestFinite = T == DType::f16 ? 65504 : 0x1.fep127F;

 public:
  // It reads global memory, so it must follow the wait for the grid before.
  LATHE_INLINE explicit Quantiser(const QuantParams& p) : p_(p) {
    if constexpr (Q.is_on() && kFormat.has_given_scale()) {
      given_ = ptx::load(p.given_scale);
    } else if (Q.is_per_token() && p.ceiling != nullptr) {
      given_ = ptx::min(ptx::load(p.ceiling), kLargestFinite);
    }
  }

  // All threads of the grid call it.
  LATHE_INLINE void write_padding(u32 block_threads) const {
    constexpr u32 kRows = ScaleView::kTileRows;
    constexpr u32 kRuns = kRows / ScaleView::kRunRows;
    constexpr u32 kMostBlocks = 1024;
    const ScaleView& scales = p_.scales;
    if (kFormat.scale == Scale::given || scales.has_padding == 0) return;
    if (ptx::block_index() >= kMostBlocks) return;
    const u32 thread = ptx::block_index() * block_threads + ptx::thread_index();
    const u32 threads = smaller(ptx::block_count(), kMostBlocks) * block_threads;
#pragma unroll 1
    for (u32 i = thread; i < kRows * scales.cells(); i += threads) {
      // In the order of a swizzled tile, which has by far the most padding.
      const u32 row =
          scales.rows / kRows * kRows + i % kRuns * ScaleView::kRunRows + i % kRows / kRuns;
      if (row >= scales.rows && row < scales.padded_rows)
        ptx::store(reinterpret_cast<u32*>(scales.at(row, i / kRows << scales.cell_shift)), 0U);
    }
#pragma unroll 1
    for (u32 group = scales.groups; group < scales.cells() << scales.cell_shift; ++group) {
#pragma unroll 1
      for (u32 row = thread; row < scales.rows; row += threads)
        ptx::store(scales.at(row, group), char{0});
    }
  }

  // Returns the bits of the scale.
  LATHE_INLINE u32 store_codes(const Word& word, u32 largest_size, u32 token, u32 column) const {
    float values[kQuantColumns];
#pragma unroll
    for (int i = 0; i < kQuantColumns; ++i) values[i] = unpack<T>(word.part, i);
    const u32 scale = divide(values, unpack<T>(&largest_size, 0));
    char* codes = p_.codes + token * p_.token_stride + column / kFormat.codes_in_byte();
    if constexpr (kFormat.code == Code::e2m1) {
      const u32 eight = e2m1_sizes(values) | e2m1_signs(word);
      ptx::store(reinterpret_cast<u32*>(codes), scale == 0 ? 0 : eight);
    } else {
      const u32 low = codes_of<kFormat.code>(values);
      const u64 high = codes_of<kFormat.code>(values + 4);
      ptx::store(reinterpret_cast<u64*>(codes), low | high << 32);
    }
    return scale;
  }

  // That of any of its columns.
  LATHE_INLINE void store_scale(u32 bits, u32 token, u32 column) const {
    char* address = p_.scales.at(token, Q.group == 0 ? 0 : column / larger(Q.group, 1));
    if (kFormat.scale != Scale::fp32 || p_.scales.is_byte != 0) {
      ptx::store(address,
                 static_cast<char>(kFormat.scale == Scale::fp32 ? bits >> kFractionBits : bits));
    } else {
      ptx::store(reinterpret_cast<u32*>(address), bits);
    }
  }

  // Both. The thread that has a scale's first column stores that.
  LATHE_INLINE void store(const Word& word, u32 largest_size, u32 token, u32 column) const {
    const u32 scale = store_codes(word, largest_size, token, column);
    if (Q.group != 0 ? column % larger(Q.group, 1) == 0 : Q.is_per_token() && column == 0)
      store_scale(scale, token, column);
  }

 private:
  // Divides by the least power of two that is not below `scale`, and returns its exponent's field.
  // That power may be subnormal, and its inverse is not.
  LATHE_INLINE static u32 divide_by_power(float (&values)[kQuantColumns], float scale) {
    constexpr u32 kTwiceBias = 254;
    const u32 exponent = (ptx::bits_of(scale) + kFloatFraction) >> kFractionBits;
    const float inverse = ptx::float_from_bits((kTwiceBias - exponent) << kFractionBits);
#pragma unroll
    for (float& value : values) value *= inverse;
    return exponent;
  }

  // Divides the values by their scale, and returns the bits that stand for it.
  LATHE_INLINE u32 divide(float (&values)[kQuantColumns], float largest) const {
    const Divisor by_largest_code(kFormat.largest_code());
    float scale = given_;
    u32 bits = 0;
    if constexpr (kFormat.scale == Scale::e8m0) {
      return divide_by_power(values, by_largest_code.into(ptx::min(largest, kLargestFinite)));
    } else if constexpr (kFormat.scale == Scale::e4m3) {
      bits = e4m3_four(by_largest_code.into(given_ * largest), 0, 0, 0);
      scale = Divisor(given_).into(float_from_e4m3(bits));
    } else if constexpr (kFormat.scale == Scale::fp32) {
      scale = by_largest_code.into(ptx::max(ptx::min(largest, given_), p_.floor));
      if (p_.power_of_two != 0) return divide_by_power(values, scale) << kFractionBits;
      bits = ptx::bits_of(scale);
    }
    const Divisor by_scale(scale);
#pragma unroll
    for (float& value : values)
      value = kFormat.code == Code::e2m1 ? by_scale.into_finite(value) : by_scale.into(value);
    return bits;
  }

  const QuantParams& p_;
  float given_ = kLargestFinite;  // the given scale, or else the most that a maximum counts for
};

}  // namespace lathe
