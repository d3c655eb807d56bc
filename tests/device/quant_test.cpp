#include <functional>

#include "ops/core/quantised.h"
#include "tests/device/mhc_cases.h"
#include "tests/device/norm_cases.h"
#include "tests/device/quant_cases.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;
using Catch::Matchers::Contains;

namespace {

struct NormWithCodes {
  NormWithCodes(const NormCase& given, const QuantCase& format)
      : run(given),
        codes(format, given.shape.tokens, given.shape.heads * given.shape.hidden),
        text(given.text() + "; " + format.text()) {}

  lathe_norm_args args() const {
    lathe_norm_args all = run.args();
    codes.give(all);
    // A run always has an axis of heads.
    all.quant_axes = 2;
    return all;
  }

  std::string outcome(const lathe_norm_args& with) {
    upload(run);
    codes.upload();
    require_ok(run.call(with));
    download(run);
    return codes.download();
  }

  // Also without the 16-bit output, and under the emulator in the other order.
  void check(bool is_ordinary = true) {
    INFO(text);
    lathe_norm_args with = args();
    const std::string bytes = outcome(with);
    if (is_ordinary) run.verify();
    codes.check(run.output());
    with.out = {};
    set_reverse(true);
    CHECK((outcome(with) == bytes));
    set_reverse(false);
    CHECK(run.y.unchanged());
  }

  ForwardRun run;
  QuantRun codes;
  std::string text;
};

Json keys_of(const QuantCase& format) {
  return {{"quant", ops::kQuantNames.at(static_cast<int>(format.settings.config.quant))},
          {"quant_group", format.settings.config.group}};
}

void check_mhc(MhcRun& run, const QuantCase& format) {
  INFO(format.text() << "; " << run.given.tokens << " tokens; " << run.config);
  QuantRun codes(format, run.given.tokens, run.given.shape.hidden);
  const auto outcome = [&](bool has_out) {
    lathe_mhc_args args = run.args([&](lathe_mhc_args& plain) { codes.give(plain); });
    if (!has_out) args.out = {};
    run.upload();
    codes.upload();
    require_ok(run.launch(args));
    run.download();
    return codes.download();
  };
  const std::string bytes = outcome(true);
  run.check();
  codes.check(run.out);
  set_reverse(true);
  CHECK((outcome(false) == bytes));
  set_reverse(false);
  CHECK(run.out.unchanged());
}

}  // namespace

TEST_CASE("quant: every format and layout, with its padding", "[quant]") {
  // Five groups of 128 do not fill their fours.
  for (const QuantCase& format : quant_cases()) {
    for (const int tokens : {1, 3, 128, 129})
      NormWithCodes({.shape = {tokens, 1, 640}, .residual = true}, format).check();
  }
}

TEST_CASE("quant: beside every option of the norms", "[quant]") {
  const std::vector<NormCase> norms{
      {.kind = Kind::layer, .dtype = DType::f16, .shape = {5, 1, 1152}, .weight = DType::f32},
      {.shape = {3, 1, 256}, .weight_offset = true, .residual = true, .sum = DType::f32},
      {.shape = {7, 1, 128}, .gate = LATHE_GATE_SILU_BEFORE, .rounding = LATHE_ROUND_TWICE},
      {.shape = {4, 1, 384}, .weight = DType::none, .in = {1, 0, 3}, .out = {3, 0, 1}},
      {.shape = {2, 1, 2176}, .residual = true, .in_place = true, .batch_invariant = true}};
  const std::vector<QuantCase> formats = quant_cases(true);
  for (std::size_t i = 0; i < norms.size(); ++i) {
    for (std::size_t j = 0; j < formats.size(); ++j) {
      if (!emulated() || (i + j) % 3 == 0) NormWithCodes(norms[i], formats[j]).check();
    }
  }
}

TEST_CASE("quant: a gated norm's heads make one row", "[quant]") {
  for (const QuantCase& format : quant_cases(true)) {
    NormWithCodes({.shape = {5, 3, 128}, .gate = LATHE_GATE_SILU, .in = {0, 8, 16}}, format)
        .check();
  }
  // A head that is one group may have fewer lanes than other groups.
  NormWithCodes({.shape = {5, 3, 128},
                 .gate = LATHE_GATE_SILU,
                 .config = "threads=4,items=4,cluster=1,rows=8,early=0"},
                quant_cases(true)[2])
      .check();
  const QuantCase per_token = quant_cases(true)[1];
  for (const Shape shape :
       {Shape{2, 48, 128}, Shape{3, 5, 24}, Shape{2, 30, 192}, Shape{2, 2, 8192}})
    NormWithCodes({.shape = shape, .per_head = true, .gate = LATHE_GATE_SIGMOID}, per_token)
        .check();
}

