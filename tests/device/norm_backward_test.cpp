#include "tests/device/norm_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;

namespace {

// Enough rows that every block takes several steps.
std::int64_t many_rows(int rows_per_sm) { return current_device().sm_count * rows_per_sm + 3; }

}  // namespace

TEST_CASE("backward: every dtype, at widths that take each path", "[backward]") {
  const Kind kind = GENERATE(Kind::rms, Kind::layer);
  const DType dtype = GENERATE(DType::f16, DType::bf16, DType::f32, DType::f64);
  check_backward({.kind = kind, .dtype = dtype, .shape = {many_rows(150), 1, 128}});
  check_backward({.kind = kind, .dtype = dtype, .shape = {many_rows(25), 1, 769}});
}

TEST_CASE("backward: rows shorter than their two peeled ends, and just longer", "[backward]") {
  for (const std::int64_t hidden : {3, 8, 23, 33, 100}) {
    check_backward({.kind = hidden % 3 == 0 ? Kind::rms : Kind::layer, .shape = {1100, 1, hidden}});
  }
}

TEST_CASE("backward: real widths, and rows too long for one block or for the chip", "[backward]") {
  for (const std::int64_t hidden : {4096, 4099, 7168}) {
    check_backward({.kind = Kind::layer, .shape = {many_rows(7), 1, hidden}});
  }
  check_backward({.shape = {many_rows(1), 1, 32768}});
  check_backward(
      {.kind = Kind::layer, .dtype = DType::f32, .shape = {5, 1, 300001}, .residual = true});
}

TEST_CASE("backward: the layouts for few rows", "[backward]") {
  const Kind kind = GENERATE(Kind::rms, Kind::layer);
  for (const std::int64_t rows : {8, 17, 33, 65, 1025}) {
    if (rows > 129 && skip_without_gpu("backward: over 129 wide rows")) return;
    for (const std::int64_t hidden : {776, 2056, 5128})
      check_backward({.kind = kind, .shape = {rows, 1, hidden}});
  }
}

TEST_CASE("backward: the gradients' sum, with blocks of each width", "[backward]") {
  const DType dtype = GENERATE(DType::bf16, DType::f64);
  // They widen whenever there would be more of them than half the SMs. The last block is ragged.
  const std::int64_t narrowest = current_device().sm_count / 2 * 8 * (dtype == DType::f64 ? 2 : 4);
  for (const std::int64_t times : {1, 2, 4, 16}) {
    check_backward({.dtype = dtype, .shape = {11, 1, times * narrowest - 3}});
  }
}

TEST_CASE("backward: every legal config, on every GPU", "[backward][configs]") {
  NormCase given =
      GENERATE(NormCase{.shape = {1, 1, 2056}},
               NormCase{.kind = Kind::layer, .dtype = DType::f32, .shape = {1, 1, 59}});
  for (const jit::Device& device : jit::devices()) {
    const jit::DeviceScope scope(device);
    given.shape.tokens = many_rows(given.shape.hidden > 100 ? 7 : 100);
    const std::vector<std::string> configs = legal_configs(given, true);
    CHECK(configs.size() >= 8);
    for (const std::string& config : configs) {
      given.config = config;
      check_backward(given);
    }
  }
}

TEST_CASE("backward: fewer rows than SMs, and none", "[backward]") {
  const std::int64_t hidden = GENERATE(128, 769, 4096);
  for (const std::int64_t rows : {0, 1, 3, 9}) {
    BackwardRun run({.kind = Kind::layer, .shape = {rows, 1, hidden}});
    check_run(run);
    if (rows > 0) continue;
    CHECK(run.dweight.result(0) == Values(hidden, 0));
    CHECK(run.dbias.result(0) == Values(hidden, 0));
  }
}

