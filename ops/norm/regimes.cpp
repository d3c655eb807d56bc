#include "ops/norm/regimes.h"

#include <algorithm>
#include <span>

#include "ops/norm/layouts.h"
#include "ops/norm/planner.h"

namespace lathe::norm {
namespace {

// A table is sorted by vectors and then by rows, and the last regime of a width takes any rows.
constexpr int kAny = static_cast<int>(kMaxRows);

struct ForwardRegime {
  int most_vectors;
  int most_rows;
  int items;
  int cluster;
  int block_threads;
  int early;
};

struct BackwardRegime {
  int most_vectors;
  int most_rows;
  int items;
  int cluster;
  int block_threads;
  int stages;
  int resident;
};

#include "ops/norm/regime_tables.inc"

// A problem with several of these features takes the table of the one that costs most.
std::span<const ForwardRegime> table_of(const ForwardProblem& problem) {
  using Table = std::span<const ForwardRegime>;
  const auto either = [&](Table rms, Table layer) {
    return problem.options.centred != 0 ? layer : rms;
  };
  if (problem.bare_layout().cut != Cut::aligned) return either(kRmsPeeled, kLayerPeeled);
  if (problem.options.gate != Gate::none) return kRmsGated;
  if (problem.options.residual != 0) return either(kRmsResidual, kLayerResidual);
  if (size_of(problem.dtype) > 2) return either(kRmsFp32, kLayerFp32);
  return either(kRms, kLayer);
}

std::span<const BackwardRegime> table_of(const BackwardProblem& problem) {
  using Table = std::span<const BackwardRegime>;
  const auto either = [&](Table rms, Table layer) {
    return problem.options.centred != 0 ? layer : rms;
  };
  if (problem.bare_layout().cut != Cut::aligned)
    return either(kRmsBackwardPeeled, kLayerBackwardPeeled);
  if (size_of(problem.dtype) > 2) return either(kRmsBackwardFp32, kLayerBackwardFp32);
  if (problem.options.residual != 0) return either(kRmsBackwardResidual, kLayerBackwardResidual);
  return either(kRmsBackward, kLayerBackward);
}

// Those of the problem's width.
template <class Problem>
auto regimes_of(const Problem& problem) {
  const auto table = table_of(problem);
  if (problem.batch_invariant) return table.first(0);
  const int vectors = problem.vectors();
  const auto rest = table.subspan(
      std::partition_point(table.begin(), table.end(),
                           [&](const auto& regime) { return regime.most_vectors < vectors; }) -
      table.begin());
  std::size_t count = 0;
  while (count < rest.size() && rest[count].most_vectors == rest.front().most_vectors) ++count;
  return rest.first(count);
}

template <class Problem>
auto regime_of(const Problem& problem) {
  const auto regimes = regimes_of(problem);
  const auto found = std::find_if(regimes.begin(), regimes.end(), [&](const auto& regime) {
    return problem.rows <= regime.most_rows;
  });
  const bool serves =
      found != regimes.end() && (!problem.portable || found->cluster <= jit::kPortableCluster);
  return serves ? &*found : nullptr;
}

template <class Regime>
RowLayout layout_by(const Regime& regime, const RowProblem& problem) {
  return fill_block(fit_layout(problem, regime.items, regime.cluster),
                    regime.cluster == 1 ? regime.block_threads : 0);
}

template <class Problem>
std::vector<std::int64_t> edges_of(const Problem& problem) {
  std::vector<std::int64_t> rows;
  for (const auto& regime : regimes_of(problem)) rows.push_back(regime.most_rows);
  return rows;
}

}  // namespace

std::optional<ForwardConfig> config_by_regime(const ForwardProblem& problem) {
  const ForwardRegime* regime = regime_of(problem);
  if (regime == nullptr) return std::nullopt;
  // At a row or two, sweeps hardly tell one block's layouts apart. Beside PyTorch, one with few
  // threads took 13% longer than the general rule's (1x4096), which has one block up to this width.
  constexpr int kBlockVectors = 512;
  if (problem.rows <= 2 && problem.vectors() <= kBlockVectors && regime->items > 4)
    return std::nullopt;
  return ForwardConfig{layout_by(*regime, problem), problem.options, regime->early};
}

std::optional<BackwardConfig> config_by_regime(const BackwardProblem& problem) {
  const BackwardRegime* regime = regime_of(problem);
  if (regime == nullptr) return std::nullopt;
  return BackwardConfig{layout_by(*regime, problem), problem.options, regime->stages,
                        regime->resident};
}

std::vector<std::int64_t> edges(const ForwardProblem& problem) { return edges_of(problem); }

std::vector<std::int64_t> edges(const BackwardProblem& problem) { return edges_of(problem); }

}  // namespace lathe::norm