TEST_CASE("quant: in lanes, blocks, clusters and tiles", "[quant]") {
  std::vector<std::string> configs{"threads=16,items=8,cluster=1,rows=4,early=0",
                                   "threads=96,items=2,cluster=1,rows=2,early=1",
                                   "threads=32,items=2,cluster=1,rows=1,early=1"};
  if (current_device().architecture->max_cluster > 1)
    configs.emplace_back("threads=32,items=1,cluster=2,rows=1,early=0");
  for (const std::string& config : configs) {
    for (const std::size_t format : {1, 2}) {
      NormWithCodes({.kind = format == 1 ? Kind::layer : Kind::rms,
                     .shape = {5, 1, 896},
                     .residual = true,
                     .in_place = true,
                     .config = config},
                    quant_cases(true)[format])
          .check();
    }
  }
}

TEST_CASE("quant: every legal config of a norm", "[quant]") {
  if (skip_without_gpu("quant: every legal config of a norm")) return;
  for (const std::size_t format : {1, 2}) {
    for (const Shape shape : {Shape{131, 1, 7168}, Shape{9, 32, 128}}) {
      NormCase given{.shape = shape, .gate = LATHE_GATE_SILU};
      Json problem = given.problem(false);
      problem.update(keys_of(quant_cases(true)[format]));
      problem["quant_heads"] = shape.heads;
      for (const std::string& config : compiled_configs(problem)) {
        given.config = config;
        NormWithCodes(given, quant_cases(true)[format]).check();
      }
    }
  }
}

// With no eps and a row of ones, the result is the weight.
TEST_CASE("quant: every 16-bit number, zeros, NaN and infinities", "[quant]") {
  constexpr int kCount = 1 << 16;
  constexpr int kHeads = 64;
  constexpr int kHidden = 2 * kCount / kHeads;
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  std::vector<std::uint16_t> bits(2 * kCount);
  for (int i = 0; i < kCount; ++i) {
    bits[i] = static_cast<std::uint16_t>(i);
    // Neighbours of all sizes below a maximum, which gives ties.
    bits[kCount + i] = static_cast<std::uint16_t>((i / 128 * 61 + i % 128 * 29 % 1500) | i << 15);
  }
  std::fill_n(bits.begin() + kCount, kHidden, 0);
  for (const QuantCase& format : quant_cases(emulated())) {
    INFO(format.text() << " from " << name_of(dtype));
    ForwardRun run({.dtype = dtype, .shape = {1, kHeads, kHidden}, .per_head = true, .eps = 0});
    for (int head = 0; head < kHeads; ++head) {
      Values weight(kHidden);
      for (int i = 0; i < kHidden; ++i)
        weight[i] = read_element(dtype, bits.data(), head * kHidden + i);
      run.weight.set_row(head, weight);
      run.x.set_row(head, Values(kHidden, 1));
    }
    QuantRun codes(format, kHeads, kHidden);
    lathe_norm_args args = run.args();
    codes.give(args);
    for (lathe_tensor* view : {&args.x, &args.out})
      *view = lathe_matrix(view->data, static_cast<lathe_dtype>(dtype), kHeads, kHidden);
    upload(run);
    codes.upload();
    require_ok(run.call(args));
    download(run);
    codes.download();
    REQUIRE(run.y.result(3) == run.weight.given(3));
    codes.check(run.y);
  }
}

TEST_CASE("quant: mHC, on each path", "[quant]") {
  // With 2 splits a group lies in one block, with 3 in two, and with 12 in four.
  std::vector<std::string> configs{"single=1,fma=0,splits=1", "single=0,fma=1,splits=3,words=1"};
  const jit::Architecture& card = *current_device().architecture;
  if (card.max_shared_bytes < (128 << 10)) configs.erase(configs.begin());
  for (const int splits : {4, 12}) {
    if (splits <= card.max_cluster) configs.push_back(concat("single=1,fma=0,splits=", splits));
  }
  for (const QuantCase& format : quant_cases(emulated())) {
    const Quant quant = format.settings.config.quant;
    const bool spans_warps = quant == Quant::fp8_token || quant == Quant::fp8_group;
    const mhc::Kind kind = spans_warps             ? mhc::Kind::fused
                           : quant == Quant::nvfp4 ? mhc::Kind::head
                                                   : mhc::Kind::pre;
    for (std::size_t i = 0; i < configs.size() && (spans_warps || !emulated() || i < 2); ++i) {
      for (const int tokens : {1, 43}) {
        MhcRun run({.shape = {kind, 384, 4, DType::bf16}, .tokens = tokens, .norm = tokens > 1});
        run.config = configs[i] + ",tile=32";
        check_mhc(run, format);
      }
    }
  }
}

