#include "tests/device/delta_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;
using conv::ConvShape;

TEST_CASE("conv: every way to give states", "[conv]") {
  const bool channels_last = GENERATE(false, true);
  for (const std::vector<int>& lengths : {std::vector{37, 2, 20, 0, 1}, {1, 4, 3, 50, 16}}) {
    for (const Sequencing& layout : state_layouts(lengths)) {
      ConvRun({.sequencing = layout, .channels_last = channels_last}).run_and_check();
    }
  }
}

TEST_CASE("conv: drafts, in slots of their own and in one long window", "[conv]") {
  for (const Sequencing& layout : draft_layouts()) ConvRun({.sequencing = layout}).run_and_check();
  const Sequencing rolling{{3, 1, 5, 0, 2},           Axes::packed, States::pool,    1,  6,
                           {{1}, {3}, {2}, {4}, {0}}, {},           {3, 1, 2, 2, 1}, {}, 1};
  ConvRun({.sequencing = rolling, .columns = 5, .channels_last = GENERATE(false, true)})
      .run_and_check();
}

TEST_CASE("conv: widths, dtypes and alignments", "[conv]") {
  const ConvShape shape =
      GENERATE(ConvShape{1032, 2, DType::f16, DType::f32, DType::none, DType::f32, 1},
               ConvShape{64, 3, DType::bf16, DType::bf16, DType::f32, DType::bf16, 0},
               ConvShape{520, 4, DType::f32, DType::f16, DType::f16, DType::bf16, 1},
               ConvShape{131, 3, DType::bf16, DType::bf16, DType::bf16, DType::f16, 1},
               ConvShape{136, 5, DType::bf16, DType::bf16, DType::none, DType::bf16, 1},
               ConvShape{72, 8, DType::f32, DType::f16, DType::f32, DType::f32, 0});
  for (const Spacing spacing : {Spacing{0, 0, 24}, Spacing{1, 0, 0}}) {
    ConvRun({.shape = shape,
             .sequencing = {{35, 1, 2}, Axes::packed, States::in_place},
             .spacing = spacing})
        .run_and_check();
  }
}

TEST_CASE("conv: channels first, at any length and alignment", "[conv]") {
  const ConvShape shape =
      GENERATE(ConvShape{45, 4, DType::bf16, DType::bf16, DType::f32, DType::bf16, 1, 1},
               ConvShape{8, 8, DType::f32, DType::f32, DType::none, DType::f32, 0, 1});
  for (const Sequencing& layout : state_layouts({37, 2, 200, 0, 1}))
    ConvRun({.shape = shape, .sequencing = layout}).run_and_check();
  for (const Sequencing& layout : draft_layouts())
    ConvRun({.shape = shape, .sequencing = layout}).run_and_check();
  for (const int length : {2, 8, 9, 64, 301}) {
    for (const Spacing out : {Spacing{3, 0, 0}, Spacing{0, 0, 5}}) {
      ConvRun({.shape = shape,
               .sequencing = {{length, length, length}, Axes::batch},
               .spacing = {3, 0, 0},
               .out_spacing = out})
          .run_and_check();
    }
  }
}

TEST_CASE("conv: many short sequences", "[conv]") {
  Sequencing layout{{}};
  for (int n = 0; n < 1000; ++n) layout.lengths.push_back(n * n % 7);
  ConvRun({.sequencing = layout}).run_and_check();
}

TEST_CASE("conv: every legal config gives the same bits", "[conv]") {
  ConvCase given{.sequencing = {{70, 2, 9}}};
  const std::vector<std::string> configs =
      legal_configs({{"op", "causal_conv1d"}, {"channels", 72}, {"dtype", "bf16"}, {"length", 64}});
  REQUIRE(configs.size() > 4);
  std::string bits;
  for (const std::string& config : configs) {
    given.config = config;
    ConvRun run(given);
    run.run_and_check();
    const bool same = bits.empty() || bits == run.out.result_bytes();
    CHECK(same);
    bits = run.out.result_bytes();
  }
}

TEST_CASE("conv: one token in place", "[conv]") {
  ConvRun run({.sequencing = {{1, 1, 1}, Axes::single, States::pool, 0, 3, {{2}, {0}, {1}}}});
  for (int t = 0; t < 3; ++t) run.out.set_row(t, run.x.given(t));
  run.upload();
  lathe_causal_conv1d_args args = run.args();
  args.x = args.out;
  require_ok(lathe_causal_conv1d(shared_context(), &args, nullptr));
  run.check();
}
