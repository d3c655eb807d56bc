// A tensor on the device, for tests: [tokens, heads, hidden], with any strides.
#pragma once

#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "common/types.h"
#include "lathe/core.h"
#include "tools/bench/bench_data.h"

namespace lathe::test {

using Values = std::vector<double>;

struct Shape {
  std::int64_t tokens;
  std::int64_t heads;
  std::int64_t hidden;

  std::int64_t rows() const { return tokens * heads; }
};

// In elements.
struct Spacing {
  int offset = 0;  // of the first element from an aligned address
  int head_gap = 0;
  int token_gap = 0;
};

// Every byte starts as NaN. An output has guard bytes on both sides. An input ends where its
// allocation ends, so that the emulator and compute-sanitizer see a read past it.
class Array {
 public:
  enum class Role { input, output };

  // DType::none makes an absent one.
  Array(DType dtype, Shape shape, Role role, Spacing spacing = {});

  void fill(std::mt19937_64& random, double mean = 0, double deviation = 1);
  void set_row(std::int64_t row, const Values& values);

  // Makes the device hold what was filled in, and NaN elsewhere.
  void upload() const;
  // Reads the device, and fails if any byte outside the rows has changed.
  void download();

  // Empty for an absent array. The row's number wraps, so that one weight serves all rows.
  Values given(std::int64_t row) const { return read(given_, row); }
  Values result(std::int64_t row) const { return read(result_, row); }
  const std::string& result_bytes() const { return result_; }
  bool unchanged() const { return result_ == given_; }

  DType dtype() const { return dtype_; }
  // With the last `rank` of the three axes.
  lathe_tensor view(int rank = 3) const;

 private:
  std::int64_t start_of(std::int64_t row) const;
  Values read(const std::string& bytes, std::int64_t row) const;

  DType dtype_;
  Shape shape_;
  std::int64_t first_;
  std::int64_t head_stride_;
  std::int64_t token_stride_;
  std::string given_;
  std::string result_;
  std::unique_ptr<tools::DeviceMemory> memory_;
};

// Holds results against float64. Each may be off by `roundings` roundings to its dtype, and by a
// few of the accumulator's at the scale of the terms that made it.
class Comparison {
 public:
  Comparison(std::string what, DType dtype, DType arithmetic, int roundings = 1);

  void add(const Values& got, const Values& expected, double scale);

  // A 16-bit result must, nearly always, also be the correctly rounded one.
  void check() const;

 private:
  std::string what_;
  DType dtype_;
  DType arithmetic_;
  int roundings_;
  std::int64_t count_ = 0;
  std::int64_t wrong_ = 0;
  std::int64_t inexact_ = 0;
  std::string first_wrong_;
};

double largest(const Values& values);

}  // namespace lathe::test
