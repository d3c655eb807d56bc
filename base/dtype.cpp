#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/error.h"

namespace lathe {
namespace {

static_assert(std::ranges::all_of(kDTypes, [](const DTypeInfo& row) {
  return static_cast<int>(row.type) == row.code && &info_of(row.type) == &row;
}));

// A float scaled by this has fp16's exponent field, for subnormals too.
constexpr float kF16Scale = 0x1p-112F;

std::uint16_t f16_bits(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value * kF16Scale);
  return static_cast<std::uint16_t>((bits >> 16 & 0x8000U) | (bits >> 13 & 0x7fffU));
}

float f16_value(std::uint32_t bits) {
  const std::uint32_t special = (bits & 0x7c00U) == 0x7c00U ? 0x7f800000U : 0;
  return std::bit_cast<float>((bits & 0x8000U) << 16 | (bits & 0x7fffU) << 13 | special) /
         kF16Scale;
}

// Past the largest code, it gives that.
std::uint8_t e4m3_bits(double value) {
  if (std::isnan(value)) return 0x7f;
  const double size = std::min(std::abs(value), 448.0);
  const int exponent = std::ilogb(std::max(size, 0x1p-6));
  const int code =
      8 * (exponent + 6) + static_cast<int>(std::nearbyint(std::ldexp(size, 3 - exponent)));
  return static_cast<std::uint8_t>(std::signbit(value) ? code | 0x80 : code);
}

double e4m3_value(int bits) {
  const int field = bits >> 3 & 15;
  const double size = std::ldexp((bits & 7) + (field > 0 ? 8 : 0), std::max(field, 1) - 10);
  return (bits & 0x7f) == 0x7f ? NAN : bits < 0x80 ? size : -size;
}

template <class T>
void put(void* array, std::size_t index, T value) {
  std::memcpy(static_cast<char*>(array) + index * sizeof(T), &value, sizeof(T));
}

template <class T>
T get(const void* array, std::size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

}  // namespace

std::string DTypeSet::names() const {
  std::string list;
  for (const DTypeInfo& row : kDTypes) {
    if (holds(row.type)) append_item(list, row.name);
  }
  const std::size_t last = list.rfind(',');
  return last == std::string::npos ? list : list.replace(last, 1, " or");
}

double round_to(DType type, double value) {
  if (type == DType::f64 || value == 0 || !std::isfinite(value)) return value;
  const DTypeInfo& format = info_of(type);
  const int step = std::max(std::ilogb(value), 1 - format.max_exponent) - format.fraction_bits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -step)), step);
  return std::abs(rounded) >= std::ldexp(2.0, format.max_exponent) ? rounded * HUGE_VAL : rounded;
}

void write_element(DType type, void* array, std::size_t index, double value) {
  if (type == DType::f64) return put(array, index, value);
  if (type == DType::i64) return put(array, index, static_cast<std::int64_t>(value));
  if (type == DType::i32) return put(array, index, static_cast<std::int32_t>(value));
  if (type == DType::i8) return put(array, index, static_cast<std::int8_t>(value));
  if (type == DType::e4m3) return put(array, index, e4m3_bits(value));
  if (size_of(type) == 1) return put(array, index, static_cast<std::uint8_t>(value));
  const auto single = static_cast<float>(round_to(type, value));
  if (type == DType::f32) return put(array, index, single);
  if (type == DType::f16) return put(array, index, f16_bits(single));
  put(array, index, static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(single) >> 16));
}

double read_element(DType type, const void* array, std::size_t index) {
  if (type == DType::f64) return get<double>(array, index);
  if (type == DType::f32) return get<float>(array, index);
  if (type == DType::i64) return static_cast<double>(get<std::int64_t>(array, index));
  if (type == DType::i32) return get<std::int32_t>(array, index);
  if (type == DType::i8) return get<std::int8_t>(array, index);
  if (type == DType::e4m3) return e4m3_value(get<std::uint8_t>(array, index));
  if (size_of(type) == 1) return get<std::uint8_t>(array, index);
  const std::uint32_t bits = get<std::uint16_t>(array, index);
  return type == DType::f16 ? f16_value(bits) : std::bit_cast<float>(bits << 16);
}

double unit_roundoff(DType type) { return std::ldexp(0.5, -info_of(type).fraction_bits); }

}  // namespace lathe
