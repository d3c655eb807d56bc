#include "tests/support/array.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <utility>

#include "base/dtype.h"
#include "base/error.h"
#include "tests/support/catch.h"

namespace lathe::test {
namespace {

constexpr int kGuardElements = 64;
constexpr char kPoison = '\xff';

}  // namespace

Array::Array(DType dtype, Shape shape, Role role, Spacing spacing)
    : dtype_(dtype),
      shape_(shape),
      first_((role == Role::output ? kGuardElements : 0) + spacing.offset),
      head_stride_(shape.hidden + spacing.head_gap),
      token_stride_(shape.heads * head_stride_ + spacing.token_gap) {
  if (dtype == DType::none) return;
  const std::int64_t end =
      shape.rows() == 0 ? first_ + 1 : start_of(shape.rows() - 1) + shape.hidden;
  given_.assign((end + (role == Role::output ? kGuardElements : 0)) * size_of(dtype), kPoison);
  memory_ = std::make_unique<tools::DeviceMemory>(given_.size());
}

std::int64_t Array::start_of(std::int64_t row) const {
  return first_ + row / shape_.heads * token_stride_ + row % shape_.heads * head_stride_;
}

void Array::fill(std::mt19937_64& random, double mean, double deviation) {
  if (!memory_) return;
  std::normal_distribution<double> normal(mean, deviation);
  Values values(shape_.hidden);
  for (std::int64_t row = 0; row < shape_.rows(); ++row) {
    for (double& value : values) value = normal(random);
    set_row(row, values);
  }
}

void Array::set_row(std::int64_t row, const Values& values) {
  for (std::size_t i = 0; memory_ && i < values.size(); ++i) {
    write_element(dtype_, given_.data(), start_of(row) + i, values[i]);
  }
}

Values Array::read(const std::string& bytes, std::int64_t row) const {
  if (!memory_) return {};
  const std::int64_t start = start_of(row % shape_.rows());
  Values values(shape_.hidden);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = read_element(dtype_, bytes.data(), start + i);
  }
  return values;
}

void Array::upload() const {
  if (!memory_) return;
  const auto address = reinterpret_cast<CUdeviceptr>(memory_->data());
  jit::check(jit::driver().copy_to_device(address, given_.data(), given_.size()), "upload");
}

void Array::download() {
  if (!memory_) return;
  result_.resize(given_.size());
  const auto address = reinterpret_cast<CUdeviceptr>(memory_->data());
  jit::check(jit::driver().copy_to_host(result_.data(), address, result_.size()), "download");
  std::string outside = result_;
  for (std::int64_t row = 0; row < shape_.rows(); ++row) {
    std::fill_n(&outside[start_of(row) * size_of(dtype_)], shape_.hidden * size_of(dtype_),
                kPoison);
  }
  const std::size_t first_byte_written_outside = outside.find_first_not_of(kPoison);
  REQUIRE(first_byte_written_outside == std::string::npos);
}

lathe_tensor Array::view(int rank) const {
  if (!memory_) return {};
  const std::array shape{shape_.tokens, shape_.heads, shape_.hidden};
  const std::array<std::int64_t, 3> strides{token_stride_, head_stride_, 1};
  lathe_tensor tensor{
      memory_->data() + first_ * size_of(dtype_), static_cast<int>(dtype_), rank, {}, {}};
  std::copy(shape.end() - rank, shape.end(), tensor.shape);
  std::copy(strides.end() - rank, strides.end(), tensor.strides);
  return tensor;
}

Comparison::Comparison(std::string what, DType dtype, DType arithmetic, int roundings)
    : what_(std::move(what)), dtype_(dtype), arithmetic_(arithmetic), roundings_(roundings) {}

void Comparison::add(const Values& got, const Values& expected, double scale) {
  constexpr double kArithmeticSteps = 16;
  constexpr double kLeastF16 = 0x1p-24;
  const double step = unit_roundoff(dtype_);
  // A rounding on the way may fall to the other side, which moves the result by two of its steps.
  const double slack = scale * (kArithmeticSteps * unit_roundoff(accumulator_of(arithmetic_)) +
                                (roundings_ - 1) * 2 * step) +
                       (dtype_ == DType::f16 ? kLeastF16 / 2 : 0);
  for (std::size_t i = 0; i < got.size(); ++i, ++count_) {
    inexact_ += got[i] != round_to(dtype_, expected.at(i)) ? 1 : 0;
    if (std::abs(got[i] - expected[i]) <= step * std::abs(expected[i]) + slack) continue;
    if (wrong_++ == 0) {
      first_wrong_ = concat(std::setprecision(17), "element ", count_, " (column ", i, ") is ",
                            got[i], ", not ", expected[i]);
    }
  }
}

void Comparison::check() const {
  CAPTURE(what_, count_, first_wrong_);
  CHECK(wrong_ == 0);
  if (size_of(dtype_) == 2) CHECK(inexact_ <= 2 + count_ / 50);
}

double largest(const Values& values) {
  double size = 0;
  for (const double value : values) size = std::max(size, std::abs(value));
  return size;
}

}  // namespace lathe::test
