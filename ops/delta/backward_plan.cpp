#include <algorithm>

#include "ops/delta/backward.h"
#include "ops/norm/partial_sums.h"

namespace lathe::delta {
namespace {

// clang-format off
constexpr auto kConfigFields = LATHE_FIELDS(BackwardConfig,
    fields::nested(LATHE_MEMBER(shape), kShapeFields),
    fields::derived(LATHE_MEMBER(wgmma)).flag(),
    fields::derived(LATHE_MEMBER(stages)),
    fields::derived(LATHE_MEMBER(totals)).flag());
// clang-format on

constexpr jit::KernelTemplate backward_template(const char* stage, const char* header,
                                                const char* function) {
  return {.op = "gated_delta_backward",
          .stage = stage,
          .header = header,
          .function = function,
          .config_type = "delta::BackwardConfig",
          .fields = kConfigFields,
          .params_type = "delta::BackwardParams",
          .params_bytes = sizeof(BackwardParams)};
}

constexpr jit::KernelTemplate kGradientKernel =
    backward_template("", "delta/backward/gradients.cuh", "delta::gradients");
constexpr jit::KernelTemplate kFinishKernel =
    backward_template("_finish", "delta/backward/finish.cuh", "delta::finish_backward");

BackwardConfig gradient_config(const ChunkKnobs& knobs, const jit::Architecture& architecture) {
  BackwardConfig config{knobs.shape, knobs.wgmma, 2, knobs.shape.key_heads < knobs.shape.heads()};
  if (config.shared_bytes() > architecture.max_shared_bytes) config.totals = 0;
  if (config.shared_bytes() > architecture.max_shared_bytes) config.stages = 1;
  return config;
}

// A call's grids, and where each part of its workspace begins. The scans' own part comes last. Once
// the gradients are done, it serves as the scratch of the exact kernel.
struct Layout {
  BackwardConfig config;
  std::int64_t chunks;
  std::int64_t gradient_blocks;
  std::int64_t exact_blocks;
  std::size_t exponents;
  std::size_t marks;
  std::size_t rates;
  std::size_t biases;
  std::size_t totals;
  std::size_t scratch;

  Layout(const BackwardProblem& problem, const ChunkKnobs& knobs, const jit::Target& target)
      : config(gradient_config(knobs, *target.architecture)),
        chunks(problem.chunks().chunk_count()) {
    constexpr std::int64_t kMostExactBytes = 32 << 20;
    const RuleShape& shape = problem.shape;
    gradient_blocks = std::clamp<std::int64_t>(chunks * shape.key_heads, 1, target.sm_count);
    exact_blocks = std::clamp<std::int64_t>(chunks * shape.key_heads, 1,
                                            kMostExactBytes / config.exact_scratch_bytes());
    std::size_t end = 0;
    const auto past = [&](std::int64_t bytes) {
      return end = round_up<std::size_t>(end + bytes, 128);
    };
    const std::int64_t panels = chunks * shape.heads() * config.chunk().value_panels();
    exponents = past(2 * panels * config.snapshot_bytes());
    marks = past(panels * std::int64_t{sizeof(Exponents)});
    rates = past(4 * problem.batch.sequences * shape.key_heads);
    biases = past(4 * chunks * config.rate_parts() * config.rate_row());
    totals = past(4 * chunks * config.bias_parts() * config.bias_row());
    scratch = past(gradient_blocks * config.totals_bytes());
  }

  norm::PartialSums sums(int parts, int row) const {
    return {{DType::f32, DType::f32, DType::none}, row / 4, chunks * parts};
  }
  norm::PartialSums rate_sums() const { return sums(config.rate_parts(), config.rate_row()); }
  norm::PartialSums bias_sums() const { return sums(config.bias_parts(), config.bias_row()); }
};

}  // namespace

std::vector<BackwardProblem> Backward::extremes(const Problem& problem) {
  std::vector<Problem> problems;
  for (const std::int64_t sequences : telling_sequence_counts(problem.chunks())) {
    // The snapshots of more sequences than the caller has would swell the workspace.
    if (problem.is_call != 0 && sequences > problem.batch.sequences) continue;
    problems.emplace_back(problem).batch = problem.batch.packed(sequences, problem.batch.tokens);
  }
  return problems;
}

ChunkKnobs Backward::choose(const Problem& problem, const ops::Card& card) {
  ChunkKnobs knobs = choose_chunks(problem.chunks(), card.architecture);
  if (gradient_config(knobs, card.architecture).shared_bytes() > card.architecture.max_shared_bytes)
    knobs.recurrent = 1;
  return knobs;
}

std::vector<ChunkKnobs> Backward::candidates(const Problem& problem) {
  return all_chunk_knobs(problem.chunks());
}

const char* Backward::objection(const Config& config, const jit::Architecture& architecture) {
  if (config.recurrent == 0 &&
      gradient_config(config, architecture).shared_bytes() > architecture.max_shared_bytes)
    return "a chunk would not fit in shared memory";
  if (config.recurrent == 0 && config.prepared == 0)
    return "the backward pass needs prepared chunks";
  return objection_to(config, architecture);
}

ops::Plan Backward::plan(const Problem& problem, const Config& config, const jit::Target& target) {
  constexpr int kThreads = BackwardConfig::kThreads;
  const Layout layout(problem, config, target);
  const BackwardConfig& gradients = layout.config;
  ops::Plan result;
  if (config.recurrent == 0) {
    result = ChunkPlan(problem.chunks(), config, target).launches();
    result.add({kGradientKernel,
                gradients,
                {.threads = kThreads, .shared_bytes = gradients.shared_bytes()}},
               layout.gradient_blocks);
  }
  result.workspace_bytes =
      layout.scratch + std::max<std::size_t>(result.workspace_bytes,
                                             layout.exact_blocks * gradients.exact_scratch_bytes());
  const BackwardConfig exact{problem.shape, 0, 0, 0};
  result.add(
      {kFinishKernel, exact, {.threads = kThreads, .shared_bytes = exact.exact_shared_bytes()}},
      layout.exact_blocks);
  if (problem.skips_rates == 0)
    layout.rate_sums().add_launch(result, target, offsetof(Params, rates));
  if (problem.skips_biases == 0)
    layout.bias_sums().add_launch(result, target, offsetof(Params, biases));
  return result;
}

void Backward::bind(ops::Call& call, const Problem& problem, const Config& config,
                    const jit::Target& target, Params& all) {
  const Layout layout(problem, config, target);
  BackwardParams& params = all.chunks;
  count_records(params.scans, ChainConfig{problem.shape, 1}.layout());
  if (config.recurrent == 0) {
    ChunkPlan(problem.chunks(), config, target).bind(call, params.scans, layout.scratch);
    call.point_into_workspace(params.marks, layout.marks);
  }
  params.chunk_count = static_cast<u32>(layout.chunks);
  call.point_into_workspace(params.snapshots);
  call.point_into_workspace(params.exponents, layout.exponents);
  call.point_into_workspace(params.totals, layout.totals);
  call.point_into_workspace(params.scratch, layout.scratch);
  call.point_into_workspace(params.partial_rates, layout.rates);
  call.point_into_workspace(params.partial_biases, layout.biases);
  call.point_into_workspace(all.rates.partials, layout.rates);
  call.point_into_workspace(all.biases.partials, layout.biases);
  const RuleShape& shape = problem.shape;
  layout.rate_sums().bind(all.rates, target, shape.heads(), layout.config.rate_row());
  layout.bias_sums().bind(all.biases, target, shape.heads() * shape.decays(),
                          layout.config.bias_row());
}

}  // namespace lathe::delta
