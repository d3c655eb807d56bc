#include <cmath>

#include "base/error.h"
#include "tests/device/delta_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;
using delta::RuleShape;

namespace {

// Pieces of work, each of 64 rows of a state, that no architecture would run all at once.
constexpr int kEnoughToQueue = 200;

void set_lengths(RuleRun& run, const Values& starts) {
  for (std::size_t i = 0; i < starts.size(); ++i)
    run.sequences.cu_seqlens.array.set_row(static_cast<std::int64_t>(i), {starts[i]});
  run.sequences.cu_seqlens.array.upload();
}

std::vector<Values> final_states(RuleRun& run) {
  run.sequences.destination.download();
  std::vector<Values> states(run.sequences.count());
  for (int n = 0; n < run.sequences.count(); ++n) states[n] = run.sequences.destination.result(n);
  return states;
}

}  // namespace

TEST_CASE("prefill: every way to give states", "[prefill]") {
  for (const Sequencing& layout : state_layouts({70, 130, 1, 0, 64})) {
    RuleCase given = prefill(kSmall, layout);
    for (const char* config : {"prepared=0", "prepared=1"}) {
      given.config = config;
      RuleRun(given).run_and_check();
    }
  }
  RuleRun(prefill(kSmall, {{0, 0}})).run_and_check();
}

TEST_CASE("prefill: lengths around a chunk's edges", "[prefill]") {
  for (const std::string& config : prefill_paths()) {
    RuleCase given = prefill(kUsual, {{1, 63, 64, 65, 111, 192}});
    given.config = config;
    given.l2norm = config.find("prepared=1") != std::string::npos;
    RuleRun(given).run_and_check();
  }
}

TEST_CASE("prefill: sizes, head maps and dtypes", "[prefill]") {
  const RuleShape shape = GENERATE(RuleShape{2, 2, 4, 64, 64, DType::f16, DType::bf16},
                                   RuleShape{4, 2, 2, 40, 24, DType::bf16, DType::f16},
                                   RuleShape{1, 1, 1, 96, 192, DType::bf16, DType::f32},
                                   RuleShape{1, 1, 1, 256, 256, DType::bf16, DType::f32},
                                   RuleShape{1, 1, 1, 192, 64, DType::f16, DType::f32},
                                   // These two go to the recurrent kernel.
                                   RuleShape{1, 1, 2, 32, 16, DType::f32, DType::f32},
                                   RuleShape{1, 1, 2, 36, 20, DType::bf16, DType::f32});
  RuleCase given = prefill(shape, {{150, 7}});
  given.l2norm = given.cyclic = GENERATE(false, true);
  if (given.cyclic) given.spacing = {8, 8, 16};
  if (given.cyclic && shape.value_dim == 192 && current_device().architecture->has_warp_groups())
    given.config = "groups=2,prepared=0";
  RuleRun(given).run_and_check();
}

TEST_CASE("prefill: a batch of whole chunks, and q repeated by a stride of 0", "[prefill]") {
  RuleRun run(prefill(kUsual, {{128, 128}, Axes::batch}));
  for (int t = 128; t < 256; ++t) run.q.set_row(t, run.q.given(t - 128));
  run.run_and_check();
  run.upload();
  lathe_gated_delta_args args = run.args();
  args.q.strides[0] = 0;
  require_ok(lathe_gated_delta_prefill(shared_context(), &args, nullptr));
  run.check();
}

TEST_CASE("prefill: gate forms", "[prefill]") {
  RuleCase given = prefill(kSmall, {{100}});
  given.form = GENERATE(LATHE_GATES_LOG, LATHE_GATES_LINEAR, LATHE_GATES_RAW);
  for (const DType dtype : {DType::f32, DType::bf16, DType::none}) {
    const bool raw = given.form == LATHE_GATES_RAW;
    given.g = raw && dtype == DType::none ? DType::f16 : dtype;
    given.beta = dtype;
    given.double_beta = raw && dtype == DType::bf16;
    given.decay = dtype == DType::f32 ? 3 : 0.005;
    given.scale = dtype == DType::f32 ? 0.3 : 0;
    RuleRun(given).run_and_check();
  }
}

TEST_CASE("prefill: raw gates, in blocks that go from head to head", "[prefill]") {
  // Far more heads than SMs, and of many lengths, so that no block keeps to one.
  Sequencing layout{{}, Axes::packed};
  for (int n = 0; n < (emulated() ? 16 : 200); ++n) layout.lengths.push_back(5 + n * 37 % 100);
  layout.lengths.insert(layout.lengths.end(), kEnoughToQueue / 4, 0);
  RuleCase given = prefill({1, 1, 2, 40, 72, DType::bf16, DType::f32}, layout);
  given.form = LATHE_GATES_RAW;
  given.config = concat("groups=1,split=0,prepared=", GENERATE(0, 1));
  RuleRun(given).run_and_check();
}

