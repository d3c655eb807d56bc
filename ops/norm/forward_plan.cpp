#include <algorithm>

#include "ops/norm/forward.h"

namespace lathe::norm {
namespace {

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
  const bool widens = larger(size_of(options.sum), size_of(options.out)) > size_of(layout.dtype);
  return fixed + 4 * layout.batched + (4 * rows_held(options) + (widens ? 8 : 0)) * layout.slots() +
         (options.quant.is_on() ? 16 : 0) + (options.joined != 0 ? 16 : 0) + 4 * layout.items +
         parameters * (early != 0 ? layout.items : 1);
}

// A token's rows side by side, in whole warps.
RowLayout joining(RowLayout layout, int rows) {
  layout.rows = round_up(rows, kWarpSize / layout.team());
  return layout;
}

// The smallest block that has the registers for a token's rows, down to the usual size.
ForwardConfig choose_joined(const ForwardProblem& problem, const ops::Card& card) {
  constexpr int kUsualBlock = 256;
  ForwardConfig chosen{};
  for (int items = 1; items <= kMaxItems; items *= 2) {
    const RowLayout layout = joining(fit_layout(problem.rows, items, 1), problem.options.joined);
    const RowLayout costliest = problem.rows.costliest(layout);
    const auto suits = [&](int early) {
      return Forward::objection({costliest, problem.options, early}, card.architecture) == nullptr;
    };
    const bool is_legal = suits(0);
    if (is_legal || (items == kMaxItems && chosen.layout.items == 0))
      chosen = {layout, problem.options, suits(1) && items <= 2};
    if (is_legal && (layout.block_threads() <= kUsualBlock || items >= 4)) break;
  }
  return chosen;
}

}  // namespace

// Blocks of up to 256 threads hold two or four vectors each, and a cluster takes a longer row.
ForwardConfig Forward::choose(const Problem& problem, const ops::Card& card) {
  constexpr int kUsualBlock = 256;
  constexpr int kWidestBlock = 512;
  if (problem.options.joined != 0) return choose_joined(problem, card);
  const RowProblem& rows = problem.rows;
  const int max_cluster = std::min(card.max_cluster, jit::kPortableCluster);
  const int vectors = rows.vectors();
  const bool many = rows.fill_the_card();
  // This looks at the width alone, since with batch_invariant the address must not matter.
  const bool ragged = rows.is_ragged();
  const bool has_codes = problem.options.quant.is_on();
  // With no prefetch, only loads keep the memory busy, which wide blocks and LayerNorm's two rounds
  // leave too few of. So more of the registers go to the row.
  const bool lives_on_loads = many && !card.architecture.has_bulk_prefetch() &&
                              (problem.options.centred != 0 || vectors > 2 * kUsualBlock);
  // Fewer threads pay where each has the ends to peel, where LayerNorm's two rounds would cross a
  // cluster, and where a row then stays in one warp.
  // So they do for codes with no residual, since so few bytes leave instructions the bound.
  const bool wants_fewer_threads =
      (lives_on_loads && vectors > kUsualBlock) ||
      (has_codes && problem.options.residual == 0 && vectors > 2 * kWarpSize) ||
      (ragged && vectors > kUsualBlock) ||
      (problem.options.centred != 0 && vectors > 2 * kUsualBlock) ||
      (!ragged && vectors > 2 * kWarpSize && vectors <= 4 * kWarpSize);
  const bool is_short = vectors <= kWarpSize / 2 && !ragged && !(many && has_codes);
  int items = is_short ? 1 : many && wants_fewer_threads ? 4 : 2;

  const int cluster = fit_cluster(rows, items * kUsualBlock, max_cluster);
  for (; items <= kMaxItems; items *= 2) {
    RowLayout layout = fit_layout(rows, items, cluster);
    if (layout.threads > kWidestBlock && items < kMaxItems) continue;
    if (layout.threads <= kWarpSize)
      layout = fill_block(layout, !many                         ? 2 * kWarpSize
                                  : has_codes || lives_on_loads ? kUsualBlock / 2
                                                                : kUsualBlock);
    // A wide block has enough loads in flight without the parameters'.
    for (int early = layout.threads <= kUsualBlock && !lives_on_loads; early >= 0; --early) {
      if (objection({rows.costliest(layout), problem.options, early}, card.architecture) == nullptr)
        return {layout, problem.options, early};
    }
  }
  const int threads = rows_held(problem.options) == 1 ? kWidestBlock : kUsualBlock;
  return {tiled_layout(rows, threads, 2, max_cluster), problem.options, 0};
}

std::vector<ForwardConfig> Forward::candidates(const Problem& problem) {
  const bool has_parameters =
      problem.options.weight != DType::none || problem.options.bias != DType::none;
  std::vector<ForwardConfig> configs;
  for (RowLayout layout : candidate_layouts(problem.rows, {64, 128, 256})) {
    if (problem.options.joined != 0) layout = joining(layout, problem.options.joined);
    configs.push_back({layout, problem.options, 0});
    if (has_parameters) configs.push_back({layout, problem.options, 1});
  }
  return configs;
}

const char* Forward::objection(const Config& config, const jit::Architecture& architecture) {
  if (const char* reason = norm::objection(config.layout, architecture)) return reason;
  if (config.early > 1) return "early must be 0 or 1";
  if (config.layout.threads < config.options.quant.group_lanes() && !config.row_is_group())
    return "threads must be at least an eighth of quant_group";
  if (const int rows = config.options.joined;
      rows != 0 && (config.layout.cluster > 1 || config.layout.rows < rows)) {
    return "one block must have all of a token's rows";
  }
  if (registers_needed(config) > register_budget(config.layout, 1)) {
    return "the row would not fit in the registers";
  }
  return nullptr;
}

ops::Plan Forward::plan(const Problem& problem, const Config& config,
                        const jit::Target& /*target*/) {
  const RowLayout& layout = config.layout;
  ops::Plan result;
  result.add({kKernel, config, {layout.block_threads(), layout.cluster, config.shared_bytes()}},
             ceil_div<std::int64_t>(problem.rows.count, config.block_rows()) * layout.cluster);
  return result;
}

void Forward::bind(ops::Call& /*call*/, const Problem& problem, const Config& config,
                   const jit::Target& /*target*/, Params& params) {
  const std::int64_t row_bytes = std::int64_t{rows_held(problem.options)} * config.layout.hidden *
                                 size_of(config.layout.dtype);
  const auto rows_ahead = static_cast<u32>(ceil_div<std::int64_t>(kPrefetchBytes, row_bytes));
  params.tokens_ahead = ceil_div(rows_ahead, params.axes.heads);
}

}  // namespace lathe::norm
