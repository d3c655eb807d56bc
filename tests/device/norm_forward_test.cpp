#include <cmath>
#include <numeric>

#include "tests/device/norm_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;

TEST_CASE("forward: every dtype, at widths that take each path", "[forward]") {
  const Kind kind = GENERATE(Kind::rms, Kind::layer);
  const DType dtype = GENERATE(DType::f16, DType::bf16, DType::f32, DType::f64);
  // Rows that share a warp; whole warps with a part-filled last one; rows that start misaligned.
  for (const std::int64_t hidden : {128, 1000, 769}) {
    check_forward({.kind = kind, .dtype = dtype, .shape = {19, 1, hidden}});
  }
}

TEST_CASE("forward: rows shorter than their two peeled ends, and just longer", "[forward]") {
  for (const std::int64_t hidden : {1, 3, 8, 15, 23, 31, 33, 100}) {
    check_forward({.kind = hidden % 3 == 0 ? Kind::rms : Kind::layer, .shape = {41, 1, hidden}});
  }
}

TEST_CASE("forward: real widths, and rows too long for one block or for the chip", "[forward]") {
  for (const std::int64_t hidden : {4096, 4099, 7168, 65536, 131072, 1200001}) {
    check_forward({.shape = {hidden < 10000 ? 9 : 2, 1, hidden}});
  }
  check_forward({.kind = Kind::layer, .shape = {2, 1, 65537}});
  check_forward({.kind = Kind::layer,
                 .dtype = DType::f64,
                 .shape = {2, 1, 300000},
                 .residual = true,
                 .in_place = true});
}

TEST_CASE("forward: the layouts for few rows", "[forward]") {
  const Kind kind = GENERATE(Kind::rms, Kind::layer);
  for (const std::int64_t rows : {65, 129, 513, 1025}) {
    if (rows > 129 && skip_without_gpu("forward: over 129 wide rows")) return;
    for (const std::int64_t hidden : {776, 2056, 5128})
      check_forward({.kind = kind, .shape = {rows, 1, hidden}});
  }
}

TEST_CASE("forward: a grid that would crowd some SMs is spread", "[forward]") {
  // An SM has room for three or four of these blocks, so some of the row counts need spreading.
  const std::int64_t sms = current_device().sm_count;
  std::vector<unsigned> shared_bytes;
  for (const std::int64_t rows : {sms, 2 * sms, 3 * sms - 1, 4 * sms}) {
    check_forward({.shape = {rows, 1, 4096}, .config = "threads=512,items=1,cluster=1,rows=1"});
    shared_bytes.push_back(last_shared_bytes());
  }
  if (skip_without_emulator("forward: the shared memory that spreads a grid")) return;
  const unsigned own = shared_bytes[0];
  CHECK(own < 1024);
  CHECK(shared_bytes == std::vector<unsigned>{own, own, 75 * 1024, own});
}

TEST_CASE("forward: every legal config, on every GPU", "[forward][configs]") {
  NormCase given =
      GENERATE(NormCase{.shape = {5, 1, 1032}, .weight = DType::none},
               NormCase{.kind = Kind::layer, .dtype = DType::f32, .shape = {5, 1, 523}});
  for (const jit::Device& device : jit::devices()) {
    const jit::DeviceScope scope(device);
    const std::vector<std::string> configs = legal_configs(given, false);
    CHECK(configs.size() >= 8);
    for (const std::string& config : configs) {
      given.config = config;
      check_forward(given);
    }
  }
}

TEST_CASE("forward: the largest cluster", "[forward]") {
  const std::string cluster = std::to_string(current_device().architecture->max_cluster);
  check_forward({.kind = Kind::layer,
                 .shape = {3, 1, 16000},
                 .config = "threads=64,items=2,rows=1,cluster=" + cluster});
}

