#include <cmath>
#include <random>

#include "lathe/lathe.h"
#include "ops/conv/conv.h"
#include "ops/delta/decode.h"
#include "ops/delta/prefill.h"
#include "tests/support/catch.h"
#include "tests/support/planning.h"

using namespace lathe;
using namespace lathe::conv;
using namespace lathe::delta;
using namespace lathe::test;

TEST_CASE("delta: warm-up and the workspace cover any batch on any card", "[planner]") {
  RuleShape shape = GENERATE(RuleShape{16, 16, 32, 128, 128, DType::bf16, DType::f32},
                             RuleShape{2, 2, 8, 128, 128, DType::bf16, DType::f32},
                             RuleShape{16, 16, 48, 128, 128, DType::bf16, DType::f32},
                             RuleShape{30, 30, 30, 96, 192, DType::bf16, DType::f32},
                             RuleShape{1, 1, 1, 256, 64, DType::bf16, DType::f32},
                             RuleShape{1, 1, 4, 64, 64, DType::bf16, DType::f32},
                             RuleShape{1, 1, 4, 16, 16, DType::bf16, DType::f32});
  shape.channel_decay = GENERATE(0, 1);
  std::mt19937 random(1);
  const auto up_to_bits = [&](int bits) {
    return static_cast<std::int64_t>(std::exp2(std::uniform_real_distribution<>(0, bits)(random)));
  };
  for (const jit::Architecture& architecture : jit::architectures()) {
    Json problem{{"op", "gated_delta_decode"},
                 {"key_heads", shape.key_heads},
                 {"value_heads", shape.value_heads},
                 {"key_dim", shape.key_dim},
                 {"value_dim", shape.value_dim},
                 {"dtype", "bf16"},
                 {"channel_decay", shape.channel_decay != 0}};
    const std::vector<jit::Kernel> decode_kernels =
        warmed(tools::problem_of(problem), architecture);
    problem["op"] = "gated_delta_prefill";
    const std::vector<jit::Kernel> prefill_kernels =
        warmed(tools::problem_of(problem), architecture);
    problem["op"] = "gated_delta_backward";
    const std::vector<jit::Kernel> backward_kernels =
        warmed(tools::problem_of(problem), architecture);

    for (int trial = 0; trial < 150; ++trial) {
      const jit::Target card{&architecture, std::array{14, 78, 114, 132, 188}[trial % 5]};
      const ops::BatchProblem call{up_to_bits(14), 0, 1, up_to_bits(22), 1, trial % 2};
      CAPTURE(architecture.name, card.sm_count, shape.value_heads, shape.key_dim, call.sequences,
              call.tokens);
      const PrefillProblem prefill{call, shape, 0};
      const ops::Plan planned = plan_for(problem_for("gated_delta_prefill", prefill), card);
      CHECK(Prefill::objection(Prefill::choose(prefill, {architecture, 1}), architecture) ==
            nullptr);
      CHECK(holds_all(prefill_kernels, planned));
      CHECK(
          holds_all(decode_kernels,
                    plan_for(problem_for("gated_delta_decode", DecodeProblem{call, shape}), card)));

      problem.update(
          {{"sequences", call.sequences}, {"length", ceil_div(call.tokens, call.sequences)}});
      CHECK(holds_all(backward_kernels, plan_for(tools::problem_of(problem), card)));

      PrefillProblem largest = prefill;
      largest.batch.sequences *= up_to_bits(4);
      std::size_t reported = 0;
      ops::sweep(problem_for("gated_delta_prefill", largest), call.tokens * up_to_bits(2), card,
                 tunings(), nullptr, [&](const ops::Problem& /*at*/, const ops::Decision& swept) {
                   reported = std::max(reported, swept.plan.workspace_bytes);
                 });
      CHECK(planned.workspace_bytes <= reported);
      const std::size_t inputs =
          2 * call.tokens *
          ((2 * shape.key_heads + shape.channel_decay * shape.value_heads) * shape.key_dim +
           shape.value_heads * shape.value_dim);
      CHECK(planned.workspace_bytes <= inputs + 64000000);
    }
  }
}