TEST_CASE("backward: each gradient is optional, with a dtype of its own", "[backward]") {
  const Shape shape{70, 1, GENERATE(512, 75)};
  check_backward({.shape = shape, .weight = DType::none});
  check_backward({.shape = shape, .weight = DType::f32, .weight_offset = true});
  check_backward({.shape = shape, .dx = false});
  check_backward(
      {.kind = Kind::layer, .shape = shape, .bias = DType::none, .dweight = DType::none});
  check_backward({.kind = Kind::layer,
                  .shape = shape,
                  .bias = DType::f32,
                  .dx = false,
                  .dweight = DType::none});
  check_backward({.kind = Kind::layer, .shape = shape, .bias = DType::f16, .dweight = DType::f32});
}

TEST_CASE("backward: LayerNorm takes the variance in place of rstd", "[backward]") {
  check_backward({.kind = Kind::layer,
                  .dtype = DType::f32,
                  .shape = {40, 1, 128},
                  .from_variance = true,
                  .eps = 0.1});
}

TEST_CASE("backward: the residual's gradient is added, in place too", "[backward]") {
  const bool in_place = GENERATE(false, true);
  for (const std::int64_t hidden : {3584, 769}) {
    check_backward({.shape = {many_rows(9), 1, hidden}, .residual = true, .in_place = in_place});
  }
}

TEST_CASE("backward: heads with two strides, with shared or own weights", "[backward]") {
  const bool per_head = GENERATE(false, true);
  check_backward({.shape = {300, 4, 128}, .per_head = per_head, .in = {0, 128, 64}});
  check_backward({.kind = Kind::layer,
                  .shape = {300, 3, 100},
                  .per_head = per_head,
                  .in = {1, 3, 5},
                  .out = {2, 1, 0},
                  .parameters = {3, 2}});
  // More heads than the chip has room for blocks.
  check_backward({.shape = {2, 300, 128}, .per_head = per_head});
}

TEST_CASE("backward: every offset of the inputs from the output", "[backward]") {
  const bool batch_invariant = GENERATE(false, true);
  for (int offset = 0; offset < 8; ++offset) {
    check_backward({.kind = Kind::layer,
                    .shape = {300, 1, 264},
                    .batch_invariant = batch_invariant,
                    .in = {offset},
                    .out = {1, 0, offset / 2},
                    .parameters = {7 - offset}});
  }
}

TEST_CASE("backward: 262144x128 keeps its partial sums in fp32", "[backward][large]") {
  if (skip_without_gpu("backward: 262144x128")) return;
  check_backward(
      {.kind = Kind::layer, .shape = {262144, 1, 128}, .bias = DType::f32, .dweight = DType::f32});
}

TEST_CASE("backward: the workspace does not grow with the rows", "[backward]") {
  const BackwardRun run({.kind = Kind::layer, .shape = {1, 1, GENERATE(128, 4099, 7168)}});
  const lathe_norm_backward_args args = run.args();
  const auto bytes_for = [&](std::int64_t max_rows) {
    std::size_t bytes = 0;
    require_ok(lathe_layer_norm_backward_workspace_size(shared_context(), &args, max_rows, nullptr,
                                                        &bytes));
    return bytes;
  };
  CHECK(bytes_for(1) > 0);
  CHECK(bytes_for(1 << 17) == bytes_for(norm::kMaxRows));
  CHECK(bytes_for(norm::kMaxRows) <= std::size_t{32} << 20);
}

TEST_CASE("backward: with batch_invariant, a row of dx does not depend on its batch",
          "[backward]") {
  const std::int64_t hidden = GENERATE(128, 769);
  NormCase given{
      .kind = Kind::layer, .dtype = DType::f32, .shape = {1, 1, hidden}, .batch_invariant = true};
  BackwardRun first(given);
  check_run(first);
  for (const std::int64_t rows : {std::int64_t{2}, std::int64_t{7}, many_rows(40)}) {
    given.shape.tokens = rows;
    given.in.token_gap = rows == 7 ? 1 : 0;
    BackwardRun run(given);
    run.weight.set_row(0, first.weight.given(0));
    for (const auto array :
         {&BackwardRun::x, &BackwardRun::dy, &BackwardRun::mean, &BackwardRun::spread}) {
      (run.*array).set_row(rows - 1, (first.*array).given(0));
    }
    check_run(run);
    CHECK(run.dx.result(rows - 1) == first.dx.result(0));
  }
}