TEST_CASE("quant: mHC at real widths", "[quant]") {
  const std::vector<QuantCase> formats = quant_cases(true);
  // A token's scale then spans two blocks of the second launch.
  MhcRun wide({.shape = {mhc::Kind::head, 2048, 2, DType::f16}, .tokens = 3});
  wide.config = "single=0,fma=1,splits=8,words=1";
  check_mhc(wide, formats[3]);
  if (skip_without_gpu("quant: mHC at 4096 and 7168")) return;
  for (const int hidden : {4096, 7168}) {
    for (const int tokens : {1, 70, 1100}) {
      MhcRun run({.shape = {mhc::Kind::fused, hidden, 4, DType::bf16}, .tokens = tokens});
      for (const std::size_t format : {1, 2, 5}) check_mhc(run, formats[format]);
    }
  }
}

TEST_CASE("quant: bad arguments are refused, and nothing is written", "[quant]") {
  using Args = lathe_norm_args;
  NormWithCodes call({.shape = {3, 1, 640}, .residual = true}, quant_cases(true)[2]);
  const auto refused = [&](const char* message, const std::function<void(Args&)>& spoil) {
    Args args = call.args();
    spoil(args);
    upload(call.run);
    call.codes.upload();
    CHECK(call.run.call(args) == LATHE_ERROR_INVALID_ARGUMENT);
    CHECK_THAT(lathe_last_error(), Contains(message));
    download(call.run);
    CHECK((call.codes.is_untouched() && call.run.y.unchanged() && call.run.sum.unchanged()));
  };
  refused("width must be a multiple of 128, got 576", [](Args& a) {
    for (lathe_tensor* row : {&a.x, &a.out, &a.residual, &a.residual_out, &a.weight})
      *row = lathe_columns(*row, 0, 576);
  });
  refused("quant_group must be 32, 64 or 128", [](Args& a) { a.quant_group = 40; });
  refused("quant_group 128 does not go with quant mxfp8",
          [](Args& a) { a.quant = LATHE_QUANT_MXFP8; });
  refused("scales must have the shape [4, 5]", [](Args& a) { --a.scales.shape[1]; });
  refused("scales must have the shape [3, 5]", [](Args& a) { a.scales.shape[0] = 2; });
  refused("scales must have the shape [3, 5]", [](Args& a) { a.scale_layout = LATHE_SCALES_ROWS; });
  refused("scales must have the dtype fp32", [](Args& a) { a.scales.dtype = LATHE_UINT8; });
  refused("scales is required", [](Args& a) { a.scales = {}; });
  refused("scales is an output, but its strides", [](Args& a) { a.scales.strides[1] = 1; });
  refused("needs power_of_two", [](Args& a) { a.scale_layout = LATHE_SCALES_PACKED; });
  refused("codes must have the dtype e4m3", [](Args& a) { a.codes.dtype = LATHE_INT8; });
  refused("codes must have the shape [3, 640]", [](Args& a) { a.codes.shape[1] = 320; });
  refused("multiples of 8 bytes", [](Args& a) { a.codes.strides[0] -= 4; });
  refused("codes overlaps x", [](Args& a) { a.codes.data = a.x.data; });
  refused("given_scale does not go with", [](Args& a) { a.given_scale = a.rstd; });
  refused("max_ceiling does not go with", [](Args& a) { a.max_ceiling = a.rstd; });
  refused("max_floor must be from", [](Args& a) { a.max_floor = -1; });
  refused("quant_axes must count", [](Args& a) { a.quant_axes = 3; });
  refused("both be in fp16", [](Args& a) { a.out.dtype = LATHE_FP16; });
  refused("codes does not go with quant none",
          [](Args& a) { a.quant_axes = a.quant = a.quant_group = 0; });
  refused("given_scale is required", [](Args& a) {
    a.quant = LATHE_QUANT_FP8_TENSOR;
    a.quant_group = a.scale_layout = 0;
    a.scales = {};
  });
}
