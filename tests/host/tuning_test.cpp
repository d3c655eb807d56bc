// Which config a problem gets: forced, tuned, shipped or the rule's.
#include "tools/documents/tuning.h"

#include "ops/core/config_text.h"
#include "ops/core/planning.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"
#include "tools/documents/manifest.h"

using namespace lathe;
using namespace lathe::test;

namespace {

const jit::Architecture& hopper() { return jit::architecture_named("sm_90"); }

ops::Tunings tunings_from(const std::filesystem::path& file) {
  jit::Binaries binaries({.store = {}, .tuning = file});
  return {tools::read_tuning(binaries), tools::shipped_tuning()};
}

ops::Decision decide(const ops::Tunings& tunings, const Json& problem,
                     const char* target = "sm_90") {
  return ops::decide(tools::problem_of(problem),
                     jit::typical_target(jit::architecture_named(target)), tunings, nullptr);
}

Json shipped_entries() {
  return Json::parse(read_text(LATHE_SOURCE_DIR "/config/tuning/sm_90.json"))["entries"];
}

}  // namespace

TEST_CASE("a tuning file of format version 1 still opens", "[cache]") {
  const ops::Tunings tunings = tunings_from(LATHE_SOURCE_DIR "/tests/host/data/tuning-v1.json");
  for (const int tokens : {4, 5, 8, 9}) {
    const ops::Decision decision = decide(
        tunings, {{"op", "mhc_fused"}, {"hidden", 264}, {"dtype", "bf16"}, {"tokens", tokens}});
    CHECK((decision.origin == ops::Origin::own_tuning) == (tokens == 5 || tokens == 8));
  }
}

TEST_CASE("an entry serves its range, its target and its twins, ahead of the shipped ones",
          "[tuning]") {
  const Scratch folder;
  const auto entry = [](const char* dtype, const char* rows, const char* config) {
    return concat(R"({"target": "sm_90", "problem": {"op": "rms_norm", "hidden": 4096, "dtype": ")",
                  dtype, R"(", "rows": )", rows, R"(}, "config": ")", config, R"(", "gain": 0.1})");
  };
  const auto read = [&](const std::string& entries) {
    write_text(folder / "tuning.json", R"({"version": 2, "entries": [)" + entries + "]}");
    return tunings_from(folder / "tuning.json");
  };
  const auto threads = [](const ops::Tunings& tunings, const Json& changes,
                          const char* target = "sm_90") {
    Json problem{{"op", "rms_norm"}, {"hidden", 4096}, {"dtype", "bf16"}, {"rows", 7}};
    problem.update(changes);
    const ops::Decision decision = decide(tunings, problem, target);
    return decision.origin == ops::Origin::own_tuning ? decision.plan.launches()[0].kernel.threads
                                                      : 0;
  };
  const std::string first = entry("bf16", "[7, 100]", "threads=96,items=6");
  const ops::Tunings tunings = read(first);
  for (const int rows : {6, 7, 100, 101})
    CHECK(threads(tunings, {{"rows", rows}}) == (rows == 7 || rows == 100 ? 96 : 0));
  CHECK(threads(tunings, {{"dtype", "fp16"}, {"weight_offset", true}, {"rounding", "twice"}}) ==
        96);
  CHECK(threads(tunings, {{"residual", true}}) == 0);
  CHECK(threads(tunings, {{"batch_invariant", true}}) == 0);
  CHECK(threads(tunings, {{"rows", 7}}, "sm_100") == 0);
  CHECK(threads(read(first + "," + entry("fp16", "8", "threads=192,items=3")),
                {{"dtype", "fp16"}}) == 192);
  for (const char* rows : {"[8, 7]", "[1]", "[0, 4]", "[1, 2, 3]"})
    CHECK_THROWS_WITH(read(entry("bf16", rows, "early=0")), Catch::Contains("\"rows\" must be"));
}

TEST_CASE("every shipped entry serves both ends of its range, on sm_90 alone", "[tuning]") {
  const ops::Tunings tunings{{}, tools::shipped_tuning()};
  REQUIRE(shipped_entries().size() > 100);
  for (const Json& entry : shipped_entries()) {
    CAPTURE(entry.dump());
    CHECK(entry["gain"].is_number());
    for (const Json& rows : entry["problem"]["rows"]) {
      Json problem = entry["problem"];
      problem["rows"] = rows;
      const ops::Decision decision = decide(tunings, problem);
      CHECK(ops::config_text(tools::problem_of(problem).op(), decision.config) ==
            entry["config"].get<std::string>());
      CHECK(!decision.has_fallback());
      CHECK(decide(tunings, problem, "sm_100").origin == ops::Origin::rule);
    }
  }
}

TEST_CASE("a norm problem needs at most three kernels, apart from a fallback", "[tuning]") {
  const ops::Tunings tunings{{}, tools::shipped_tuning()};
  std::vector<ops::Problem> problems;
  for (Json entry : shipped_entries()) {
    entry["problem"].erase("rows");
    problems.push_back(tools::problem_of(entry["problem"]));
  }
  for (int hidden = 1; hidden < 1 << 20; hidden += 1 + hidden / 7) {
    for (const char* op : {"rms_norm", "layer_norm", "rms_norm_backward", "layer_norm_backward"})
      problems.push_back(tools::problem_of({{"op", op}, {"hidden", hidden}, {"dtype", "bf16"}}));
  }
  for (const ops::Problem& problem : problems) {
    std::vector<jit::Kernel> kernels;
    ops::sweep(problem, problem.op().count.most, jit::typical_target(hopper()), tunings, nullptr,
               [&](const ops::Problem& /*at*/, const ops::Decision& decision) {
                 for (const jit::Launch& launch : decision.plan.launches()) {
                   if (decision.origin != ops::Origin::fallback &&
                       std::ranges::count(kernels, launch.kernel) == 0)
                     kernels.push_back(launch.kernel);
                 }
               });
    CAPTURE(problem.entry());
    CHECK(kernels.size() <= 3);
  }
}

TEST_CASE("an illegal forced config is refused, and not completed", "[tuning]") {
  const ops::Problem problem =
      tools::problem_of({{"op", "rms_norm"}, {"hidden", 4096}, {"dtype", "bf16"}});
  const jit::Target target = jit::typical_target(hopper());
  CHECK(ops::forced_decision(problem, target, "threads=32,items=16,early=0").origin ==
        ops::Origin::forced);
  CHECK_THROWS_WITH(
      ops::forced_decision(problem, target, "threads=16"),
      Catch::Contains("is not legal on sm_90") && Catch::Contains("threads=16,items=2"));
}
