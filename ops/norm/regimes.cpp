#include "ops/norm/regimes.h"

#include <span>

#include "ops/norm/layouts.h"

namespace lathe::norm {
namespace {

struct Reach {
  int most_rows;
  int most_vectors;
};

struct Recipe {
  int block_vectors;  // a wider row is shared by a cluster; zero asks for the general rule
  int row_threads;    // each thread takes the fewest vectors that keep a block's row within these
  int block_threads;  // a block takes as many rows as fit in these
};

struct ForwardRegime {
  Reach reach;
  Recipe recipe;
  int early;
};

struct BackwardRegime {
  Reach reach;
  Recipe recipe;
  int stages;
  int resident;
};

// No regime reaches a batch-invariant problem, which is planned for more rows than these. Its
// layout must not depend on the cut, and a regime's does.
constexpr int kManyRows = 1 << 30;

// The first regime that reaches a problem serves it. They are fitted to sweeps on an H100, and
// docs/performance.md says how well.
// clang-format off
constexpr ForwardRegime kRmsForward[]{
    {{256, 128}, {}, 0},
    {{32, 192}, {256, 64, 128}, 1},
    {{32, 256}, {}, 0},
    {{32, 384}, {384, 96, 256}, 1},
    {{32, 2048}, {}, 0},
    {{128, 2048}, {1024, 256, 64}, 1},
    {{256, 1024}, {1024, 256, 64}, 1},
    {{256, 2048}, {}, 0},
    {{512, 384}, {384, 128, 64}, 1},
    {{512, 512}, {}, 0},
    {{512, 640}, {640, 640, 64}, 1},
    {{512, 2048}, {640, 128, 64}, 1},
    {{4096, 2048}, {1024, 512, 256}, 1},
};

// LayerNorm holds a bias too. Loaded late, its parameters leave registers for more blocks.
constexpr ForwardRegime kLayerForward[]{
    {{256, 768}, {768, 128, 64}, 1},
    {{64, 2048}, {256, 64, 64}, 1},
    {{256, 1024}, {1024, 256, 64}, 1},
    {{128, 2048}, {}, 0},
    {{256, 2048}, {1024, 128, 64}, 0},
    {{4096, 128}, {256, 32, 128}, 1},
    {{1024, 192}, {256, 32, 128}, 1},
    {{1024, 256}, {}, 0},
    {{1024, 512}, {512, 64, 64}, 0},
    {{512, 640}, {640, 64, 64}, 0},
    {{1024, 896}, {1024, 128, 64}, 0},
    {{1024, 2048}, {640, 128, 64}, 0},
    {{2048, 2048}, {1024, 128, 64}, 0},
    {{4096, 1024}, {}, 0},
    {{4096, 2048}, {1024, 128, 64}, 0},
};

// With few rows, a block's start and its partial rows cost more than its steps.
constexpr BackwardRegime kRmsBackward[]{
    {{16, 2048}, {256, 256, 256}, 2, 4},
    {{64, 2048}, {512, 512, 256}, 2, 2},
    {{128, 1024}, {512, 512, 256}, 3, 1},
    {{256, 1024}, {512, 384, 256}, 2, 2},
    {{512, 768}, {768, 1024, 512}, 2, 1},
    {{kManyRows, 768}, {640, 512, 512}, 2, 2},
    {{4096, 1024}, {256, 128, 256}, 2, 4},
    {{kManyRows, 1024}, {512, 256, 256}, 3, 2},
    {{256, 2048}, {384, 192, 256}, 2, 3},
    {{4096, 2048}, {1536, 640, 256}, 2, 1},
};

constexpr BackwardRegime kLayerBackward[]{
    {{16, 768}, {256, 256, 256}, 2, 3},
    {{32, 1024}, {512, 512, 256}, 2, 1},
    {{32, 2048}, {160, 256, 256}, 2, 2},
    {{128, 384}, {384, 384, 256}, 2, 2},
    {{512, 384}, {384, 256, 512}, 2, 1},
    {{512, 2048}, {768, 1024, 256}, 2, 1},
    {{4096, 512}, {512, 256, 512}, 2, 1},
    {{4096, 640}, {384, 384, 256}, 2, 3},
    {{4096, 2048}, {512, 384, 256}, 2, 2},
};
// clang-format on

template <class Regime>
const Regime* regime_of(const RowProblem& problem, std::span<const Regime> regimes) {
  const std::int64_t rows = planned_rows(problem);
  const int vectors = problem.vectors();
  if (vectors <= 2 * kWarpSize) return nullptr;
  for (const Regime& regime : regimes) {
    if (rows <= regime.reach.most_rows && vectors <= regime.reach.most_vectors)
      return regime.recipe.block_vectors == 0 ? nullptr : &regime;
  }
  return nullptr;
}

RowLayout layout_by(const Recipe& recipe, const RowProblem& problem) {
  const int cluster = fit_cluster(problem, recipe.block_vectors, kPortableCluster);
  RowLayout layout{};
  for (const int items : {1, 2, 3, 4, 6, 8, 16}) {
    layout = fit_layout(problem, items, cluster);
    if (layout.threads <= recipe.row_threads) break;
  }
  return fill_block(layout, cluster == 1 ? recipe.block_threads : 0);
}

}  // namespace

std::optional<ForwardConfig> config_by_regime(const ForwardProblem& problem) {
  using Regimes = std::span<const ForwardRegime>;
  const ForwardRegime* regime =
      regime_of(problem, problem.options.centred != 0 ? Regimes(kLayerForward) : kRmsForward);
  if (regime == nullptr || problem.bare_layout().cut != Cut::aligned) return std::nullopt;
  // The regimes of few rows give each thread more loads, which a residual would double.
  if (problem.options.residual != 0 && planned_rows(problem) <= 128) return std::nullopt;
  return ForwardConfig{layout_by(regime->recipe, problem), problem.options, regime->early};
}

std::optional<BackwardConfig> config_by_regime(const BackwardProblem& problem) {
  using Regimes = std::span<const BackwardRegime>;
  const BackwardRegime* regime =
      regime_of(problem, problem.options.centred != 0 ? Regimes(kLayerBackward) : kRmsBackward);
  if (regime == nullptr) return std::nullopt;
  // Peeling costs each thread the same in every step, so many such rows want fewer threads.
  if (problem.bare_layout().cut != Cut::aligned && planned_rows(problem) > 512) return std::nullopt;
  return BackwardConfig{layout_by(regime->recipe, problem), problem.options, regime->stages,
                        regime->resident};
}

}  // namespace lathe::norm
