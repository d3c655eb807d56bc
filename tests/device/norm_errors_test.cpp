// Bad input gives a message that names the cause, and writes nothing.
#include <cmath>
#include <functional>

#include "tests/device/norm_cases.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;

namespace {

template <class Run>
struct Refusals {
  using Args = decltype(std::declval<Run>().args());

  Run run;

  void operator()(const char* message, const std::function<void(Args&)>& spoil) {
    INFO(message);
    Args args = run.args();
    // A good call first, so that the bad one meets what the library remembers of it.
    require_ok(run.call(args));
    spoil(args);
    upload(run);
    CHECK(run.call(args) == LATHE_ERROR_INVALID_ARGUMENT);
    CHECK_CONTAINS(lathe_last_error(), message);
    download(run);
    for (const Array* array : run.arrays()) CHECK(array->unchanged());
  }
};

void advance(lathe_tensor& tensor, int bytes) {
  tensor.data = static_cast<char*>(tensor.data) + bytes;
}

}  // namespace

TEST_CASE("errors: forward's shapes, dtypes, strides and pointers", "[errors]") {
  Refusals<ForwardRun> refuses{ForwardRun({.shape = {4, 2, 256}, .residual = true})};
  refuses("rms_norm: x is required", [](auto& a) { a.x = {}; });
  refuses("out is required", [](auto& a) { a.out = {}; });
  refuses("x has a null data pointer", [](auto& a) { a.x.data = nullptr; });
  refuses("weight has a null data pointer", [](auto& a) { a.weight.data = nullptr; });
  refuses("out must have the shape [4, 2, 256] (that of x), got [4, 2, 128]",
          [](auto& a) { a.out.shape[2] = 128; });
  refuses("residual must have the dtype bf16 (that of x) or fp32, got fp16",
          [](auto& a) { a.residual.dtype = a.residual_out.dtype = LATHE_FP16; });
  refuses("residual_out must have the dtype bf16 (that of residual), got fp16",
          [](auto& a) { a.residual_out.dtype = LATHE_FP16; });
  refuses("out must have the dtype fp32 (out_dtype), got bf16",
          [](auto& a) { a.out_dtype = LATHE_FP32; });
  refuses("x must have the dtype fp16, bf16, fp32 or fp64, got the value 77",
          [](auto& a) { a.x.dtype = 77; });
  refuses("weight must have the dtype", [](auto& a) { a.weight.dtype = LATHE_DTYPE_NONE; });
  refuses("weight must have the shape [256]", [](auto& a) { a.weight.shape[0] = 255; });
  refuses("weight must have the shape [2, 256]",
          [](auto& a) { a.weight = lathe_matrix(a.weight.data, LATHE_BF16, 4, 256); });
  refuses("x must have the stride 1 on axis 2", [](auto& a) { a.x.strides[2] = 2; });
  refuses("x has a negative stride", [](auto& a) { a.x.strides[0] = -512; });
  refuses("x has a negative size", [](auto& a) { a.x.shape[0] = -1; });
  refuses("x may have 0 to 8 axes", [](auto& a) { a.x.rank = 9; });
  refuses("x spans more than 2^48", [](auto& a) { a.x.strides[0] = INT64_MAX; });
  refuses("x may have up to 2147483647 rows", [](auto& a) { a.x.shape[0] = INT32_MAX; });
  refuses("x must have rows of 1 to", [](auto& a) { a.x.shape[2] = 0; });
  refuses("x must be aligned to its 2-byte elements", [](auto& a) { advance(a.x, 1); });
  refuses("axes must be from 1 to the rank of x, 3, got 4", [](auto& a) { a.axes = 4; });
  refuses("axes must be from 1", [](auto& a) { a.axes = INT32_MIN; });
  refuses("rstd must have the dtype fp32", [](auto& a) { a.rstd.dtype = LATHE_BF16; });
  refuses("rstd must have one element for each of the 8 rows",
          [](auto& a) { a.rstd.shape[0] = 3; });
  refuses("three strides at most", [](auto& a) {
    a.x = {a.x.data, LATHE_BF16, 5, {2, 2, 2, 2, 8}, {900, 300, 100, 10, 1}};
  });
}

