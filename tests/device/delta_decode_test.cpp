#include <cmath>

#include "tests/device/delta_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;
using delta::RuleShape;

TEST_CASE("decode: every way to give states", "[decode]") {
  for (const Sequencing& layout : state_layouts({3, 9, 1, 0, 4}))
    RuleRun({.sequencing = layout}).run_and_check();
  RuleRun({.sequencing = {{1, 1, 1}, Axes::single, States::pool, 0, 3, {{2}, {-1}, {0}}}})
      .run_and_check();
}

TEST_CASE("decode: a state for each draft", "[decode]") {
  for (const Sequencing& layout : draft_layouts()) RuleRun({.sequencing = layout}).run_and_check();
}

TEST_CASE("decode: sizes, head maps and dtypes", "[decode]") {
  const RuleShape shape = GENERATE(RuleShape{2, 2, 4, 128, 128, DType::bf16, DType::f32},
                                   RuleShape{1, 1, 3, 96, 192, DType::f16, DType::bf16},
                                   RuleShape{4, 2, 2, 64, 40, DType::f32, DType::f16},
                                   RuleShape{2, 2, 8, 256, 24, DType::bf16, DType::bf16},
                                   RuleShape{1, 1, 1, 512, 256, DType::f32, DType::f32},
                                   RuleShape{2, 1, 4, 37, 19, DType::bf16, DType::f16},
                                   RuleShape{1, 1, 2, 8, 9, DType::f16, DType::f32});
  RuleRun({.shape = shape, .sequencing = {{5, 2}}, .cyclic = GENERATE(false, true)})
      .run_and_check();
}

TEST_CASE("decode: gate forms and their dtypes", "[decode]") {
  RuleCase given{.sequencing = {{6, 2}},
                 .form = GENERATE(LATHE_GATES_LOG, LATHE_GATES_LINEAR, LATHE_GATES_RAW)};
  given.decay = GENERATE(0.001, 3);
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::none}) {
    const bool raw = given.form == LATHE_GATES_RAW;
    given.g = raw && dtype == DType::none ? DType::f32 : dtype;
    given.beta = dtype == DType::f16 ? DType::f32 : dtype;
    given.parameters = dtype == DType::f32 ? DType::bf16 : DType::f32;
    given.dt_bias = dtype != DType::f16;
    given.double_beta = raw && dtype == DType::bf16;
    given.l2norm = dtype != DType::f32;
    given.scale = dtype == DType::f16 ? 0.3 : 0;
    RuleRun(given).run_and_check();
  }
}

TEST_CASE("decode: extreme gates, and a key of zero", "[decode]") {
  for (const lathe_gate_form form : {LATHE_GATES_LOG, LATHE_GATES_RAW}) {
    RuleRun run({.sequencing = {{4}}, .form = form});
    run.g.set_row(
        1, form == LATHE_GATES_RAW ? Values{19, 25, 200, -200} : Values{-HUGE_VAL, -1e4, 0, -0.03});
    if (form == LATHE_GATES_RAW) run.beta.set_row(2, {200, -200, 0, 30});
    run.k.set_row(4, Values(32));
    run.run_and_check();
  }
}

TEST_CASE("decode: strided and misaligned views", "[decode]") {
  for (const Spacing spacing : {Spacing{8, 8, 16}, Spacing{1, 0, 0}, Spacing{0, 3, 1}}) {
    RuleRun({.sequencing = {{3, 3}, Axes::batch}, .spacing = spacing}).run_and_check();
  }
}

TEST_CASE("decode: every legal config", "[decode]") {
  RuleCase given{.shape = {1, 1, 2, 24, 20, DType::bf16, DType::f32}, .sequencing = {{10, 1}}};
  const std::vector<std::string> configs =
      legal_configs(problem_of("gated_delta_decode", given.shape));
  REQUIRE(configs.size() > 4);
  for (const std::string& config : configs) {
    given.config = config;
    RuleRun(given).run_and_check();
  }
}

TEST_CASE("decode: no drift over 4,096 steps", "[decode]") {
  RuleRun run({.shape = {1, 1, 1, 32, 16, DType::f32, DType::f32}, .sequencing = {{4096}}});
  // Nothing is written, so an error in alpha has all the steps to pile up.
  const bool writes = GENERATE(true, false);
  for (int t = 0; t < 4096; ++t) {
    run.g.set_row(t, {-1e-4 * (1 + std::sin(t))});
    if (!writes) run.beta.set_row(t, {0});
  }
  run.run_and_check();
}

TEST_CASE("decode: a sequence's bits do not depend on its batch", "[decode]") {
  const RuleShape shape{2, 2, 4, 128, 128, DType::bf16, GENERATE(DType::f32, DType::bf16)};
  RuleRun run({.shape = shape, .sequencing = {std::vector(80, 1), Axes::single}});
  run.upload();
  run.launch();
  run.check();
  const Values out = run.out.result(3);
  const Values state = run.sequences.destination.result(0);
  lathe_gated_delta_args args = run.args();
  for (lathe_tensor* tensor : {&args.q, &args.k, &args.v, &args.out, &args.g, &args.beta,
                               &args.initial_state, &args.final_state}) {
    tensor->shape[0] = 1;
  }
  run.upload();
  require_ok(lathe_gated_delta_decode(shared_context(), &args, nullptr));
  run.out.download();
  run.sequences.destination.download();
  const bool same = out == run.out.result(3) && state == run.sequences.destination.result(0);
  CHECK(same);
}

TEST_CASE("decode: a captured graph replays with other indices", "[decode]") {
  const Sequencing layout{{1, 1, 1}, Axes::single, States::pool, 0, 6, {{4}, {-1}, {1}}};
  RuleRun run({.sequencing = layout});
  const lathe_gated_delta_args args = run.args();
  const Indices others(DType::i32, Values{0, 2, 3});
  lathe_gated_delta_args captured = args;
  captured.indices = others.view();
  const Stream stream;
  CUgraphExec graph = stream.capture(
      [&] { require_ok(lathe_gated_delta_decode(shared_context(), &captured, stream)); });
  jit::check(jit::driver().copy_on_device(reinterpret_cast<CUdeviceptr>(captured.indices.data),
                                          reinterpret_cast<CUdeviceptr>(args.indices.data), 20),
             "copy");
  run.upload();
  jit::check(jit::driver().launch_graph(graph, stream), "replay");
  stream.synchronize();
  run.check();
}

TEST_CASE("decode: checkpoints", "[decode]") {
  RuleRun({.sequencing = {{130, 64}}, .checkpoint_interval = 64, .checkpoint_starts = {0, 2, 3}})
      .run_and_check();
}

TEST_CASE("decode: q and k, v and the output each have a dtype", "[decode]") {
  using enum DType;
  for (const auto& [v, keys, out] :
       {std::array{bf16, f32, bf16}, {f16, f16, f32}, {f32, bf16, f16}})
    RuleRun({.shape = {2, 2, 4, 32, 48, v, f32, keys, out}, .sequencing = {{3, 1, 7}}})
        .run_and_check();
}
