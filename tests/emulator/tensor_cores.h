// What the tensor cores' primitives compute for one lane. ptx.cuh documents their layouts.
#pragma once

#include <array>
#include <vector>

#include "common/types.h"

namespace lathe::emulator {

constexpr int kDepth = 16;

// Each lane's registers of a, and then of b.
using WarpOperands = std::array<std::array<u32, 6>, kWarpSize>;

// The two rows of a that a lane's sums belong to.
using Rows = std::array<std::array<float, kDepth>, 2>;

// `rows` holds each lane's offset into `shared`.
void load_quarters(u32* tile, const char* shared, const u64* rows, u32 lane, bool transposed);
void store_quarters(const u32* tile, char* shared, const u64* rows, u32 lane, bool transposed);

Rows rows_of(const WarpOperands& operands, u32 lane, DType type);
void multiply_add_tf32(float* sum, const WarpOperands& operands, u32 lane);

// A warp's 16-bit operands, which one lane decodes for all.
class TileProduct {
 public:
  void take(const WarpOperands& operands, DType type);
  void add_to(float* sum, u32 lane) const;

 private:
  std::array<Rows, 8> rows_;
  std::array<Rows, 4> columns_;
};

// Part of a swizzled panel. What lies outside shared memory reads as NaN.
struct Operand {
  const char* shared;
  u32 shared_bytes;
  u32 offset;
  DType type;
  bool by_words;

  // Neighbours within one word.
  template <int kCount>
  void read(u32 row, u32 column, float* values) const;
  Rows two_rows(u32 first, u32 second) const;
  Rows two_columns(u32 first) const;
  Rows rows_of(u32 thread) const;
};

// One thread's warp-group products. They read b at their wait, and their sums are NaN until then.
class Products {
 public:
  void start(float* sums, const Rows& a, Operand b, bool transposed, bool adds);
  void commit() { ++committed_groups_; }
  void wait(u32 pending, u32 lane);
  bool in_flight() const { return !started_.empty(); }

 private:
  using Sums = std::array<float, 32>;

  struct Product {
    float* sums;
    Sums before;
    Rows a;
    Operand b;
    bool transposed;
    bool adds;
    u32 group;
  };

  std::vector<Product> started_;
  u32 committed_groups_ = 0;
};

}  // namespace lathe::emulator