TEST_CASE("errors: forward's options", "[errors]") {
  Refusals<ForwardRun> refuses{ForwardRun({.shape = {4, 2, 256}, .residual = true})};
  for (const double eps : {-1e-6, static_cast<double>(NAN), HUGE_VAL}) {
    refuses("eps must be finite and not negative", [&](auto& a) { a.eps = eps; });
  }
  refuses("struct_size", [](auto& a) { a.struct_size = 0; });
  refuses("reserved must be zero", [](auto& a) { a.reserved = 1; });
  refuses("gate and gate_mode", [](auto& a) { a.gate_mode = LATHE_GATE_SILU; });
  refuses("gate_mode must be", [](auto& a) { a.gate_mode = 9; });
  refuses("rounding must be", [](auto& a) { a.rounding = 2; });
  refuses("residual_out needs residual", [](auto& a) { a.residual = {}; });
  refuses("belong to LayerNorm", [](auto& a) { a.mean = a.rstd; });
  refuses("weight_offset needs a weight", [](auto& a) { a.weight = {}, a.weight_offset = 1; });
  refuses("config has 'thread=32'", [](auto& a) { a.config = "thread=32"; });
  refuses("expected a whole number", [](auto& a) { a.config = "threads=32};int x"; });
  refuses("threads must be a power of two or a multiple of 32",
          [](auto& a) { a.config = "threads=48"; });
  refuses("no cluster of that size", [](auto& a) { a.config = "cluster=32"; });
  CHECK(lathe_rms_norm(shared_context(), nullptr, nullptr) == LATHE_ERROR_INVALID_ARGUMENT);
  CHECK_CONTAINS(lathe_last_error(), "args is null");
  CHECK(refuses.run.call(refuses.run.args(), nullptr) == LATHE_ERROR_INVALID_ARGUMENT);
  CHECK_CONTAINS(lathe_last_error(), "context is null");
}

TEST_CASE("errors: buffers that overlap", "[errors]") {
  Refusals<ForwardRun> refuses{ForwardRun({.shape = {4, 2, 256}, .residual = true})};
  refuses("out overlaps x; to work in place", [](auto& a) { a.out = a.x, advance(a.out, 16); });
  refuses("out overlaps x", [](auto& a) { a.out = a.x, a.out.strides[0] *= 2; });
  refuses("residual_out overlaps out", [](auto& a) { a.residual_out = a.out; });
  refuses("out overlaps weight", [](auto& a) { a.weight.data = a.out.data; });
  refuses("rstd overlaps x", [](auto& a) { a.rstd.data = a.x.data; });
  refuses("out is an output, but its strides make its rows overlap",
          [](auto& a) { a.out.strides[0] = 0; });
  refuses("out is an output", [](auto& a) { a.out.strides[1] = 255; });
}

TEST_CASE("errors: views that interleave in one buffer do not overlap", "[errors]") {
  // x is the first half of each head of a packed buffer, and y the second.
  ForwardRun run({.shape = {4, 2, 256}});
  Array packed(DType::bf16, {4, 2, 512}, Array::Role::output);
  for (int row = 0; row < 8; ++row) packed.set_row(row, run.x.given(row));
  check_run(run);
  lathe_norm_args args = run.args();
  args.x = packed.view();
  args.x.shape[2] = 256;
  args.out = args.x;
  advance(args.out, 512);
  packed.upload();
  require_ok(run.call(args));
  packed.download();
  const Values last = packed.result(7);
  CHECK(Values(last.begin() + 256, last.end()) == run.y.result(7));
}

TEST_CASE("errors: a struct from a later release is taken if its new fields are zero", "[errors]") {
  const ForwardRun run({});
  struct {
    lathe_norm_args args;
    std::int64_t later_field;
  } longer{run.args(), 0};
  longer.args.struct_size = sizeof(longer);
  CHECK(run.call(longer.args) == LATHE_OK);
  longer.later_field = 1;
  CHECK(run.call(longer.args) == LATHE_ERROR_INVALID_ARGUMENT);
  CHECK_CONTAINS(lathe_last_error(), "upgrade");
}

TEST_CASE("errors: backward", "[errors]") {
  Refusals<BackwardRun> refuses{BackwardRun({.kind = Kind::layer, .shape = {4, 2, 256}})};
  refuses("layer_norm_backward: dy is required", [](auto& a) { a.dy = {}; });
  refuses("dy must have the shape", [](auto& a) { a.dy.shape[0] = 3; });
  refuses("dx must have the dtype bf16", [](auto& a) { a.dx.dtype = LATHE_FP32; });
  refuses("dbias must have the shape [256]",
          [](auto& a) { a.dbias = lathe_matrix(a.dbias.data, LATHE_BF16, 2, 256); });
  refuses("mean is required", [](auto& a) { a.mean = {}; });
  refuses("either rstd or variance", [](auto& a) { a.rstd = {}; });
  refuses("either rstd or variance", [](auto& a) { a.variance = a.rstd; });
  refuses("eps must be finite", [](auto& a) { a.eps = NAN; });
  refuses("dresidual needs dx", [](auto& a) { a.dresidual = a.dy, a.dx = {}; });
  refuses("workspace must have", [](auto& a) { a.workspace_bytes -= 1; });
  refuses("got a null pointer", [](auto& a) { a.workspace = nullptr; });
  refuses("workspace must be aligned",
          [](auto& a) { a.workspace = static_cast<char*>(a.workspace) + 4; });
  refuses("workspace overlaps x", [](auto& a) { a.workspace = a.x.data; });
  refuses("dbias overlaps dweight", [](auto& a) { a.dbias = a.dweight; });
}
