// A few neighbouring elements, kept in registers as they are stored.
#pragma once

#include "common/numbers.cuh"

namespace lathe {

// With kWhole, the address is aligned as far as the size allows, and `count` is N or not positive.
template <DType T, int N, bool kWhole = true>
struct Packed {
  static constexpr int kBytes = N * size_of(T);
  static constexpr int kAccess = !kWhole                    ? 0
                                 : kBytes % kWordBytes == 0 ? kWordBytes
                                 : kBytes % 8 == 0          ? 8
                                 : kBytes % 4 == 0          ? 4
                                                            : 0;

  u32 part[round_up(N, 2) * size_of(T) / 4] = {};

  LATHE_INLINE Real<T> operator[](int index) const { return unpack<T>(part, index); }

  // Reads the first `count` elements. The others are zero.
  LATHE_INLINE static Packed load(const char* address, int count = N) {
    Packed result;
    if constexpr (kAccess == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) load_element<T>(result.part, i, address + i * size_of(T));
      }
    } else if (count > 0) {
#pragma unroll
      for (int at = 0; at < kBytes; at += kAccess) load_access(result.part + at / 4, address + at);
    }
    return result;
  }

  LATHE_INLINE static Packed round(const Real<T>* values) {
    Packed result;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      pack_pair<T>(result.part, i, values[i], values[smaller(i + 1, N - 1)]);
    }
    return result;
  }

  LATHE_INLINE void store(char* address, int count = N) const {
    if constexpr (kAccess == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) store_element<T>(part, i, address + i * size_of(T));
      }
    } else if (count > 0) {
#pragma unroll
      for (int at = 0; at < kBytes; at += kAccess) store_access(part + at / 4, address + at);
    }
  }

 private:
  LATHE_INLINE static void load_access(u32* parts, const char* address) {
    if constexpr (kAccess == kWordBytes) {
      const Word word = ptx::load_word(address);
#pragma unroll
      for (int i = 0; i < 4; ++i) parts[i] = word.part[i];
    } else {
      load_element<kAccess == 8 ? DType::f64 : DType::f32>(parts, 0, address);
    }
  }

  LATHE_INLINE static void store_access(const u32* parts, char* address) {
    if constexpr (kAccess == kWordBytes) {
      ptx::store_word(address, {{parts[0], parts[1], parts[2], parts[3]}});
    } else {
      store_element<kAccess == 8 ? DType::f64 : DType::f32>(parts, 0, address);
    }
  }
};

// For a dtype of up to 32 bits that is not compiled in.
LATHE_INLINE void store_as(DType dtype, char* address, float value) {
  if (dtype == DType::f32) {
    Packed<DType::f32, 1>::round(&value).store(address);
  } else if (dtype == DType::bf16) {
    Packed<DType::bf16, 1>::round(&value).store(address);
  } else {
    Packed<DType::f16, 1>::round(&value).store(address);
  }
}

// Asks L2 for the aligned words that lie wholly within these bytes.
LATHE_INLINE void prefetch_within(const char* start, u32 bytes) {
  const u32 skipped = -reinterpret_cast<u64>(start) % kWordBytes;
  if (bytes >= skipped + kWordBytes)
    ptx::prefetch_to_l2(start + skipped, (bytes - skipped) / kWordBytes * kWordBytes);
}

}  // namespace lathe
