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

// It is spread over the four lanes from `first` on and two of their registers.
Rows::value_type row_of(const WarpOperands& operands, u32 first, int left, int right, DType type) {
  Rows::value_type row;
  for (int k = 0; k < kDepth; k += 2) {
    const u32 pair = operands[first + k % 8 / 2][k < 8 ? left : right];
    row[k] = value_of(pair & 0xffffU, type);
    row[k + 1] = value_of(pair >> 16, type);
  }
  return row;
}

// Each row of a with each of b.
void add_products(float* sums, const Rows& a, const Rows& b) {
  std::array own{sums[0], sums[1], sums[2], sums[3]};
  for (int k = 0; k < kDepth; ++k) {
    for (int i = 0; i < 4; ++i) own[i] += a[i / 2][k] * b[i % 2][k];
  }
  std::ranges::copy(own, sums);
}

u64 place(const u64* rows, u32 quarter, u32 lane, u32 half, bool transposed) {
  const u32 row = lane / 4;
  const u32 column = lane % 4 * 2 + half;
  return rows[8 * quarter + (transposed ? column : row)] + u64{2} * (transposed ? row : column);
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
  return {row_of(operands, lane / 4 * 4, 0, 2, type), row_of(operands, lane / 4 * 4, 1, 3, type)};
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

void TileProduct::take(const WarpOperands& operands, DType type) {
  for (u32 i = 0; i < 8; ++i) {
    rows_[i] = rows_of(operands, 4 * i, type);
    columns_[i / 2][i % 2] = row_of(operands, 4 * i, 4, 5, type);
  }
}

void TileProduct::add_to(float* sum, u32 lane) const {
  add_products(sum, rows_[lane / 4], columns_[lane % 4]);
}

template <int kCount>
void Operand::read(u32 row, u32 column, float* values) const {
  const u32 plain = offset + row * kRowBytes + 2 * column;
  const u32 place = by_words ? offset + (column / 8 * 64 + row) * kWordBytes + column % 8 * 2
                             : plain ^ (plain / kRowBytes % 8 * kWordBytes);
  std::array<u16, kCount> bits;
  bits.fill(0xffff);
  if (place + sizeof(bits) <= shared_bytes) std::memcpy(bits.data(), shared + place, sizeof(bits));
  for (int i = 0; i < kCount; ++i) values[i] = value_of(bits[i], type);
}

Rows Operand::two_rows(u32 first, u32 second) const {
  Rows rows;
  for (u32 i = 0; i < 4; ++i) read<8>(i < 2 ? first : second, i % 2 * 8, &rows[i / 2][i % 2 * 8]);
  return rows;
}

Rows Operand::two_columns(u32 first) const {
  Rows columns;
  for (u32 k = 0; k < kDepth; ++k) {
    std::array<float, 2> pair{};
    read<2>(k, first, pair.data());
    columns[0][k] = pair[0];
    columns[1][k] = pair[1];
  }
  return columns;
}

Rows Operand::rows_of(u32 thread) const {
  const u32 row = thread / kWarpSize % 4 * 16 + thread % kWarpSize / 4;
  return two_rows(row, row + 8);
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
    for (u32 i = 0; i < result.size(); i += 4) {
      const u32 column = 2 * i + lane % 4 * 2;
      add_products(
          &result[i], done->a,
          done->transposed ? done->b.two_columns(column) : done->b.two_rows(column, column + 1));
    }
    const auto next = std::find_if(done + 1, started_.end(),
                                   [&](const Product& other) { return other.sums == done->sums; });
    std::copy(result.begin(), result.end(),
              next == started_.end() ? done->sums : next->before.data());
  }
  started_.erase(started_.begin(), done);
}

}  // namespace lathe::emulator