TEST_CASE("forward: every offset of input, output and weight from a word", "[forward]") {
  const bool batch_invariant = GENERATE(false, true);
  for (int in = 0; in < 8; ++in) {
    for (int out = 0; out < 8; ++out) {
      check_forward({.kind = Kind::layer,
                     .shape = {3, 1, 264},
                     .residual = true,
                     .batch_invariant = batch_invariant,
                     .in = {in, 0, out},
                     .out = {out, 0, 1},
                     .parameters = {(in + 3 * out) % 8}});
    }
  }
}

TEST_CASE("forward: weight and bias are optional, with dtypes of their own", "[forward]") {
  const std::int64_t hidden = GENERATE(96, 75);
  const Shape shape{9, 1, hidden};
  check_forward({.shape = shape, .weight = DType::none, .statistics = false});
  check_forward({.shape = shape, .weight = DType::f32, .weight_offset = true});
  check_forward({.kind = Kind::layer, .shape = shape, .weight = DType::none, .bias = DType::f16});
  check_forward({.kind = Kind::layer,
                 .dtype = DType::f16,
                 .shape = shape,
                 .weight = DType::f64,
                 .bias = DType::none});
  check_forward({.kind = Kind::layer,
                 .dtype = DType::f32,
                 .shape = shape,
                 .weight = DType::bf16,
                 .bias = DType::f32});
  check_forward({.kind = Kind::layer,
                 .dtype = DType::f64,
                 .shape = shape,
                 .weight = DType::f16,
                 .bias = DType::f32});
}

TEST_CASE("forward: heads with two strides, in place, with shared or own weights", "[forward]") {
  const bool per_head = GENERATE(false, true);
  const bool in_place = GENERATE(false, true);
  // Qwen3-Next's q: each head's gate lies between the heads.
  check_forward({.shape = {5, 4, 256},
                 .per_head = per_head,
                 .weight_offset = true,
                 .in_place = in_place,
                 .in = {0, 256, 64}});
  check_forward({.kind = Kind::layer,
                 .shape = {5, 3, 100},
                 .per_head = per_head,
                 .in_place = in_place,
                 .in = {1, 3, 5},
                 .out = {2, 1, 0},
                 .parameters = {3, 2}});
  check_forward(
      {.shape = {1, 4, 256}, .per_head = per_head, .weight_offset = true, .in_place = in_place});
}

TEST_CASE("forward: the residual add, at widths that broke others", "[forward]") {
  const bool in_place = GENERATE(false, true);
  for (const std::int64_t hidden : {3584, 16384, 769}) {
    check_forward({.shape = {4, 1, hidden}, .residual = true, .in_place = in_place});
  }
}

TEST_CASE("forward: the residual and the output have dtypes of their own", "[forward]") {
  const Shape shape{5, 1, GENERATE(2056, 300)};
  check_forward({.shape = shape, .residual = true, .sum = DType::f32});
  check_forward({.dtype = DType::f32, .shape = shape, .out_dtype = DType::bf16});
  check_forward({.kind = Kind::layer,
                 .dtype = DType::f16,
                 .shape = shape,
                 .residual = true,
                 .sum = DType::f32,
                 .out_dtype = DType::f32,
                 .batch_invariant = shape.hidden == 300,
                 .out = {shape.hidden == 300 ? 3 : 0}});
}

TEST_CASE("forward: gates, with both rounding orders", "[forward]") {
  const lathe_gate gate = GENERATE(LATHE_GATE_SILU, LATHE_GATE_SIGMOID, LATHE_GATE_SILU_BEFORE);
  check_forward(
      {.shape = {6, 4, 128}, .gate = gate, .rounding = LATHE_ROUND_TWICE, .in = {0, 128}});
  check_forward({.dtype = DType::f32, .shape = {5, 1, 333}, .residual = true, .gate = gate});
  check_forward({.kind = Kind::layer, .dtype = DType::f64, .shape = {5, 1, 64}, .gate = gate});
}

