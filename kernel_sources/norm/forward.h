// What the host and the forward norm kernel agree on.
#pragma once

#include "common/quant.h"
#include "common/row_layout.h"
#include "norm/gate.h"

namespace lathe::norm {

struct ForwardOptions {
  int centred;  // LayerNorm
  DType weight;
  DType bias;
  int weight_offset;
  int residual;
  Gate gate;
  int round_twice;
  DType sum;  // of the residual and of x + residual
  DType out;
  QuantConfig quant = {};
  int joined = 0;  // neighbouring rows under one scale, if that is more than one
};

struct ForwardConfig {
  RowLayout layout;
  ForwardOptions options;
  int early;  // load weight and bias beside the row: less latency, more registers

  // Where a row is one group, that needs no more lanes than the row has.
  constexpr bool row_is_group() const {
    return options.quant.group == layout.hidden && layout.teams() == 1 && layout.tiles() == 1;
  }

  // A block takes just one token's rows if they are joined, and the rest of its rows idle.
  constexpr int block_rows() const { return options.joined != 0 ? options.joined : layout.rows; }
  constexpr RowLayout whole_block() const {
    return {layout.hidden, layout.dtype, 0, layout.cut, layout.block_threads(), 1, 1, 1};
  }
  constexpr int shared_bytes() const {
    return layout.reducer_bytes() + (options.joined != 0 ? whole_block().reducer_bytes() : 0);
  }
};

struct ForwardParams {
  RowView x;
  RowView y;
  RowView weight;
  RowView bias;
  RowView residual;
  RowView residual_out;
  RowView gate;
  void* mean;
  void* rstd;
  void* variance;
  double eps;
  u32 rows;
  u32 tokens_ahead;  // how far ahead a row prefetches for another
  RowAxes axes;
  u32 token_rows;  // that lie side by side in one row of codes
  QuantParams quant;
};

}  // namespace lathe::norm
