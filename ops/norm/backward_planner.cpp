#include "norm/sum_partials.h"
#include "ops/common/dtype.h"
#include "ops/norm/layouts.h"
#include "ops/norm/planner.h"
#include "ops/norm/regimes.h"

namespace lathe::norm {
namespace {

jit::Specialisation specialise(const jit::Kernel& kernel) {
  const auto [layout, options, stages, resident] = kernel.config<BackwardConfig>();
  const char* op = backward_name(kind_of(options));
  const std::string name =
      concat(op, shape_name(layout),
             parameter_name(options.weight_offset != 0 ? "1w" : "w", options.weight, layout),
             options.residual != 0 ? "_add" : "", options.dx != 0 ? "_dx" : "",
             options.dweight != 0 ? "_dw" : "", options.dbias != 0 ? "_db" : "",
             layout_name(layout), "_s", stages, "_x", resident);
  const auto initializer = jit::Initializer()
                               .add("layout", initializer_of(layout))
                               .add("options", jit::Initializer()
                                                   .add("centred", options.centred)
                                                   .add("weight", "DType", options.weight)
                                                   .add("weight_offset", options.weight_offset)
                                                   .add("residual", options.residual)
                                                   .add("dx", options.dx)
                                                   .add("dweight", options.dweight)
                                                   .add("dbias", options.dbias))
                               .add("stages", stages)
                               .add("resident", resident);
  return {op, name, initializer.text(), resident};
}

jit::Specialisation specialise_sum(const jit::Kernel& kernel) {
  const auto [accumulator, first, second] = kernel.config<SumConfig>();
  const std::string name =
      concat("norm_sum_partials_", ops::name_of(accumulator), "_to_", ops::name_of(first),
             second == DType::none ? "" : concat("_", ops::name_of(second)));
  const auto initializer = jit::Initializer()
                               .add("accumulator", "DType", accumulator)
                               .add("first", "DType", first)
                               .add("second", "DType", second);
  return {"norm_backward", name, initializer.text()};
}

constexpr jit::KernelTemplate kTemplate{"norm/backward.cuh",    "norm::backward",
                                        "norm::BackwardConfig", "norm::BackwardParams",
                                        sizeof(BackwardParams), specialise};

constexpr jit::KernelTemplate kSumTemplate{"norm/sum_partials.cuh", "norm::sum_partials",
                                           "norm::SumConfig",       "norm::SumParams",
                                           sizeof(SumParams),       specialise_sum};

// An upper estimate, which the tests hold against ptxas's reports.
int registers_needed(const BackwardConfig& config) {
  const RowLayout& layout = config.layout;
  const BackwardOptions& options = config.options;
  const int unpacked = parameter_registers(layout, accumulator_of(layout.dtype));
  const int vectors_held =
      2 + options.parameter_gradients() + (options.weight == DType::none ? 0 : 1);
  const int fixed =
      24 + (layout.dtype == DType::f64 ? 16 : 0) + (layout.cut == Cut::aligned ? 0 : 16);
  return fixed + 8 * layout.ends() +
         layout.items * (unpacked * vectors_held + 4 * options.residual);
}

}  // namespace

const char* backward_name(Kind kind) {
  return kind == Kind::rms ? "rms_norm_backward" : "layer_norm_backward";
}

// Where no regime serves, an SM wants as many threads as its registers allow, up to 1024, in the
// smallest cluster that holds the row. Where that leaves few, a third stage saves up to 22%.
BackwardConfig choose(const BackwardProblem& problem, const jit::Architecture& architecture) {
  const int portable_cluster = std::min(architecture.max_cluster, jit::kPortableCluster);
  // With batch_invariant, the order of sums must not depend on the card's groups of SMs either.
  const int max_cluster =
      problem.portable || problem.batch_invariant ? portable_cluster : architecture.max_cluster;
  const int vectors = problem.vectors();
  const auto is_legal = [&](BackwardConfig config) {
    // Both cuts must fit, or the layout could depend on the address.
    if (problem.batch_invariant) config.layout.cut = Cut::fixed;
    return objection(config, architecture) == nullptr;
  };
  for (auto config = config_by_regime(problem); config && config->resident > 0;
       --config->resident) {
    if (is_legal(*config)) return *config;
  }
  for (int cluster = 1; cluster <= max_cluster; cluster *= 2) {
    for (const int items : {vectors <= kWarpSize ? 1 : 2, 4}) {
      const RowLayout layout =
          fill_block(fit_layout(problem, items, cluster), cluster == 1 ? 256 : 0);
      for (int resident = std::min(4, 1024 / layout.block_threads()); resident > 0; --resident) {
        for (const int stages : {3, 2}) {
          // There it gains LayerNorm nothing, and costs 20% at 6656 and 7168 columns.
          const bool is_wide = resident == 1 && layout.block_threads() >= 384;
          if (stages == 3 && is_wide && problem.options.centred != 0) continue;
          const BackwardConfig config{layout, problem.options, stages, resident};
          if (is_legal(config)) return config;
        }
      }
    }
  }
  BackwardConfig tiled{tiled_layout(problem, 256, 2, portable_cluster), problem.options, 0, 2};
  if (!is_legal(tiled)) tiled.layout.items = 1;
  return tiled;
}

std::vector<BackwardConfig> candidates(const BackwardProblem& problem) {
  std::vector<BackwardConfig> configs;
  for (const RowLayout& layout : candidate_layouts(problem, {256, 512})) {
    for (const int resident : {1, 2, 3, 4}) {
      if (layout.tiles() > 1 && resident < 3)
        configs.push_back({layout, problem.options, 0, resident});
      // An SM with few threads idles, and a cluster is worth its cost only to wide blocks.
      const int least_threads = layout.cluster == 1 ? 1 : 128;
      if (layout.tiles() > 1 || layout.threads < least_threads ||
          layout.block_threads() * resident < 256)
        continue;
      for (const int stages : {2, 3})
        configs.push_back({layout, problem.options, stages, resident});
    }
  }
  return configs;
}

const char* objection(const BackwardConfig& config, const jit::Architecture& architecture) {
  using jit::kSystemSharedBytes;
  if (const char* reason = objection(config.layout, architecture)) return reason;
  if (config.layout.tiles() > 1 ? config.stages != 0 : config.stages < 2 || config.stages > 8) {
    return "stages must be from 2 to 8, or 0 for a row of several tiles";
  }
  if (config.resident < 1 || config.resident > 16 ||
      config.resident * config.layout.block_threads() > architecture.threads_per_sm) {
    return "that many blocks cannot be resident on an SM";
  }
  if (config.resident * (config.shared_bytes() + kSystemSharedBytes) >
      architecture.max_shared_bytes + kSystemSharedBytes) {
    return "the stages would not fit in shared memory";
  }
  if (registers_needed(config) > register_budget(config.layout, config.resident)) {
    return "the row would not fit in the registers";
  }
  return nullptr;
}

std::array<ops::Knob, 6> knobs(BackwardConfig& config) {
  return {{{"threads", &config.layout.threads},
           {"items", &config.layout.items},
           {"cluster", &config.layout.cluster},
           {"rows", &config.layout.rows},
           {"stages", &config.stages},
           {"resident", &config.resident}}};
}

std::uint32_t count_parts(const BackwardProblem& problem, const BackwardConfig& config,
                          const jit::Target& target) {
  const RowLayout& layout = config.layout;
  // A cluster must lie within one group of SMs, which leaves some of each group unused.
  const int sm_count = layout.cluster > 2 ? target.sm_count * 7 / 8 : target.sm_count;
  auto room = static_cast<u32>(sm_count * config.resident / layout.cluster / problem.weight_heads);
  // A multiple of the period keeps a block's rows at one offset in a word.
  if (room > config.period()) room -= room % config.period();
  const u32 groups = config.groups(static_cast<u32>(ceil_div(problem.rows, problem.weight_heads)));
  return std::min(groups, std::max(room, 1U));
}

// With few parts, narrow blocks would leave most threads idle, and fill the SMs that the next
// launch needs (a quarter of the time at 3x11008).
std::uint32_t sum_block_bits(const BackwardProblem& problem, std::int64_t parts,
                             const jit::Target& target) {
  const std::int64_t words = partial_words(problem) * problem.options.parameter_gradients();
  u32 bits = SumConfig::kLeastBits;
  while (bits < SumConfig::kMostBits && words >> bits > target.sm_count / 2 &&
         parts <= std::int64_t{SumConfig::kInFlight} * SumConfig::shares(bits + 1)) {
    ++bits;
  }
  return bits;
}

ops::Plan plan(const BackwardProblem& problem, const BackwardConfig& config,
               const jit::Target& target) {
  const RowLayout& layout = config.layout;
  const std::int64_t parts = count_parts(problem, config, target);
  ops::Plan result;
  if (parts > 0) {
    result.add({kTemplate, config, layout.block_threads(), layout.cluster, config.shared_bytes()},
               static_cast<std::uint32_t>(parts * problem.weight_heads * layout.cluster));
  }
  const int gradients = problem.options.parameter_gradients();
  if (gradients == 0) return result;

  const DType accumulator = accumulator_of(layout.dtype);
  const SumConfig sum{accumulator, problem.dweight == DType::none ? problem.dbias : problem.dweight,
                      gradients == 2 ? problem.dbias : DType::none};
  const std::int64_t words = partial_words(problem);
  const std::int64_t block_words = std::int64_t{1} << sum_block_bits(problem, parts, target);
  result.add({kSumTemplate, sum, SumConfig::kThreads, 1, SumConfig::kSharedBytes},
             gradients * ceil_div(words, block_words));
  result.workspace_bytes = gradients * parts * words * kWordBytes;
  return result;
}

}  // namespace lathe::norm
