#include <cmath>
#include <random>

#include "ops/norm/backward.h"
#include "ops/norm/forward.h"
#include "tests/support/catch.h"
#include "tests/support/planning.h"

using namespace lathe;
using namespace lathe::norm;
using namespace lathe::test;

namespace {

// Plans each row count by itself, on cards of several sizes, and looks its kernels up.
std::int64_t count_misses(const ops::Problem& problem, const jit::Architecture& architecture) {
  constexpr std::array kSmCounts{14, 78, 114, 132, 188};
  const std::vector<jit::Kernel> kernels = warmed(problem, architecture);
  std::int64_t misses = 0;
  for (std::int64_t rows = 1; rows <= 1 << 20; rows += 1 + rows / 20000) {
    const jit::Target card{&architecture, kSmCounts[rows % kSmCounts.size()]};
    const ops::Problem at = problem.with(problem.op().count, rows);
    const ops::Decision decision = ops::decide(at, card, tunings(), nullptr);
    misses += holds_all(kernels, decision.plan) ? 0 : 1;
    if (decision.has_fallback())
      misses += holds_all(kernels, ops::fallback_for(at, card).plan) ? 0 : 1;
  }
  return misses;
}

struct Draw {
  std::mt19937 random{1};

  int below(int count) { return static_cast<int>(random() % count); }
  DType dtype() { return static_cast<DType>(1 + below(4)); }
  DType parameter() { return static_cast<DType>(below(5)); }
  std::int64_t up_to_bits(int bits) {
    return static_cast<std::int64_t>(std::exp2(std::uniform_real_distribution<>(0, bits)(random)));
  }
  RowProblem rows() {
    const auto hidden = static_cast<int>(up_to_bits(below(2) == 0 ? 16 : 26));
    RowProblem problem{up_to_bits(20), {}, below(4) != 0, below(4) == 0};
    problem.bare.hidden = below(2) == 0 ? round_up(hidden, 8) : hidden;
    problem.bare.dtype = dtype();
    problem.settle();
    return problem;
  }
};

template <class Op>
void check_choice(const typename Op::Problem& problem, const jit::Architecture& architecture) {
  const RowProblem& rows = problem.rows;
  CAPTURE(rows.count, rows.bare.hidden, name_of(rows.bare.dtype), architecture.name);
  const ops::Card card{architecture, architecture.max_cluster};
  const auto config = Op::choose(problem, card);
  const char* reason = Op::objection(config, architecture);
  if (reason != nullptr) FAIL(reason);
  // Larger clusters need a card with large groups of SMs.
  const auto fallback = Op::choose(problem, {architecture, smaller(architecture.max_cluster, 8)});
  CHECK(Op::objection(fallback, architecture) == nullptr);
  CHECK(fallback.layout.cluster <= 8);
  if (rows.batch_invariant == 0) return;
  CHECK(config.layout.cluster <= 8);

  auto other = problem;
  other.rows.count = 1;
  other.rows.aligned = rows.aligned == 0;
  other.rows.settle();
  const RowLayout alone = Op::choose(other, card).layout;
  CHECK(std::array{alone.threads, alone.items, alone.cluster} ==
        std::array{config.layout.threads, config.layout.items, config.layout.cluster});
}

}  // namespace

TEST_CASE("after warm-up, no row count from 1 to 2^20 needs another kernel", "[planner]") {
  const int hidden = GENERATE(128, 4096, 4099, 81920, 131072);
  const std::string op = GENERATE("rms_norm", "layer_norm", "layer_norm_backward");
  for (const jit::Architecture& architecture : jit::architectures()) {
    CAPTURE(op, hidden, architecture.name);
    CHECK(count_misses(tools::problem_of({{"op", op}, {"hidden", hidden}, {"dtype", "bf16"}}),
                       architecture) == 0);
  }
}

TEST_CASE("the planner's choice is legal, and batch_invariant fixes the order of sums",
          "[planner]") {
  Draw draw;
  for (int trial = 0; trial < 30000; ++trial) {
    const jit::Architecture& architecture =
        jit::architectures()[trial % jit::architectures().size()];
    const RowProblem rows = draw.rows();
    const int residual = draw.below(2);
    const DType wide = draw.below(2) == 0 ? rows.bare.dtype : accumulator_of(rows.bare.dtype);
    check_choice<Forward>(ForwardProblem{rows,
                                         {draw.below(2), draw.parameter(), draw.parameter(), 0,
                                          residual, static_cast<Gate>(draw.below(4)), 0,
                                          residual != 0 ? wide : rows.bare.dtype, wide}},
                          architecture);
    check_choice<Backward>(
        BackwardProblem{draw.rows(),
                        {draw.below(2), draw.parameter(), 0, draw.below(2), 1, 1, draw.below(2)},
                        DType::f32,
                        DType::f32,
                        1},
        architecture);
  }
}

TEST_CASE("a card takes the newest target whose cubins it can run", "[planner]") {
  const auto target = [](int major, int minor) {
    const jit::Architecture* architecture = jit::architecture_for(major, minor);
    return std::string(architecture == nullptr ? "none" : architecture->name);
  };
  CHECK(target(8, 7) == "sm_87");
  CHECK(target(8, 8) == "sm_86");
  CHECK(target(10, 3) == "sm_100");
  CHECK(target(12, 1) == "sm_120");
  CHECK(target(7, 5) == "none");
  CHECK(target(11, 0) == "sm_110");
  CHECK(target(9, 1) == "sm_91");
  CHECK(target(14, 0) == "sm_140");
  CHECK(jit::architecture_for(14, 0) == &jit::architecture_named("sm_140"));
}

TEST_CASE("a target is named as NVIDIA's compilers name it", "[planner]") {
  const auto target = [](const char* name) {
    return std::string(jit::architecture_named(name).name);
  };
  CHECK(target("sm_90a") == "sm_90");
  CHECK(target("SM_100F") == "sm_100");
  CHECK(target("sm_103a") == "sm_100");
  CHECK(target("sm_121") == "sm_120");
  for (const char* name : {"", "sm_", "sm_75", "sm_090", "sm_90aa", "sm_-90", "sm_900", "90"})
    CHECK_THROWS(target(name));
}
