// Data that the chunks cannot serve in fp16, and that prefill must therefore run again in fp32.
#include <cmath>
#include <functional>

#include "base/error.h"
#include "tests/device/delta_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;
using delta::RuleShape;

namespace {

void scale_rows(Array& array, int first, int end, double factor) {
  for (int row = first; row < end; ++row) {
    Values values = array.given(row);
    for (double& value : values) value *= factor;
    array.set_row(row, values);
  }
}

void set_rows(Array& array, int first, int end, const Values& values) {
  for (int row = first; row < end; ++row) array.set_row(row, values);
}

// Of the tokens from `first` on. Over all of them, the large ones before would hide any error.
double error_against_decode(RuleRun& run, int first, int end) {
  const auto outputs = [&] {
    run.out.download();
    Values all;
    for (int row = first; row < end; ++row) {
      for (const double value : run.out.result(row)) all.push_back(value);
    }
    return all;
  };
  const Values prefilled = outputs();
  run.upload();
  lathe_gated_delta_args args = run.args();
  args.config = nullptr;
  require_ok(lathe_gated_delta_decode(shared_context(), &args, nullptr));
  return relative_error(prefilled, outputs());
}

constexpr int kLength = 200;

struct Oddity {
  const char* name;
  std::function<void(RuleRun&)> apply;
};

// Each is for one sequence of kLength tokens and one head, without the L2 norm.
std::vector<Oddity> oddities() {
  const auto one_key = [](RuleRun& run, double beta) {
    Values key(run.given.shape.key_dim);
    key[0] = key[3] = key[9] = key[20] = 0.5;
    set_rows(run.k, 0, kLength, key);
    set_rows(run.g, 0, kLength, {0});
    set_rows(run.beta, 0, kLength, {beta});
  };
  return {
      {"a gate that grows", [](RuleRun& run) { set_rows(run.g, 0, kLength, {0.01}); }},
      {"beta near 2 on one key", [=](RuleRun& run) { one_key(run, 1.95); }},
      {"a tiny beta", [](RuleRun& run) { scale_rows(run.beta, 0, kLength, 1e-7); }},
      {"small keys", [](RuleRun& run) { scale_rows(run.k, 0, kLength, 1e-6); }},
      {"small queries", [](RuleRun& run) { scale_rows(run.q, 0, kLength, 1e-7); }},
      {"large queries", [](RuleRun& run) { scale_rows(run.q, 0, kLength, 1e5); }},
      {"long keys",
       [](RuleRun& run) {
         scale_rows(run.k, 0, kLength, 1e3);
         scale_rows(run.beta, 0, kLength, 1e-6);
       }},
      {"a large state that is forgotten within a chunk",
       [](RuleRun& run) {
         scale_rows(run.v, 0, 80, 1e9);
         run.g.set_row(80, {-HUGE_VAL});
       }},
      // With beta of 2, each write of the opposite value adds to the last.
      {"a state that outgrows v",
       [=](RuleRun& run) {
         one_key(run, 2);
         for (int t = 0; t < kLength; ++t)
           run.v.set_row(t, Values(run.given.shape.value_dim, t < 64 ? 0.4 : t % 2 == 0 ? 3 : -3));
       }},
  };
}

}  // namespace

TEST_CASE("prefill: odd data gives what decode gives", "[prefill]") {
  const std::vector<std::string> paths = prefill_paths();
  std::size_t turn = 0;
  for (const Oddity& oddity : oddities()) {
    // The emulator is slow, so there the paths take turns.
    for (std::size_t i = 0; i < (emulated() ? 1 : paths.size()); ++i) {
      RuleCase given = prefill(kUsual, {{kLength}, Axes::packed, States::final_only});
      given.l2norm = false;
      given.config = paths[turn++ % paths.size()];
      CAPTURE(oddity.name, given.config);
      RuleRun run(given);
      oddity.apply(run);
      run.run_and_check();
      CHECK(error_against_decode(run, 80, 128) < 0.005);
    }
  }
}

TEST_CASE("prefill: odd data, with every way to give states", "[prefill]") {
  for (const Sequencing& layout : state_layouts({70, 130, 1, 0, 64})) {
    RuleRun run(prefill(kSmall, layout));
    // The second head's gate grows, and the first head must not notice.
    for (int t = 0; t < run.sequences.total(); ++t) run.g.set_row(t, {run.g.given(t)[0], 0.02});
    run.run_and_check();
  }
}

TEST_CASE("prefill: odd data late in a sequence that has stored checkpoints", "[prefill]") {
  RuleCase given = prefill(kSmall, {{260}, Axes::packed, States::pool, 0, 6, {{2}}});
  given.checkpoint_interval = 64;
  given.checkpoint_starts = {0, 4};
  // The second list overwrites the state that the sequence starts from.
  given.checkpoint_indices = GENERATE(Values{}, Values{4, 2, 0, 1});
  RuleRun run(given);
  set_rows(run.g, 140, 260, {0.02, 0.02});
  run.run_and_check();
}

TEST_CASE("prefill: odd data in one segment of a sequence that is cut", "[prefill]") {
  constexpr int kLong = 1100;
  const auto [first, prepared] = GENERATE(table<int, int>({{10, 0}, {500, 1}, {kLong - 30, 0}}));
  RuleCase given = prefill({1, 1, 1, 40, 72, DType::bf16, DType::f32},
                           {{kLong, 70}, Axes::packed, States::in_place});
  given.decay = 1e-4;
  given.checkpoint_interval = 512;
  given.checkpoint_starts = {0, 2, 2};
  given.config = concat("split=1,groups=1,prepared=", prepared);
  RuleRun run(given);
  set_rows(run.g, first, first + 30, {0.05});
  run.run_and_check();
  CHECK(run.listed_segments() > 3);
}

TEST_CASE("prefill: a NaN spoils only the tokens from its own on", "[prefill]") {
  RuleRun run(prefill({1, 1, 1, 32, 48, DType::bf16, DType::f32}, {{150}}));
  for (Array* input : {&run.k, &run.v, &run.g, &run.beta}) {
    const Values before = input->given(100);
    input->set_row(100, Values(before.size(), NAN));
    run.upload();
    run.launch();
    CHECK(error_against_decode(run, 0, 100) < 0.005);
    run.launch();
    run.out.download();
    CHECK(std::isnan(run.out.result(100)[0]));
    input->set_row(100, before);
  }
}
