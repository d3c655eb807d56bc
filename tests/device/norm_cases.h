// Norm calls on random data, with their checks against float64.
#pragma once

#include <string>
#include <vector>

#include "ops/norm/backward.h"
#include "ops/norm/forward.h"
#include "tests/support/array.h"
#include "tests/support/backend.h"

namespace lathe::test {

using norm::Kind;

struct NormCase {
  Kind kind = Kind::rms;
  DType dtype = DType::bf16;
  Shape shape{3, 1, 256};
  DType weight = dtype;
  DType bias = kind == Kind::layer ? weight : DType::none;  // backward: of dbias
  bool per_head = false;
  bool weight_offset = false;
  bool residual = false;
  DType sum = dtype;
  DType out_dtype = dtype;
  lathe_gate gate = LATHE_GATE_NONE;
  lathe_rounding rounding = LATHE_ROUND_ONCE;
  bool statistics = true;
  bool in_place = false;
  bool batch_invariant = false;
  bool dx = true;
  DType dweight = weight;
  bool from_variance = false;
  Spacing in = {};
  Spacing out = {};
  Spacing parameters = {};
  double mean = 0.25;
  double eps = 1e-5;
  std::string config = {};

  // As lathe_explain takes it. It names the same kernel where the spacings are all zero.
  Json problem(bool backward) const;
  std::string text() const;
};

struct ForwardRun {
  explicit ForwardRun(const NormCase& given);

  lathe_norm_args args() const;
  lathe_status call(const lathe_norm_args& with, lathe_context* context = shared_context(),
                    lathe_stream stream = nullptr) const;
  std::vector<Array*> arrays();
  void verify();
  const Array& output() const { return c.in_place ? x : y; }

  NormCase c;
  Array x, y, weight, bias, residual, sum, gate, rstd, mean, variance;
};

struct BackwardRun {
  explicit BackwardRun(const NormCase& given);

  lathe_norm_backward_args args() const;
  lathe_status call(const lathe_norm_backward_args& with, lathe_context* context = shared_context(),
                    lathe_stream stream = nullptr) const;
  std::vector<Array*> arrays();
  void verify();
  const Array& output() const { return c.in_place ? dy : dx; }

  NormCase c;
  Array x, dy, dresidual, weight, mean, spread, dx, dweight, dbias;
  Array workspace;
};

template <class Run>
void upload(Run& run) {
  for (const Array* array : run.arrays()) array->upload();
}

// Returns every byte of every array.
template <class Run>
std::string download(Run& run) {
  std::string bytes;
  for (Array* array : run.arrays()) {
    array->download();
    bytes += array->result_bytes();
  }
  return bytes;
}

// Runs twice, under the emulator in both orders, and checks the results and that their bits repeat.
void check_run(ForwardRun& run);
void check_run(BackwardRun& run);
void check_forward(const NormCase& given);
void check_backward(const NormCase& given);

std::vector<std::string> legal_configs(const NormCase& given, bool backward);

}  // namespace lathe::test
