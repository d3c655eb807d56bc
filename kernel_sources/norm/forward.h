// What the host and the forward norm kernel agree on.
#pragma once

#include "common/row_layout.h"

namespace lathe::norm {

// The values are those of lathe_gate.
enum class Gate : int { none, silu, sigmoid, silu_before };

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
};

struct ForwardConfig {
  RowLayout layout;
  ForwardOptions options;
  int early;  // load weight and bias beside the row: less latency, more registers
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
};

}  // namespace lathe::norm
