// Scalar types shared by host and device code. NVRTC runs without standard headers.
#pragma once

namespace lathe {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The values are those of lathe_dtype.
enum class DType : int { none, f16, bf16, f32, f64, i32, i64, flag, u8, i8, e4m3 };

constexpr int kWarpSize = 32;
constexpr int kWordBytes = 16;

// How far streaming kernels prefetch ahead. On an H100, 1 to 4 MiB do alike, and 8 MiB do harm.
constexpr int kPrefetchBytes = 2 << 20;

// The widest access that one thread can make.
struct alignas(kWordBytes) Word {
  u32 part[4];
};

// The driver's description of a tensor with four axes, for the copy engine.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Where a box of such a tensor begins, from the innermost axis outwards.
struct Corner {
  u32 at[4];
};

constexpr int size_of(DType type) {
  if (type == DType::f64 || type == DType::i64) return 8;
  if (type == DType::f32 || type == DType::i32) return 4;
  return type < DType::flag ? 2 : 1;
}

constexpr DType accumulator_of(DType type) { return type == DType::f64 ? DType::f64 : DType::f32; }

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

}  // namespace lathe
