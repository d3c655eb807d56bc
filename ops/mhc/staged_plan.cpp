// The plan for the counts of streams and the dtypes that the fused kernels lack.
#include "ops/mhc/mhc.h"
#include "ops/mhc/site.h"

namespace lathe::mhc {
namespace {

// clang-format off
constexpr auto kStagedFields = LATHE_FIELDS(StagedConfig,
    fields::nested(LATHE_MEMBER(shape), kShapeFields));
// clang-format on

constexpr jit::KernelTemplate staged_template(const char* stage, const char* header,
                                              const char* function) {
  return forward_template(stage, header, function, "mhc::StagedConfig", kStagedFields);
}

constexpr jit::KernelTemplate kProjection =
    staged_template("_staged_project", "mhc/staged/project.cuh", "mhc::staged_project");
constexpr jit::KernelTemplate kGates =
    staged_template("_staged_gates", "mhc/staged/gates.cuh", "mhc::staged_gates");
constexpr jit::KernelTemplate kCollapse =
    staged_template("_staged_collapse", "mhc/staged/collapse.cuh", "mhc::staged_collapse");

void add_projection(ops::Plan& plan, const StagedConfig& config, std::int64_t tokens) {
  plan.add({kProjection,
            config,
            {.threads = StagedConfig::kThreads,
             .shared_bytes = config.fn_shared_bytes(),
             .resident_blocks = 2}},
           ceil_div<std::int64_t>(tokens, StagedConfig::kBlockTokens) * config.splits());
}

}  // namespace

void add_staged_launches(ops::Plan& plan, const Shape& shape, std::int64_t tokens) {
  constexpr int kThreads = StagedConfig::kThreads;
  const StagedConfig config{shape};
  if (shape.projects()) {
    add_projection(plan, config, tokens);
    plan.add({kGates, config, {.threads = kThreads, .shared_bytes = 4 * kWarpSize * config.sums()}},
             ceil_div<std::int64_t>(tokens, kWarpSize));
    plan.workspace_bytes = tokens * config.token_bytes();
  }
  plan.add({kCollapse,
            config,
            {.threads = kThreads, .shared_bytes = 4 * kThreads / kWarpSize, .resident_blocks = 2}},
           tokens);
}

}  // namespace lathe::mhc
