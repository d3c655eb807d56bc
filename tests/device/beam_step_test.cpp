#include <cmath>

#include "tests/device/beam_cases.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;
using beam::Bias;
using beam::Stopping;

namespace {

const std::vector<int> kEnds{7, 300, 1499};

// Makes the end ids about as likely as the best other tokens.
void favour_ends(Values& row, int /*request*/, int /*beam*/, int /*step*/) {
  for (const int end : kEnds) row.at(end) = 8 + row[end] / 2;
}

void run_all(const BeamCase& given, const SearchOptions& options) {
  BeamRun run(given);
  for (int slot = 0; slot < given.slots; ++slot) run.reset(slot, options);
  run.run_to_the_end();
}

}  // namespace

TEST_CASE("beam: each way to stop, with each request's own options", "[beam]") {
  const bool pooled = GENERATE(true, false);
  const double diversity = GENERATE(0.0, 0.25);
  BeamRun run({.logits = {.shape = favour_ends}, .index = pooled ? DType::i32 : DType::i64});
  int early = 0;
  for (const double penalty : {1.0, 0.0, 2.5, -0.75}) {
    for (int slot = 0; slot < 3; ++slot) {
      run.reset(slot,
                {0,
                 12 - slot,
                 {kEnds.begin() + slot % 2, kEnds.end()},
                 penalty,
                 static_cast<Stopping>(slot),
                 diversity,
                 pooled},
                2 * slot);
    }
    run.run_to_the_end();
    for (int slot = 0; slot < 3; ++slot) early += run.search(slot).steps < 12 - slot ? 1 : 0;
  }
  CHECK(early > 0);
}

TEST_CASE("beam: widths, dtypes, biases and rows of any alignment", "[beam]") {
  const auto [beams, vocabulary, dtype, bias] =
      GENERATE(table<int, int, DType, Bias>({{1, 1501, DType::f16, Bias::before},
                                             {9, 9001, DType::bf16, Bias::after},
                                             {33, 1500, DType::f32, Bias::none},
                                             {256, 1503, DType::f32, Bias::after},
                                             {257, 1503, DType::bf16, Bias::none},
                                             {1024, 1503, DType::f32, Bias::none}}));
  if (beams > 512 && current_device().architecture->max_shared_bytes < (128 << 10)) {
    report_skip("beam: 1,024 beams", "needs more shared memory");
    return;
  }
  const BeamCase given{.logits = {vocabulary, dtype, bias, {3, 2, 5}, "", favour_ends},
                       .beams = beams,
                       .max_length = 3,
                       .slots = 2,
                       .requests = 2};
  run_all(given, {.ends = kEnds, .diversity_rate = beams == 9 ? 0.5 : 0});
  run_all(given, {.ends = kEnds, .pooled = false});
}

TEST_CASE("beam: real vocabularies, with every legal config", "[beam]") {
  if (skip_without_gpu("beam: real vocabularies")) return;
  const auto [beams, vocabulary] =
      GENERATE(table<int, int>({{4, 50257}, {16, 151936}, {128, 32000}}));
  const Json problem{
      {"op", "beam_step"}, {"vocabulary", vocabulary}, {"beams", beams}, {"dtype", "fp16"}};
  for (const std::string& config : legal_configs(problem)) {
    run_all({{vocabulary, DType::f16, Bias::none, {}, config, favour_ends}, beams, 2, 1, 1},
            {.ends = kEnds});
    if (beams != 4) break;
  }
}