TEST_CASE("prefill: decay that would overflow above the diagonal, and alpha of zero", "[prefill]") {
  for (const lathe_gate_form form : {LATHE_GATES_LOG, LATHE_GATES_LINEAR}) {
    RuleCase given = prefill(kSmall, {{150}});
    given.form = form;
    RuleRun run(given);
    for (const int t : {0, 5, 6, 7, 8, 63, 100, 101, 102, 140}) {
      run.g.set_row(t, form == LATHE_GATES_LOG ? Values{-HUGE_VAL, -80} : Values{0, 1e-30});
    }
    run.run_and_check();
  }
}

TEST_CASE("prefill: repeated keys", "[prefill]") {
  const auto [g, beta, period] = GENERATE(table<double, double, int>({{-1e-3, 0.835, 1},
                                                                      {0, 1, 1},
                                                                      {-1e-3, 0.5, 3},
                                                                      {-1e-4, 0.97, 1},
                                                                      {-1e-2, 0.61, 1},
                                                                      {-1e-5, 0.3, 1},
                                                                      {0, 0.07, 1},
                                                                      {-3e-4, 0.9, 1},
                                                                      {0, 0.77, 1},
                                                                      {-1e-4, .93, 2}}));
  for (const std::string& config : prefill_paths()) {
    RuleCase given = prefill(kUsual, {{192}, Axes::packed, States::final_only});
    given.config = config;
    RuleRun run(given);
    for (int t = 0; t < 192; ++t) {
      run.k.set_row(t, run.k.given(t % period));
      run.g.set_row(t, {g});
      run.beta.set_row(t, {beta});
    }
    run.run_and_check();
  }
}

TEST_CASE("prefill: values far outside the range of fp16", "[prefill]") {
  RuleCase given = prefill(kSmall, {{200}});
  given.size = GENERATE(1e-12, 1e12);
  RuleRun run(given);
  run.run_and_check();
  for (int row = 2 * 100; row < 2 * 200; ++row) {
    Values values = run.v.given(row);
    for (double& value : values) value *= given.size < 1 ? 1e9 : 0;
    run.v.set_row(row, values);
  }
  run.run_and_check();
}

TEST_CASE("prefill: every legal config gives the same bits", "[prefill]") {
  RuleCase given = prefill({1, 1, 1, 64, 72, DType::bf16, DType::f32}, {{260, 0, 5}});
  // More work than SMs, so that blocks take several pieces.
  given.sequencing.lengths.insert(given.sequencing.lengths.end(),
                                  emulated() ? kEnoughToQueue / 2 : 300, 0);
  given.sequencing.lengths.insert(given.sequencing.lengths.end(), emulated() ? 2 : 300, 65);
  const std::vector<std::string> configs =
      legal_configs(problem_of("gated_delta_prefill", given.shape));
  REQUIRE(configs.size() >= 2);
  RuleRun run(given);
  std::map<std::string, std::string> bits;
  for (const std::string& config : configs) {
    CAPTURE(config);
    run.config = config;
    run.upload();
    run.launch();
    const std::string path = config.substr(0, config.find(','));
    if (!bits.contains(path)) run.check();
    run.out.download();
    run.sequences.destination.download();
    const std::string result = run.out.result_bytes() + run.sequences.destination.result_bytes();
    const bool same = bits.try_emplace(path, result).first->second == result;
    CHECK(same);
  }
}

TEST_CASE("prefill: a few short sequences need no queue, and get its bits", "[prefill]") {
  // In chunks, brief, empty, padding, and in chunks from a state of zeros. The rest is padding too.
  constexpr int kFew = 5;
  Sequencing layout{{70, 3, 0, 20, 130},       Axes::packed, States::pool, 0, kFew,
                    {{4}, {3}, {2}, {-1}, {0}}};
  layout.has_initial_state = {1, 1, 1, 1, 0};
  layout.lengths.resize(kEnoughToQueue / 4, 0);
  layout.indices.resize(layout.lengths.size(), {-1});
  layout.has_initial_state.resize(layout.lengths.size(), 1);
  RuleCase given = prefill({1, 1, 2, 40, 72, DType::bf16, DType::f32}, layout);
  given.config = "groups=1,split=0,prepared=0";
  RuleRun run(given);
  const auto bits = [&] {
    return run.out.result_bytes() + run.sequences.destination.result_bytes();
  };
  run.run_and_check();
  REQUIRE(run.listed_segments() == std::ssize(layout.lengths));
  const std::string queued = bits();

  run.upload();
  lathe_gated_delta_args args = run.args();
  args.cu_seqlens.shape[0] = kFew + 1;
  args.indices.shape[0] = args.has_initial_state.shape[0] = kFew;
  args.workspace = nullptr;
  require_ok(lathe_gated_delta_prefill(shared_context(), &args, nullptr));
  run.check();
  const bool same = bits() == queued;
  CHECK(same);
}

