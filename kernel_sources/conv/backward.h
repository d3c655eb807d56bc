// What the host and the convolution's backward kernel agree on.
#pragma once

#include "conv/conv.h"

namespace lathe::conv {

struct BackwardConfig {
  ConvShape shape;
  int aligned;  // x, dy, dx and the parameters move in vectors
  int threads;
  int vector;  // channels for each thread
  int ahead;   // tokens that a thread loads at once

  constexpr int blocks_per_part() const { return ceil_div(shape.channels, threads * vector); }

  // Partial sums of a gradient, in fp32, have rows of whole words.
  constexpr int weight_row() const { return round_up(shape.channels * shape.width, 4); }
  constexpr int bias_row() const { return round_up(shape.channels, 4); }
};

// All tokens count as one run, of which each part takes `part_tokens`.
struct BackwardParams {
  TokenView x;
  TokenView dy;
  TokenView dx;  // may be null, and so may each of the partial sums and windows
  const char* weight;
  const char* bias;
  float* partial_dweight;  // [part][channel][width]
  float* partial_dbias;
  Sequences sequences;  // from the initial windows, to their gradients
  StateView dfinal;
  int all_tokens;
  int part_tokens;
};

}  // namespace lathe::conv
