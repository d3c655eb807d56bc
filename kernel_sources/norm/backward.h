// What the host and the backward norm kernel agree on.
#pragma once

#include "common/row_layout.h"
#include "norm/gate.h"

namespace lathe::norm {

struct BackwardOptions {
  int centred;  // LayerNorm
  DType weight;
  int weight_offset;
  int residual;
  int dx;
  int dweight;
  int dbias;
  Gate gate = Gate::none;
  DType bias = DType::none;  // only a gate's gradient needs it

  constexpr bool is_gated() const { return gate != Gate::none; }
  constexpr bool gates_output() const { return is_gated() && gate != Gate::silu_before; }
  constexpr int inputs() const { return 2 + residual + (is_gated() ? 1 : 0); }
  constexpr int parameter_gradients() const { return dweight + dbias; }
};

struct BackwardConfig {
  RowLayout layout;
  BackwardOptions options;
  int stages;    // rows in flight through shared memory; 0 for a row of several tiles
  int resident;  // blocks that share an SM

  constexpr int stage_words() const {
    return options.inputs() * layout.items * layout.block_threads();
  }

  // After the last row, the stages' memory is ColumnSums' scratch.
  constexpr int shared_bytes() const {
    return layout.reducer_bytes() + stages * stage_words() * kWordBytes;
  }

  // Rows this far apart start at the same offset in a word.
  constexpr u32 period() const { return layout.cut == Cut::peeled ? layout.vector() : 1; }

  // A block takes one group of rows in a step, and they lie a period apart.
  constexpr u32 groups(u32 rows) const {
    const u32 span = period() * layout.rows;
    return rows / span * period() + smaller(rows % span, period());
  }
};

// A part is a block or cluster: it takes every `parts`-th group of rows of one weight head.
// Partial sums are accumulators, laid out as [part][weight head][hidden rounded up to vectors].
struct BackwardParams {
  RowView x;
  RowView dy;
  RowView dresidual;
  RowView dx;
  RowView weight;
  const void* mean;
  const void* spread;  // rstd, or the variance
  void* partial_dweight;
  void* partial_dbias;
  double eps;
  u32 spread_is_variance;
  u32 rows_per_weight;
  u32 weight_heads;  // 1, or all heads
  u32 parts;
  RowAxes axes;
  RowView gate;
  RowView dgate;
  RowView bias;
};

}  // namespace lathe::norm