TEST_CASE("forward: rounding twice is another result than rounding once", "[forward]") {
  ForwardRun once({.shape = {4, 1, 4096}});
  ForwardRun twice({.shape = {4, 1, 4096}, .rounding = LATHE_ROUND_TWICE});
  check_run(once);
  check_run(twice);
  const Values a = once.y.result(0);
  const Values b = twice.y.result(0);
  const int differing =
      std::inner_product(a.begin(), a.end(), b.begin(), 0, std::plus(), std::not_equal_to());
  CHECK(differing > 4096 / 5);
}

TEST_CASE("forward: several trailing axes, and more than two leading ones", "[forward]") {
  ForwardRun run({.kind = Kind::layer, .shape = {6, 1, 96}});
  const std::array<std::int64_t, 6> shape{2, 1, 3, 4, 3, 8};
  lathe_norm_args args = run.args();
  for (lathe_tensor* tensor : {&args.x, &args.out}) {
    *tensor = lathe_contiguous(tensor->data, LATHE_BF16, 6, shape.data());
  }
  for (lathe_tensor* tensor : {&args.weight, &args.bias}) {
    *tensor = lathe_contiguous(tensor->data, LATHE_BF16, 3, &shape[3]);
  }
  args.axes = 3;
  upload(run);
  require_ok(run.call(args));
  download(run);
  run.verify();
}

TEST_CASE("forward: a small spread around a large mean", "[forward]") {
  ForwardRun nearly_constant({.kind = Kind::layer, .dtype = DType::f32, .shape = {1, 1, 10240}});
  Values row(10240, 256);
  row[777] = 255;
  nearly_constant.x.set_row(0, row);
  check_run(nearly_constant);

  ForwardRun four({.kind = Kind::layer, .dtype = DType::f32, .shape = {1, 1, 4}});
  four.x.set_row(0, {40000, 40001, 40002, 40003});
  check_run(four);

  for (const DType dtype : {DType::f16, DType::f32}) {
    check_forward({.kind = Kind::layer, .dtype = dtype, .shape = {3, 1, 769}, .mean = 1000});
  }
}

TEST_CASE("forward: a row's tail leaves the next row alone", "[forward]") {
  check_forward({.dtype = DType::f16, .shape = {7, 1, 769}});
  check_forward({.dtype = DType::f16, .shape = {7, 1, 769}, .in_place = true});
}

TEST_CASE("forward: a NaN stays in its row, and zeros stay zeros", "[forward]") {
  const std::int64_t hidden = GENERATE(128, 769);
  ForwardRun run({.shape = {19, 1, hidden}});
  run.x.set_row(2, Values(hidden, 0));
  check_run(run);
  const Values before = run.y.result(0);
  run.x.set_row(1, Values(hidden, NAN));
  upload(run);
  require_ok(run.call(run.args()));
  download(run);
  CHECK(run.y.result(0) == before);
  CHECK(std::isnan(run.y.result(1).back()));
  CHECK(run.y.result(2) == Values(hidden, 0));
}

TEST_CASE("forward: with batch_invariant, a row's bits do not depend on its batch", "[forward]") {
  const Kind kind = GENERATE(Kind::rms, Kind::layer);
  for (const std::int64_t hidden : {128, 769, 8192}) {
    const NormCase alone{
        .kind = kind, .dtype = DType::f32, .shape = {1, 1, hidden}, .batch_invariant = true};
    ForwardRun first(alone);
    check_run(first);
    for (const std::int64_t rows : {2, 7, emulated() ? 70 : 3000}) {
      NormCase batch = alone;
      batch.shape.tokens = rows;
      batch.in.token_gap = rows == 7 ? 1 : 0;
      ForwardRun run(batch);
      run.weight.set_row(0, first.weight.given(0));
      run.bias.set_row(0, first.bias.given(0));
      run.x.set_row(rows - 1, first.x.given(0));
      check_run(run);
      CHECK(run.y.result(rows - 1) == first.y.result(0));
      CHECK(run.rstd.result(rows - 1) == first.rstd.result(0));
    }
  }
}
