#include "tests/emulator/tensor_cores.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace lathe::emulator {
namespace {

constexpr u32 kRowBytes = 128;

const std::vector<float> kHalves = [] {
  std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31;
    const int fraction = bits & 1023;
    float size = std::ldexp(static_cast<float>(exponent == 0 ? fraction : fraction + 1024),
                            std::max(exponent, 1) - 25);
    if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
    values[bits] = bits >> 15 != 0 ? -size : size;
  }
  return values;
}();

float value_of(u32 bits, DType type) {
  return type == DType::f16 ? kHalves[bits] : std::bit_cast<float>(bits << 16);
}

// Of a row of 16, spread over the four lanes from `first` on and two of their registers.
float element(const WarpOperands& operands, u32 first, int left, int right, int column,
              DType type) {
  const u32 pair = operands[first + column % 8 / 2][column < 8 ? left : right];
  return value_of(pair >> (column % 2 * 16) & 0xffffU, type);
}

u64 place(const u64* rows, u32 quarter, u32 lane, u32 half, bool transposed) {
  const u32 row = lane / 4;
  const u32 column = lane % 4 * 2 + half;
  return rows[8 * quarter + (transposed ? column : row)] + u64{2} * (transposed ? row : column);
}

void multiply_add_tf32(float* sum, const WarpOperands& operands, u32 lane) {
  const auto value = [&](u32 row, u32 k, u32 part) {
    return std::bit_cast<float>(operands[4 * row + k % 4][part] & ~0x1fffU);
  };
  for (u32 i = 0; i < 4; ++i) {
    for (u32 k = 0; k < 8; ++k) {
      sum[i] += value(lane / 4, k, i / 2 + k / 4 * 2) * value(lane % 4 * 2 + i % 2, k, 4 + k / 4);
    }
  }
}

}  // namespace

void load_quarters(u32* tile, const char* shared, const u64* rows, u32 lane, bool transposed) {
  for (u32 i = 0; i < 8; ++i) {
    std::memcpy(reinterpret_cast<u16*>(tile) + i,
                shared + place(rows, i / 2, lane, i % 2, transposed), 2);
  }
}

void store_quarters(const u32* tile, char* shared, const u64* rows, u32 lane, bool transposed) {
  for (u32 i = 0; i < 8; ++i) {
    std::memcpy(shared + place(rows, i / 2, lane, i % 2, transposed),
                reinterpret_cast<const u16*>(tile) + i, 2);
  }
}

Rows rows_of(const WarpOperands& operands, u32 lane, DType type) {
  Rows rows;
  for (int r = 0; r < 2; ++r) {
    for (int k = 0; k < kDepth; ++k)
      rows[r][k] = element(operands, lane / 4 * 4, r, r + 2, k, type);
  }
  return rows;
}

void multiply_add(float* sum, const WarpOperands& operands, u32 lane, DType type) {
  if (type == DType::f32) return multiply_add_tf32(sum, operands, lane);
  const Rows a = rows_of(operands, lane, type);
  for (u32 c = 0; c < 2; ++c) {
    for (int k = 0; k < kDepth; ++k) {
      const float b = element(operands, (lane % 4 * 2 + c) * 4, 4, 5, k, type);
      sum[c] += a[0][k] * b;
      sum[c + 2] += a[1][k] * b;
    }
  }
}

float Operand::at(u32 row, u32 column) const {
  const u32 plain = offset + row * kRowBytes + 2 * column;
  const u32 place = by_words ? offset + (column / 8 * 64 + row) * kWordBytes + column % 8 * 2
                             : plain ^ (plain / kRowBytes % 8 * kWordBytes);
  u16 bits = 0xffff;
  if (place < shared_bytes) std::memcpy(&bits, shared + place, sizeof(bits));
  return value_of(bits, type);
}

Rows Operand::rows_of(u32 thread) const {
  Rows rows;
  for (u32 r = 0; r < 2; ++r) {
    const u32 row = thread / kWarpSize % 4 * 16 + thread % kWarpSize / 4 + 8 * r;
    for (u32 k = 0; k < kDepth; ++k) rows[r][k] = at(row, k);
  }
  return rows;
}

void Products::start(float* sums, const Rows& a, Operand b, bool transposed, bool adds) {
  Product& product =
      started_.emplace_back(Product{sums, {}, a, b, transposed, adds, committed_groups_});
  std::copy_n(sums, product.before.size(), product.before.begin());
  std::fill_n(sums, product.before.size(), NAN);
}

void Products::wait(u32 pending, u32 lane) {
  auto done = started_.begin();
  for (; done != started_.end() && done->group + pending < committed_groups_; ++done) {
    Sums result = done->adds ? done->before : Sums{};
    for (u32 i = 0; i < result.size(); i += 1 + i % 2 * 2) {
      const u32 column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      for (u32 k = 0; k < kDepth; ++k) {
        const float b = done->transposed ? done->b.at(k, column) : done->b.at(column, k);
        result[i] += done->a[0][k] * b;
        result[i + 2] += done->a[1][k] * b;
      }
    }
    const auto next = std::find_if(done + 1, started_.end(),
                                   [&](const Product& other) { return other.sums == done->sums; });
    std::copy(result.begin(), result.end(),
              next == started_.end() ? done->sums : next->before.data());
  }
  started_.erase(started_.begin(), done);
}

}  // namespace lathe::emulator