TEST_CASE("prefill: the workspace's size is never 0, which cuMemAlloc refuses", "[prefill]") {
  CHECK(RuleRun(prefill(kUsual, {{1}, Axes::batch})).args().workspace_bytes > 0);
}

TEST_CASE("prefill: long sequences are cut, with no history lost", "[prefill]") {
  const auto [shape, lengths] = GENERATE(table<RuleShape, std::vector<int>>(
      {{{1, 1, 1, 40, 24, DType::bf16, DType::bf16}, {70, 1500, 0, 1300, 3}}, {kUsual, {1100}}}));
  RuleCase given = prefill(shape, {lengths, Axes::packed, States::in_place});
  given.decay = 1e-4;
  given.checkpoint_interval = 512;
  given.checkpoint_starts = {0};
  for (const int length : lengths)
    given.checkpoint_starts.push_back(given.checkpoint_starts.back() + std::floor(length / 512.0));
  const int prepared = GENERATE(0, 1);
  given.config =
      shape.value_dim > 64 ? prefill_paths()[1 - prepared] : concat("split=3,prepared=", prepared);
  RuleRun run(given);
  // Weak writes, so that the first state still counts at the end.
  for (int t = 0; t < run.sequences.total(); ++t) run.beta.set_row(t, {run.beta.given(t)[0] / 16});
  run.run_and_check();
  const std::string cut = run.out.result_bytes();
  run.config += ",split=0";
  run.upload();
  run.launch();
  run.out.download();
  const bool took_another_path = cut != run.out.result_bytes();
  CHECK(took_another_path);
}

TEST_CASE("prefill: only the chunks of summaries are prepared, wherever they lie", "[prefill]") {
  const bool is_packed = GENERATE(false, true);
  // Rows that end in a ragged chunk, or more sequences than a block has threads.
  RuleCase given = prefill({2, 2, 4, 40, 24, DType::bf16, DType::f32}, {{1150, 1150}, Axes::batch});
  if (is_packed) {
    given = prefill({1, 1, 1, 40, 24, DType::bf16, DType::f32}, {std::vector(133, 0)});
    given.sequencing.lengths[0] = 33;
    given.sequencing.lengths[1] = given.sequencing.lengths[131] = 2100;
  }
  given.cyclic = given.l2norm = !is_packed;
  given.decay = 1e-4;
  given.config = "groups=1,split=2,prepared=0";
  RuleRun run(given);
  // Weak writes, so that every summary counts at the end.
  for (int t = 0; t < run.sequences.total(); ++t)
    run.beta.set_row(t, Values(given.shape.heads(), 0.01 * (1 + t % 5)));
  run.run_and_check();
  CHECK(run.listed_segments() >= std::ssize(given.sequencing.lengths) + 2);

  // A chunk that was not prepared would send its head down the path in fp32, which hides the fault.
  const std::vector<Values> chunked = final_states(run);
  run.config.clear();
  const lathe_gated_delta_args args = run.args();
  require_ok(lathe_gated_delta_decode(shared_context(), &args, nullptr));
  const std::vector<Values> decoded = final_states(run);
  for (std::size_t n = 0; n < chunked.size(); ++n) {
    if (given.sequencing.lengths[n] == 0) continue;
    Values largest(given.shape.heads());
    for (std::size_t i = 0; i < chunked[n].size(); ++i) {
      double& own = largest[i * largest.size() / chunked[n].size()];
      own = std::max(own, std::abs(chunked[n][i] - decoded[n][i]));
    }
    CAPTURE(n, largest);
    CHECK(std::ranges::min(largest) > 5e-6);
  }
}

