#include <limits>

#include "ops/norm/layouts.h"
#include "ops/norm/planner.h"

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
      kGateNames.at(static_cast<std::size_t>(options.gate)), options.round_twice != 0 ? "_twice" : "",
      layout_name(layout), early != 0 ? "_early" : "");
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
  // Left to itself, ptxas saves registers by moving the early loads back behind the row's.
  return {op, name, initializer.text(), early};
}

constexpr jit::KernelTemplate kTemplate{"norm/forward.cuh",    "norm::forward",
                                        "norm::ForwardConfig", "norm::ForwardParams",
                                        sizeof(ForwardParams), specialise};

// An upper estimate, which the tests hold against ptxas's reports.
int registers_needed(const ForwardConfig& config) {
  const auto& [layout, options, early] = config;
  const int rows_held = 1 + options.residual + (options.gate == Gate::none ? 0 : 1);
  const int parameters =
      parameter_registers(layout, options.weight) + parameter_registers(layout, options.bias);
  const int fixed = 24 + (layout.dtype == DType::f64 ? 16 : 0) + (layout.cut == Cut::aligned ? 0 : 8) +
                    (options.gate == Gate::none ? 0 : 8);
  return fixed + 4 * rows_held * layout.slots() + 4 * layout.items +
         parameters * (early != 0 ? layout.items : 1);
}

}  // namespace

const char* forward_name(Kind kind) { return kind == Kind::rms ? "rms_norm" : "layer_norm"; }

ForwardConfig choose(const ForwardProblem& problem, const jit::Architecture& architecture) {
  const int max_cluster = std::min(architecture.max_cluster, 8);
  const int vectors = problem.vectors();
  const bool few = planned_rows(problem) * vectors <= (1 << 17);
  const bool peeled = problem.bare_layout().cut == Cut::peeled;
  const bool light = problem.options.centred == 0 && !peeled;
  int items = vectors <= 32 ? 1 : few || (light && vectors > 128 && vectors <= 512) ? 2 : 4;
  int cluster = 1;
  while (cluster < max_cluster && vectors > cluster * items * 256) cluster *= 2;
  if (vectors > cluster * items * 256) items = 4;
  for (; items <= 16; items *= 2) {
    const RowLayout layout = fill_block(fit_layout(problem, items, cluster), vectors <= 32 ? 256 : 128);
    const ForwardConfig config{layout, problem.options, few ? items <= 2 : problem.options.centred == 0 && cluster == 1 && items <= 4};
    if (objection(config, architecture) == nullptr) return config;
  }
  return {tiled_layout(problem, 512, 2, max_cluster), problem.options, 0};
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
  // No card holds enough rows for a cluster each to pass the grid's limit, but a sweep does.
  const std::int64_t blocks = ceil_div<std::int64_t>(problem.rows, layout.rows) * layout.cluster;
  ops::Plan result;
  result.add({kTemplate, config, layout.block_threads(), layout.cluster, layout.reducer_bytes()},
             static_cast<std::uint32_t>(
                 std::min<std::int64_t>(blocks, std::numeric_limits<std::uint32_t>::max())));
  return result;
}

}  // namespace lathe::norm
