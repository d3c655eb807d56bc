// Rounds to the narrow formats: to nearest even, and past the largest code to that code.
#pragma once

#include "common/ptx.cuh"
#include "common/quant.h"

namespace lathe {

constexpr u32 kFloatExponent = 0x7f800000;
constexpr u32 kFloatFraction = 0x007fffff;
constexpr int kFractionBits = 23;

// For cards with no instruction. A sum with 2^20 times the value's power of two keeps just three
// bits of its fraction.
LATHE_INLINE u32 e4m3_by_sum(float value) {
  constexpr u32 kNotANumber = 0x7f;
  constexpr float kLeastNormal = 0x1p-6F;
  const float size = ptx::size(ptx::clamp_size(value, 448));
  const float power = ptx::float_from_bits(ptx::bits_of(size) & kFloatExponent);
  const float base = ptx::max(power, kLeastNormal) * 0x1p20F;
  const u32 octaves = (ptx::bits_of(base) - ptx::bits_of(kLeastNormal * 0x1p20F)) >> kFractionBits;
  const u32 code = ptx::bits_of(size + base) - ptx::bits_of(base) + 8 * octaves;
  return size >= 0 ? code | (ptx::bits_of(value) >> 31 << 7) : kNotANumber;
}

LATHE_INLINE u32 e4m3_four(float a, float b, float c, float d) {
  if constexpr (ptx::kHasFp8) {
    return ptx::round_to_e4m3(a, b, c, d);
  } else {
    return e4m3_by_sum(a) | e4m3_by_sum(b) << 8 | e4m3_by_sum(c) << 16 | e4m3_by_sum(d) << 24;
  }
}

// For a code with no sign.
LATHE_INLINE float float_from_e4m3(u32 code) { return ptx::float_from_bits(code << 20) * 0x1p120F; }

// Eight codes with no signs. Those of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 lie on three lines, and a sum
// with 2^23 rounds to a whole code in its last bits. NaN gives 6.
LATHE_INLINE u32 e2m1_sizes(const float* values) {
  constexpr float kWhole = 0x1p23F;
  u32 sizes = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float size = ptx::min(ptx::size(values[i]), 6);
    const u32 below_four =
        smaller(ptx::bits_of(ptx::fma(size, 2, kWhole)), ptx::bits_of(size + (kWhole + 2)));
    sizes = 16 * sizes + smaller(below_four, ptx::bits_of(ptx::fma(size, 0.5F, kWhole + 4)));
  }
  return sizes - ptx::bits_of(kWhole) * 0x11111111U;
}

// The signs for those, from eight 16-bit numbers.
LATHE_INLINE u32 e2m1_signs(const Word& word) {
  u32 signs = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i)
    signs = ptx::funnel_right(word.part[i / 2] << (i % 2 == 0 ? 16 : 0), signs, 28);
  return signs & 0x88888888U;
}

// NaN gives 0.
LATHE_INLINE u32 int8_of(float value) {
  return static_cast<u32>(ptx::round_to_int(ptx::clamp_size(value, 127))) & 0xff;
}

// Four codes of a byte each, the first one lowest.
template <Code kCode>
LATHE_INLINE u32 codes_of(const float* values) {
  u32 codes = 0;
  if constexpr (kCode == Code::e4m3) {
    codes = e4m3_four(values[0], values[1], values[2], values[3]);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) codes |= int8_of(values[i]) << (8 * i);
  }
  return codes;
}

}  // namespace lathe