TEST_CASE("beam: rows that break other libraries", "[beam]") {
  using Shape = std::function<void(Values&, int, int, int)>;
  const auto fill = [](Values& row, int first, int end, double value) {
    std::fill(row.begin() + first, row.begin() + end, value);
  };
  const auto [name, shape] = GENERATE_COPY(table<std::string, Shape>(
      {{"a part that is all -inf", [=](Values& row, int, int, int) { fill(row, 200, 1300, -HUGE_VAL); }},
       {"a part that is fp32's lowest", [=](Values& row, int, int, int) { fill(row, 0, 1300, -3.4e38); }},
       {"rows that are all -inf",
        [=](Values& row, int request, int beam, int step) {
          if (beam == 1 || step == request) fill(row, 0, 1500, -HUGE_VAL);
        }},
       {"a NaN or +inf",
        [](Values& row, int request, int beam, int step) {
          if (beam == request && step > 0) row[600] = step % 2 == 0 ? NAN : HUGE_VAL;
        }},
       {"fewer finite tokens than beams",
        [=](Values& row, int request, int, int) { fill(row, 1 + request, 1500 - request % 2, -HUGE_VAL); }},
       {"constant rows", [=](Values& row, int, int, int) { fill(row, 0, 1500, 2); }},
       {"ascending rows",
        [](Values& row, int, int beam, int step) {
          for (int i = 0; i < 1500; ++i) row[i] = i * 0.01 * std::sqrt(2 + beam + 5 * step);
        }},
       {"large logits", [](Values& row, int, int, int) { for (double& x : row) x += 3e4; }},
       {"the best tokens beside an end id",
        [](Values& row, int, int, int) { for (int i = 296; i < 305; ++i) row[i] += 20; }},
       {"all end ids on top",
        [](Values& row, int, int, int step) { for (const int end : kEnds) row[end] += 15 * step; }},
       {"an end id between K and 2K", [](Values& row, int, int, int) {
          for (int i = 0; i < 5; ++i) row[1000 + i] = 30 + row[i] / 100;
          row[7] = 29;
        }}}));
  CAPTURE(name);
  for (const bool pooled : {true, false}) {
    run_all({.logits = {.shape = shape}, .max_length = 4},
            {.ends = kEnds, .length_penalty = pooled ? 0.5 : 1, .pooled = pooled});
  }
}

TEST_CASE("beam: more end candidates than can be ranked at once", "[beam]") {
  SearchOptions options;
  for (int i = 0; i < 16; ++i) options.ends.push_back(90 * i);
  const auto on_top = [](Values& row, int, int, int step) {
    for (int i = 0; i < 16 && step > 0; ++i) row[std::size_t{90} * i] += 30;
  };
  run_all({.logits = {.shape = on_top}, .beams = 33, .max_length = 3, .slots = 1, .requests = 1},
          options);
}

TEST_CASE("beam: sums stay fp32 over hundreds of fp16 steps", "[beam]") {
  run_all({{1501, DType::f16, Bias::before}, 1, 300, 1, 1}, {.max_steps = 300});
  // Wider than one pass over the indirection table.
  run_all({{1500, DType::f32, Bias::none, {}, "threads=32"}, 4, 80, 1, 1}, {.max_steps = 80});
}

TEST_CASE("beam: requests join, stop and leave, beside slots that are out of range", "[beam]") {
  BeamRun run({.logits = {.shape = favour_ends}, .slots = 4});
  run.clears_table = GENERATE(false, true);
  run.reset(3, {.max_steps = 1000, .ends = {7, 7, -5, 1500, 1 << 30}});
  run.reset(4, {});
  run.reset(-1, {});
  run.step({3, 4, -1});
  run.reset(0, {.max_steps = -3});
  run.reset(1, {.ends = kEnds});
  run.step({1, 0, 3});
  run.step({2, 3, 1}, false, {0, 1, 0});
  CHECK(run.search(3).done);
  run.check_results({0, 1, 2, 3, 4, -1});
  run.reset(3, {.ends = kEnds, .pooled = false});
  for (int i = 0; i < 8; ++i) run.step({3, 1, 0});
  run.check_results({3, 1});
}

TEST_CASE("beam: one graph serves every step", "[beam]") {
  BeamRun run({.logits = {.shape = favour_ends}});
  const Stream stream;
  CUgraphExec graph = nullptr;
  run.launch = [&](const lathe_beam_step_args& args) {
    if (graph == nullptr)
      graph = stream.capture([&] { require_ok(lathe_beam_step(shared_context(), &args, stream)); });
    jit::check(jit::driver().launch_graph(graph, stream), "replay");
    stream.synchronize();
  };
  for (int slot = 0; slot < 3; ++slot) run.reset(slot, {.ends = kEnds});
  for (int i = 0; i < 8; ++i) run.step({0, 1, 2});
  run.check_results({0, 1, 2});
}