TEST_CASE("prefill: many sequences of one length launch nothing for cuts", "[planner]") {
  const auto launches = [](std::int64_t sequences, int is_even) {
    const PrefillProblem prefill{{sequences, 0, 1, 4096 * sequences, 1, is_even},
                                 {16, 16, 32, 128, 128, DType::bf16, DType::f32},
                                 0};
    return plan_for(problem_for("gated_delta_prefill", prefill),
                    jit::typical_target(jit::architecture_named("sm_90")))
        .launches()
        .size();
  };
  CHECK(launches(8, 1) == 2);
  CHECK(launches(8, 0) == 4);
  CHECK(launches(1, 1) == 4);
}

TEST_CASE("the layer: warm-up covers any batch of prompts", "[planner]") {
  const jit::Target target = jit::typical_target(jit::architecture_named("sm_90"));
  Json problem{{"op", "gated_delta_layer"}, {"key_heads", 2},  {"key_dim", 128},
               {"value_dim", 128},          {"dtype", "bf16"}, {"prompts", true}};
  problem["value_heads"] = GENERATE(2, 8, 32);
  problem["channel_decay"] = GENERATE(false, true);
  const std::vector<jit::Kernel> kernels = warmed(tools::problem_of(problem), *target.architecture);
  for (int sequences = 1; sequences < 1000; sequences += 1 + sequences / 2) {
    for (int length = 5; length < 100000; length *= 3) {
      problem.update({{"sequences", sequences}, {"length", length}});
      CAPTURE(problem);
      CHECK(holds_all(kernels, plan_for(tools::problem_of(problem), target)));
    }
  }
}

TEST_CASE("the convolution: warm-up covers any batch, packed or not", "[planner]") {
  const int channels = GENERATE(1, 100, 2560, 8192, 70000, 1 << 20);
  const int width = GENERATE(2, 4);
  CAPTURE(channels, width);
  const ConvShape shape{channels, width, DType::bf16, DType::bf16, DType::none, DType::bf16, 0};
  const jit::Target target = jit::typical_target(jit::architecture_named("sm_90"));
  const std::vector<jit::Kernel> kernels = warmed(
      tools::problem_of(
          {{"op", "causal_conv1d"}, {"channels", channels}, {"width", width}, {"dtype", "bf16"}}),
      *target.architecture);
  int uncovered = 0;
  for (std::int64_t sequences = 1; sequences <= ops::kMaxSequences;
       sequences += 1 + sequences / 16) {
    for (std::int64_t tokens = 1; tokens <= ops::kMaxTokens; tokens += 1 + tokens / 3) {
      for (const std::int64_t rows : {std::int64_t{1}, sequences}) {
        if (rows * tokens > ops::kMaxTokens) continue;
        const ConvProblem problem{{sequences, 0, rows, tokens, 1}, shape, 0};
        uncovered +=
            holds_all(kernels, plan_for(problem_for("causal_conv1d", problem), target)) ? 0 : 1;
      }
    }
  }
  CHECK(uncovered == 0);
}

TEST_CASE("lathe_columns and lathe_split_heads view a packed row", "[api]") {
  std::array<char, 512> memory{};
  const lathe_tensor row = lathe_matrix(memory.data(), LATHE_BF16, 3, 40);
  const lathe_tensor heads = lathe_split_heads(lathe_columns(row, 16, 24), 2);
  CHECK(heads.data == memory.data() + 32);
  CHECK(std::vector(heads.shape, heads.shape + heads.rank) == std::vector<std::int64_t>{3, 2, 12});
  CHECK(std::vector(heads.strides, heads.strides + heads.rank) ==
        std::vector<std::int64_t>{40, 12, 1});
  CHECK(lathe_columns(row, 17, 24).rank == -1);
  CHECK(lathe_split_heads(row, 3).rank == -1);
}