TEST_CASE("prefill: batches of random lengths, with padding among them", "[prefill]") {
  std::mt19937 random(GENERATE(range(0, emulated() ? 4 : 60)));
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  std::lognormal_distribution<> length(below(5), 2);
  Sequencing layout{{}, Axes::packed, States::pool, below(3)};
  layout.slots = 1 + below(emulated() ? 12 : 200);
  for (int n = 0; n < layout.slots; ++n) {
    layout.lengths.push_back(static_cast<int>(std::min(length(random), emulated() ? 700.0 : 3000)));
    layout.indices.push_back({below(8) == 0 ? -1.0 : layout.slots - 1 - n});
    layout.has_initial_state.push_back(below(4) != 0);
  }
  RuleCase given = prefill({1, 1, 1, 40, 72, DType::bf16, DType::f32}, layout);
  given.decay = std::exp2(2 - below(12));
  const int groups = 1 + below(current_device().architecture->has_warp_groups() ? 2 : 1);
  given.config = concat("groups=", groups, ",prepared=", below(2), ",split=", below(5));
  CAPTURE(layout.lengths, given.config, given.decay);
  RuleRun(given).run_and_check();
}

TEST_CASE("prefill: a summary stops early only where all before is forgotten", "[prefill]") {
  constexpr int kLength = 1100;
  RuleCase given = prefill({1, 1, 2, 40, 72, DType::bf16, DType::f32}, {{kLength}});
  given.config = concat("split=1,groups=1,prepared=", GENERATE(0, 1));
  RuleRun run(given);
  // The second head forgets nothing, and a chunk that is left out shows in all later outputs.
  for (int t = 0; t < kLength; ++t) {
    run.g.set_row(t, {t % 256 / 64 == 2 ? -2.0 : 0, 0});
    run.beta.set_row(t, {0.02, 0.02});
  }
  run.run_and_check();
  CHECK(run.listed_segments() > 2);
}

TEST_CASE("prefill: checkpoints, dense and in the pool", "[prefill]") {
  RuleCase given = prefill(
      kSmall, {{100, 63, 200, 128}, Axes::packed, States::pool, 0, 12, {{0}, {1}, {2}, {3}}});
  given.shape.dtype = GENERATE(DType::bf16, DType::f32);
  given.checkpoint_interval = 64;
  // The first has room for more than it needs, and the last for fewer.
  given.checkpoint_starts = {0, 2, 2, 5, 6};
  RuleRun(given).run_and_check();
  given.checkpoint_indices = {11, 10, 9, -1, 7, 6};
  RuleRun(given).run_and_check();
}

TEST_CASE("prefill: a checkpoint is the final state of a prefill that stops there", "[prefill]") {
  RuleCase given = prefill(kSmall, {{300}});
  given.checkpoint_interval = 128;
  given.checkpoint_starts = {0, 2};
  RuleRun run(given);
  run.run_and_check();
  for (const int j : {0, 1}) {
    set_lengths(run, {0, 128.0 * (j + 1)});
    run.launch();
    run.sequences.destination.download();
    const bool same = run.sequences.destination.result(0) == run.checkpoints.result(j);
    CHECK(same);
  }
}

TEST_CASE("prefill: decode goes on where it stopped", "[prefill]") {
  RuleRun run(prefill(kSmall, {{150}, Axes::packed, States::in_place}));
  run.upload();
  set_lengths(run, {0, 140});
  run.launch();
  const lathe_gated_delta_args args = run.args();
  for (int t = 140; t < 150; ++t) {
    set_lengths(run, {1.0 * t, t + 1.0});
    require_ok(lathe_gated_delta_decode(shared_context(), &args, nullptr));
  }
  run.check();
}

TEST_CASE("prefill: with batch_invariant, neighbours do not change a sequence's bits",
          "[prefill]") {
  RuleCase given = prefill({1, 1, 1, 32, 16, DType::bf16, DType::f32}, {{1100, 1000, 900}});
  given.batch_invariant = true;
  RuleRun run(given);
  const auto first_sequence = [&] {
    run.upload();
    run.launch();
    run.out.download();
    run.sequences.destination.download();
    return std::pair(run.out.result(1099), run.sequences.destination.result(0));
  };
  const auto among_others = first_sequence();
  run.check();
  set_lengths(run, {0, 1100, 1100, 1100});
  const bool same = first_sequence() == among_others;
  CHECK(same);
}

TEST_CASE("prefill: q and k, v and the output each have a dtype", "[prefill]") {
  using enum DType;
  for (const auto& [v, keys, out] :
       {std::array{bf16, f16, f16}, {f16, bf16, bf16}, {bf16, f32, bf16}, {bf16, bf16, f32}}) {
    RuleCase given = prefill({1, 1, 2, 32, 48, v, f32, keys, out}, {{70, 3}});
    given.l2norm = v == bf16;
    RuleRun(given).run_and_check();
  }
}