TEST_CASE("beam: bad arguments are named, and nothing is written", "[beam]") {
  BeamRun run({});
  run.reset(0, {});
  run.step({0, 1, 2});
  const std::string before = run.state.result_bytes();
  const lathe_beam_step_args good = run.step_args();
  const auto refuses = [&](const char* message,
                           const std::function<void(lathe_beam_step_args&)>& spoil) {
    lathe_beam_step_args args = good;
    spoil(args);
    CHECK(lathe_beam_step(shared_context(), &args, nullptr) == LATHE_ERROR_INVALID_ARGUMENT);
    CHECK_CONTAINS(lathe_last_error(), message);
  };
  refuses("beams must be from 1 to 1024, got 1025", [](auto& a) { a.beams = 1025; });
  refuses("max_length must be from 1 to 1048576, got 0", [](auto& a) { a.max_length = 0; });
  refuses("state must have 784 bytes in each slot", [](auto& a) { a.max_length = 13; });
  refuses("state is required", [](auto& a) { a.state = {}; });
  refuses("state must have strides that are multiples of 16",
          [](auto& a) { a.state.strides[0] += 1; });
  refuses("logits must have 1 or 4 rows", [](auto& a) { a.logits.shape[1] = 2; });
  refuses("logits must have the stride 1", [](auto& a) { a.logits.strides[2] = 2; });
  refuses("vocabulary's size must be from 1 to 16777216",
          [](auto& a) { a.logits.shape[2] = 1 << 25; });
  refuses("there are 3 requests, for 2 slots", [](auto& a) {
    a.slots = {};
    a.state.shape[0] = 2;
  });
  refuses("tokens must have the shape [3, 4]", [](auto& a) { a.tokens.shape[1] = 3; });
  refuses("parents overlaps tokens", [](auto& a) { a.parents = a.tokens; });
  refuses("bias must have the shape [1500]",
          [](auto& a) { a.bias = lathe_vector(a.logits.data, LATHE_FP32, 9); });
  refuses("bias_place must be", [](auto& a) { a.bias_place = 2; });
  refuses("bias_place needs bias", [](auto& a) { a.bias_place = LATHE_BIAS_AFTER_SOFTMAX; });
  refuses("indirection must have the shape [3, 4, 15]",
          [](auto& a) { a.indirection.shape[0] = 2; });
  refuses("workspace must have", [](auto& a) { a.workspace_bytes -= 1; });
  refuses("threads must be", [](auto& a) { a.config = "threads=0"; });

  lathe_beam_reset_args reset{};
  reset.struct_size = sizeof(reset);
  reset.state = good.state;
  reset.beams = good.beams;
  reset.max_length = good.max_length;
  reset.end_ids = lathe_matrix(good.logits.data, LATHE_INT32, 3, 17);
  CHECK(lathe_beam_reset(shared_context(), &reset, nullptr) == LATHE_ERROR_INVALID_ARGUMENT);
  CHECK_CONTAINS(lathe_last_error(), "up to 16 end ids, got 17");
  run.state.download();
  const bool unchanged = run.state.result_bytes() == before;
  CHECK(unchanged);
}

TEST_CASE("beam: after prepare, a step loads no kernel", "[beam]") {
  const Context context;
  BeamRun run({});
  const lathe_beam_step_args described = run.step_args();
  require_ok(lathe_beam_step_prepare(context, &described, 0, nullptr));
  const lathe_counters prepared = context.counters();
  run.launch = [&](const lathe_beam_step_args& args) {
    require_ok(lathe_beam_step(context, &args, nullptr));
  };
  run.reset(0, {});
  run.step({0, 1, 2});
  const lathe_counters served = context.counters();
  CHECK(served.memory_hits > prepared.memory_hits);
  CHECK(served.disk_hits + served.compiles == prepared.disk_hits + prepared.compiles);
}
