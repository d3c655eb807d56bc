#include <cmath>
#include <random>

#include "ops/norm/planner.h"
#include "ops/tooling/manifest.h"
#include "tests/support/catch.h"
#include "tests/support/context.h"

using namespace lathe;
using namespace lathe::norm;
using lathe::test::Json;

namespace {

// Plans each row count by itself, on cards of several sizes, and looks its kernels up.
template <class Problem>
std::int64_t count_misses(Problem problem, const std::vector<jit::Kernel>& warmed,
                          const jit::Architecture& architecture) {
  constexpr std::array kSmCounts{14, 78, 114, 132, 188};
  std::int64_t misses = 0;
  for (problem.rows = 1; problem.rows <= 1 << 20; ++problem.rows) {
    const jit::Target card{&architecture, kSmCounts[problem.rows % kSmCounts.size()]};
    problem.portable = card.sm_count < 114;
    const ops::Plan planned = plan(problem, choose(problem, architecture), card);
    for (const jit::Launch& launch : planned.launches()) {
      misses += std::find(warmed.begin(), warmed.end(), launch.kernel) == warmed.end() ? 1 : 0;
    }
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
    return {up_to_bits(20), below(2) == 0 ? round_up(hidden, 8) : hidden, dtype(), below(4) != 0,
            below(4) == 0};
  }
};

template <class Problem>
void check_choice(const Problem& problem, const jit::Architecture& architecture) {
  CAPTURE(problem.rows, problem.hidden, static_cast<int>(problem.dtype), architecture.name);
  const auto config = choose(problem, architecture);
  const char* reason = objection(config, architecture);
  if (reason != nullptr) FAIL(reason);
  // Larger clusters need a card with large groups of SMs.
  const auto fallback = choose(ops::as_portable(problem), architecture);
  CHECK(objection(fallback, architecture) == nullptr);
  CHECK(fallback.layout.cluster <= 8);
  if (problem.batch_invariant) CHECK(config.layout.cluster <= 8);

  Problem other = problem;
  other.rows = 1;
  other.aligned = !problem.aligned;
  const RowLayout alone = choose(other, architecture).layout;
  if (problem.batch_invariant) {
    CHECK(std::array{alone.threads, alone.items, alone.cluster} ==
          std::array{config.layout.threads, config.layout.items, config.layout.cluster});
  }
}

}  // namespace

TEST_CASE("after warm-up, no row count from 1 to 2^20 needs another kernel", "[planner]") {
  const int hidden = GENERATE(128, 4096, 4099, 81920, 131072);
  for (const jit::Architecture& architecture : jit::architectures()) {
    CAPTURE(hidden, architecture.name);
    const auto warmed = [&](const char* op) {
      const ops::Spec spec = tooling::parse_problem(
          Json{{"op", op}, {"hidden", hidden}, {"dtype", "bf16"}}.dump().c_str());
      return spec.op->kernels(spec, architecture);
    };
    ForwardProblem forward{{0, hidden, DType::bf16, true, false}, {}};
    forward.options.weight = DType::bf16;
    CHECK(count_misses(forward, warmed("rms_norm"), architecture) == 0);
    forward.options.centred = 1;
    forward.options.bias = DType::bf16;
    CHECK(count_misses(forward, warmed("layer_norm"), architecture) == 0);
    const BackwardProblem backward{
        forward, {1, DType::bf16, 0, 0, 1, 1, 1}, DType::bf16, DType::bf16, 1};
    CHECK(count_misses(backward, warmed("layer_norm_backward"), architecture) == 0);
  }
}

TEST_CASE("the planner's choice is legal, and batch_invariant fixes the order of sums",
          "[planner]") {
  Draw draw;
  for (int trial = 0; trial < 30000; ++trial) {
    const jit::Architecture& architecture = jit::architectures()[draw.below(6)];
    check_choice(ForwardProblem{draw.rows(),
                                {draw.below(2), draw.parameter(), draw.parameter(), 0,
                                 draw.below(2), static_cast<Gate>(draw.below(4)), 0}},
                 architecture);
    check_choice(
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
  CHECK(target(8, 7) == "sm_86");
  CHECK(target(10, 3) == "sm_100");
  CHECK(target(12, 1) == "sm_120");
  CHECK(target(7, 5) == "none");
  CHECK(target(11, 0) == "none");
}
