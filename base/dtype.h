// Dtypes on the host: their table, sets of them, and conversions to and from double.
#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <string>

#include "common/types.h"
#include "lathe/core.h"

namespace lathe {

struct DTypeInfo {
  DType type;
  lathe_dtype code;
  const char* name;
  const char* long_name;  // as NumPy and PyTorch spell it
  int fraction_bits;      // these two are zero but for IEEE's kind of float
  int max_exponent;
};

inline constexpr std::array<DTypeInfo, 11> kDTypes{{
    {DType::none, LATHE_DTYPE_NONE, "none", "none", 0, 0},
    {DType::f16, LATHE_FP16, "fp16", "float16", 10, 15},
    {DType::bf16, LATHE_BF16, "bf16", "bfloat16", 7, 127},
    {DType::f32, LATHE_FP32, "fp32", "float32", 23, 127},
    {DType::f64, LATHE_FP64, "fp64", "float64", 52, 1023},
    {DType::i32, LATHE_INT32, "int32", "int32", 0, 0},
    {DType::i64, LATHE_INT64, "int64", "int64", 0, 0},
    {DType::flag, LATHE_BOOL, "bool", "bool", 0, 0},
    {DType::u8, LATHE_UINT8, "uint8", "uint8", 0, 0},
    {DType::i8, LATHE_INT8, "int8", "int8", 0, 0},
    {DType::e4m3, LATHE_FP8_E4M3, "e4m3", "float8_e4m3fn", 0, 0},
}};

constexpr const DTypeInfo& info_of(DType type) {
  return kDTypes.at(static_cast<std::size_t>(type));
}
constexpr const char* name_of(DType type) { return info_of(type).name; }

// Whether a caller's number is a lathe_dtype.
constexpr bool is_dtype(int code) { return static_cast<unsigned>(code) < kDTypes.size(); }

class DTypeSet {
 public:
  constexpr DTypeSet(std::initializer_list<DType> types = {}) {
    for (const DType type : types) bits_ |= 1U << static_cast<int>(type);
  }

  constexpr bool holds(DType type) const {
    return is_dtype(static_cast<int>(type)) && (bits_ >> static_cast<int>(type) & 1) != 0;
  }
  // Such as "fp16, bf16 or fp32".
  std::string names() const;

 private:
  unsigned bits_ = 0;
};

inline constexpr DTypeSet kReals{DType::f16, DType::bf16, DType::f32, DType::f64};
inline constexpr DTypeSet kFloats{DType::f16, DType::bf16, DType::f32};
inline constexpr DTypeSet kHalves{DType::f16, DType::bf16};
inline constexpr DTypeSet kSingles{DType::f32};
inline constexpr DTypeSet kIndices{DType::i32, DType::i64};
inline constexpr DTypeSet kInts{DType::i32};
inline constexpr DTypeSet kFlags{DType::flag, DType::u8};

// To the nearest value of the type, ties to even.
double round_to(DType type, double value);

void write_element(DType type, void* array, std::size_t index, double value);
double read_element(DType type, const void* array, std::size_t index);

// The largest relative error of one rounding.
double unit_roundoff(DType type);

}  // namespace lathe
