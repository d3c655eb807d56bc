// Warm-up and the workspace query look only at powers of two. That must cover every other count.
#include <algorithm>

#include "tests/support/catch.h"
#include "tests/support/planning.h"

using namespace lathe;
using namespace lathe::test;

TEST_CASE("mHC and beam search: warm-up and the workspace cover any count on any card",
          "[planner]") {
  const char* text = R"({"version": 1, "ops": [
    {"op": ["mhc_fused", "mhc_head", "mhc_post"], "hidden": [8, 136, 2048, 4096, 5120, 7168, 8200, 65536],
     "streams": [2, 4], "dtype": "bf16"},
    {"op": "beam_step", "vocabulary": [97, 151936], "beams": [1, 64], "dtype": "fp16"}]})";
  const lathe_manifest file{nullptr, text};
  for (const tools::ManifestEntry& entry : tools::read_manifests(&file, 1).entries) {
    const ops::Problem& problem = entry.problem;
    const ops::Op& op = problem.op();
    const bool is_mhc = op.name[0] == 'm';
    for (const jit::Architecture& architecture : jit::architectures()) {
      CAPTURE(problem.entry(), architecture.name);
      const std::vector<jit::Kernel> baked = warmed(problem, architecture);
      int uncovered = 0;
      int too_large = 0;
      std::size_t reported = 0;
      for (std::int64_t top = 1; top <= 1 << 20; top *= 2) {
        const jit::Target target{&architecture, static_cast<int>(top % 131) + 16};
        reported =
            std::max(reported, plan_for(problem.with(op.count, top), target).workspace_bytes);
        for (std::int64_t count = top / 2 + 1; count <= top; count += 1 + top / 16) {
          const ops::Plan plan = plan_for(problem.with(op.count, count), target);
          for (const jit::Launch& launch : plan.launches()) {
            const bool fits = launch.kernel.shared_bytes <= architecture.max_shared_bytes;
            uncovered += fits && std::ranges::count(baked, launch.kernel) > 0 ? 0 : 1;
          }
          uncovered += plan.workspace_bytes > reported ? 1 : 0;
          if (!is_mhc) continue;
          const std::size_t residual_bytes =
              2 * count * problem[*op.find_field("streams")] * problem[*op.find_field("hidden")];
          too_large += plan.workspace_bytes > residual_bytes / 20 + 4000000 ? 1 : 0;
        }
      }
      CHECK(uncovered == 0);
      CHECK(too_large == 0);
    }
  }
}
