#include <bit>

#include "ops/norm/layouts.h"
#include "ops/norm/planner.h"
#include "ops/norm/regimes.h"

namespace lathe::norm {
namespace {

jit::Specialisation specialise(const jit::Kernel& kernel) {
  constexpr std::array kGateNames{"", "_silu", "_sigmoid", "_silubefore"};
  const auto [layout, options, early] = kernel.config<ForwardConfig>();
  const char* op = forward_name(kind_of(options));
  const std::string name = concat(
      op, shape_name(layout),
      parameter_name(options.weight_offset != 0 ? "1w" : "w", options.weight, layout),
      parameter_name("b", options.bias, layout), options.residual != 0 ? "_add" : "",
      kGateNames.at(static_cast<std::size_t>(options.gate)),
      options.round_twice != 0 ? "_twice" : "", layout_name(layout), early != 0 ? "_early" : "");
  const auto initializer = jit::Initializer()
                               .add("layout", initializer_of(layout))
                               .add("options", jit::Initializer()
                                                   .add("centred", options.centred)
                                                   .add("weight", "DType", options.weight)
                                                   .add("bias", "DType", options.bias)
                                                   .add("weight_offset", options.weight_offset)
                                                   .add("residual", options.residual)
                                                   .add("gate", "norm::Gate", options.gate)
                                                   .add("round_twice", options.round_twice))
                               .add("early", early);
  return {op, name, initializer.text()};
}

constexpr jit::KernelTemplate kTemplate{"norm/forward.cuh",
                                        "norm::forward",
                                        "norm::ForwardConfig",
                                        "norm::ForwardParams",
                                        sizeof(ForwardParams),
                                        specialise,
                                        true};

int rows_held(const ForwardOptions& options) {
  return 1 + options.residual + (options.gate == Gate::none ? 0 : 1);
}

// An upper estimate, which the tests hold against ptxas's reports.
int registers_needed(const ForwardConfig& config) {
  const auto& [layout, options, early] = config;
  const int parameters =
      parameter_registers(layout, options.weight) + parameter_registers(layout, options.bias);
  const int fixed = 24 + (layout.dtype == DType::f64 ? 16 : 0) +
                    (layout.cut == Cut::aligned ? 0 : 8) + (options.gate == Gate::none ? 0 : 24);
  return fixed + 4 * rows_held(options) * layout.slots() + 4 * layout.items +
         parameters * (early != 0 ? layout.items : 1);
}

}  // namespace

const char* forward_name(Kind kind) { return kind == Kind::rms ? "rms_norm" : "layer_norm"; }

// The general rule serves where no regime does. With many rows, prefetched into L2, most layouts
// are within 3% of the best.
ForwardConfig choose(const ForwardProblem& problem, const jit::Architecture& architecture) {
  for (auto config = config_by_regime(problem); config && config->early >= 0; --config->early) {
    if (objection(*config, architecture) == nullptr) return *config;
  }
  constexpr int kWideBlock = 256;
  const int max_cluster = std::min(architecture.max_cluster, jit::kPortableCluster);
  const int vectors = problem.vectors();
  // Peeling costs each thread the same, so it pays to have fewer of them (15% at 131072x100).
  // This looks at the width alone, since with batch_invariant the address must not matter.
  const bool ragged = problem.hidden * size_of(problem.dtype) % kWordBytes != 0;
  // The rows are rounded up to a power of two, so that warm-up meets every Config.
  const bool many = problem.batch_invariant ||
                    std::bit_ceil(static_cast<u64>(problem.rows)) * vectors > (1 << 17);
  int items = vectors <= kWarpSize && !ragged ? 1 : 2;
  // A row of up to four vectors a lane stays in one warp, and needs no barrier.
  if (many && vectors > 2 * kWarpSize && vectors <= 4 * kWarpSize && !ragged) items = 4;
  if (many && ragged && vectors > 8 * kWarpSize) items = 4;
  // LayerNorm's two rounds make a cluster dearer (5% at 2048x16384).
  if (many && problem.options.centred != 0 && vectors > 2 * kWideBlock) items = 4;

  const int cluster = fit_cluster(problem, items * kWideBlock, max_cluster);
  for (; items <= 16; items *= 2) {
    const RowLayout layout = fit_layout(problem, items, cluster);
    if (layout.threads > kWideBlock && items < 16) continue;
    for (const int early : {1, 0}) {
      const int block = layout.threads <= kWarpSize ? kWideBlock : many ? 128 : 0;
      const ForwardConfig config{fill_block(layout, block), problem.options, early};
      // Both cuts must fit, or the layout could depend on the address.
      ForwardConfig misaligned = config;
      if (problem.batch_invariant) misaligned.layout.cut = Cut::fixed;
      if (objection(misaligned, architecture) == nullptr) return config;
    }
  }
  return {tiled_layout(problem, rows_held(problem.options) == 1 ? 512 : 256, 2, max_cluster),
          problem.options, 0};
}

std::uint32_t rows_ahead(const ForwardProblem& problem) {
  const std::int64_t row_bytes =
      std::int64_t{rows_held(problem.options)} * problem.hidden * size_of(problem.dtype);
  return static_cast<std::uint32_t>(ceil_div<std::int64_t>(kPrefetchBytes, row_bytes));
}

std::vector<ForwardConfig> candidates(const ForwardProblem& problem) {
  const bool has_parameters =
      problem.options.weight != DType::none || problem.options.bias != DType::none;
  std::vector<ForwardConfig> configs;
  for (const RowLayout& layout : candidate_layouts(problem, {64, 128, 256})) {
    configs.push_back({layout, problem.options, 0});
    if (has_parameters) configs.push_back({layout, problem.options, 1});
  }
  return configs;
}

const char* objection(const ForwardConfig& config, const jit::Architecture& architecture) {
  if (const char* reason = objection(config.layout, architecture)) return reason;
  if (config.early > 1) return "early must be 0 or 1";
  if (registers_needed(config) > register_budget(config.layout, 1)) {
    return "the row would not fit in the registers";
  }
  return nullptr;
}

std::array<ops::Knob, 5> knobs(ForwardConfig& config) {
  return {{{"threads", &config.layout.threads},
           {"items", &config.layout.items},
           {"cluster", &config.layout.cluster},
           {"rows", &config.layout.rows},
           {"early", &config.early}}};
}

ops::Plan plan(const ForwardProblem& problem, const ForwardConfig& config,
               const jit::Target& /*target*/) {
  const RowLayout& layout = config.layout;
  ops::Plan result;
  result.add({kTemplate, config, layout.block_threads(), layout.cluster, layout.reducer_bytes()},
             ceil_div<std::int64_t>(problem.rows, layout.rows) * layout.cluster);
  return result;
}

}  // namespace lathe::norm
