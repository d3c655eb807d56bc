// Stored number formats, and vectors of them packed into 32-bit registers.
#pragma once

#include "common/ptx.cuh"

namespace lathe {

template <bool kFirst, class First, class Second>
struct Selector {
  using Type = First;
};

template <class First, class Second>
struct Selector<false, First, Second> {
  using Type = Second;
};

template <bool kFirst, class First, class Second>
using Select = typename Selector<kFirst, First, Second>::Type;

// The type that arithmetic on T is done in.
template <DType T>
using Real = Select<T == DType::f64, double, float>;

// Element `index` of the packed `parts`. The index must be a constant after unrolling.
template <DType T>
LATHE_INLINE Real<T> unpack(const u32* parts, int index) {
  if constexpr (T == DType::f64) {
    return ptx::double_from_bits(parts[2 * index] | u64{parts[2 * index + 1]} << 32);
  } else if constexpr (T == DType::f32) {
    return ptx::float_from_bits(parts[index]);
  } else if constexpr (T == DType::bf16) {
    const u32 pair = parts[index / 2];
    return ptx::float_from_bits(index % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
  } else {
    return ptx::float_from_f16(static_cast<u16>(parts[index / 2] >> (index % 2 * 16)));
  }
}

// Rounds two values into the elements `index` and `index + 1`, for an even index.
template <DType T>
LATHE_INLINE void pack_pair(u32* parts, int index, Real<T> low, Real<T> high) {
  if constexpr (T == DType::f64) {
    parts[2 * index] = static_cast<u32>(ptx::bits_of(low));
    parts[2 * index + 1] = static_cast<u32>(ptx::bits_of(low) >> 32);
    parts[2 * index + 2] = static_cast<u32>(ptx::bits_of(high));
    parts[2 * index + 3] = static_cast<u32>(ptx::bits_of(high) >> 32);
  } else if constexpr (T == DType::f32) {
    parts[index] = ptx::bits_of(low);
    parts[index + 1] = ptx::bits_of(high);
  } else if constexpr (T == DType::bf16) {
    parts[index / 2] = ptx::round_to_bf16_pair(low, high);
  } else {
    parts[index / 2] = ptx::round_to_f16_pair(low, high);
  }
}

template <DType T>
LATHE_INLINE Word pack(const Real<T>* values) {
  Word word;
#pragma unroll
  for (int i = 0; i < kWordBytes / size_of(T); i += 2) {
    pack_pair<T>(word.part, i, values[i], values[i + 1]);
  }
  return word;
}

// The value as it would come back from storage in T.
template <DType T>
LATHE_INLINE Real<T> rounded(Real<T> value) {
  Word word;
  pack_pair<T>(word.part, 0, value, value);
  return unpack<T>(word.part, 0);
}

// Loads one element into its place in `parts`, which must hold zeros there.
template <DType T>
LATHE_INLINE void load_element(u32* parts, int index, const char* address) {
  if constexpr (size_of(T) == 2) {
    parts[index / 2] |= u32{ptx::load(reinterpret_cast<const u16*>(address))} << (index % 2 * 16);
  } else if constexpr (size_of(T) == 4) {
    parts[index] = ptx::load(reinterpret_cast<const u32*>(address));
  } else {
    const u64 bits = ptx::load(reinterpret_cast<const u64*>(address));
    parts[2 * index] = static_cast<u32>(bits);
    parts[2 * index + 1] = static_cast<u32>(bits >> 32);
  }
}

template <DType T>
LATHE_INLINE void store_element(const u32* parts, int index, char* address) {
  if constexpr (size_of(T) == 2) {
    ptx::store(reinterpret_cast<u16*>(address),
               static_cast<u16>(parts[index / 2] >> (index % 2 * 16)));
  } else if constexpr (size_of(T) == 4) {
    ptx::store(reinterpret_cast<u32*>(address), parts[index]);
  } else {
    ptx::store(reinterpret_cast<u64*>(address), parts[2 * index] | u64{parts[2 * index + 1]} << 32);
  }
}

LATHE_INLINE float not_a_number() { return ptx::float_from_bits(0x7fffffff); }

// For a value that all lanes share. Knowing that, the compiler can spare it a register.
template <class T>
LATHE_INLINE T uniform(T value) {
  return static_cast<T>(ptx::shuffle(static_cast<u32>(value), 0));
}

// Over each run of kLanes neighbouring lanes.
template <int kLanes>
LATHE_INLINE float sum_over_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) value += ptx::shuffle_xor(value, mask);
  return value;
}

// Over the warp's lanes that are a multiple of kStep apart.
template <int kStep>
LATHE_INLINE float sum_over_every(float value) {
#pragma unroll
  for (int mask = kStep; mask < kWarpSize; mask *= 2) value += ptx::shuffle_xor(value, mask);
  return value;
}

// For numbers that are not negative. A NaN is the largest.
LATHE_INLINE float largest_in_warp(float size) {
  return ptx::float_from_bits(ptx::largest_in_warp(ptx::bits_of(size)));
}

LATHE_INLINE float from_lane(float value, u32 lane) {
  return ptx::float_from_bits(ptx::shuffle(ptx::bits_of(value), static_cast<int>(lane)));
}

template <class T>
LATHE_INLINE T sigmoid(T value) {
  return ptx::reciprocal(T{1} + ptx::exp(-value));
}

LATHE_INLINE float sigmoid_slope(float value) {
  const float small = ptx::exp(-ptx::size(value));
  const float large = ptx::reciprocal(1 + small);
  return small * large * large;
}

}  // namespace lathe
