// Checks a norm's tensors against x, and reduces their axes to [batch, tokens, heads, hidden].
#pragma once

#include <array>
#include <initializer_list>

#include "ops/core/call.h"
#include "ops/norm/layouts.h"

namespace lathe::norm {

inline constexpr std::array kGates{"none", "silu", "sigmoid", "silu_before"};

// Every tensor but x may be absent, and then leaves its view empty.
class Rows {
 public:
  // The tensors are listed here first, since the axes must merge alike in all of them.
  Rows(ops::Call& call, const ops::Tensor& x, int axes, std::initializer_list<ops::Tensor> like_x,
       std::initializer_list<ops::Tensor> parameters);

  void take_like_x(RowView& view, const ops::Tensor& tensor);
  void take_in_any_dtype(RowView& view, const ops::Tensor& tensor);
  void take_parameter(RowView& view, const ops::Tensor& tensor);
  void check_statistic(const ops::Tensor& tensor) const;

  // Complete once every view has been taken.
  RowProblem problem(bool batch_invariant) const;

  RowAxes axes() const { return {merged_[kHeads].size, merged_[kTokens].size}; }
  std::int64_t weight_heads() const { return weight_heads_; }

 private:
  enum { kHeads, kTokens, kBatch, kMergedAxes };

  // Neighbouring axes of x that one stride steps through.
  struct Merged {
    int innermost = -1;
    u32 size = 1;
  };

  unsigned check_like_x(const ops::Tensor& tensor) const;
  void check_parameter(const ops::Tensor& tensor);
  void choose_axes(unsigned breaks);

  ops::Call& call_;
  ops::Tensor x_;
  int row_axes_;
  int axes_;
  std::int64_t hidden_ = 1;
  std::int64_t rows_ = 1;
  std::int64_t weight_heads_ = 1;
  std::array<Merged, kMergedAxes> merged_;
  std::uintptr_t address_bits_ = 0;  // the OR of all addresses and strides
};

// How many axes of x come before the `axes` that are normalised.
int count_row_axes(const ops::Tensor& x, int axes);

void check_eps(double eps);
void check_gate_mode(const lathe_tensor& gate, std::int64_t mode);

}  // namespace lathe::norm
