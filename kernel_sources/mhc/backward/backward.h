// What the host and the kernels of mHC's backward pass agree on. Its launches are:
//
//   products  multiplies the streams with each other and with dout, unless `streams` does that too
//   gates     undoes each token's gates, and leaves a record of all that its columns need
//   streams   undoes pre and then post for each column, and adds up the gradients of fn and weight
//   sums      add up what blocks have left of the parameters' and the given gates' gradients
#pragma once

#include "mhc/mhc.h"

namespace lathe::mhc {

struct BackwardConfig {
  Shape shape;
  int warps;  // each has 32 columns
  int stages;
  int single;   // a token's blocks form a cluster, and no launch reads the streams before them
  int only_fn;  // the block has one stream, and gives just the gradient of fn

  static constexpr int kKeptSteps = 48;  // of Sinkhorn
  static constexpr int kThreads = 256;   // of the first two launches

  constexpr bool collapses() const { return shape.kind != Kind::post; }
  constexpr bool has_first_pass() const { return collapses() && single == 0; }
  constexpr int rows() const { return shape.projects() ? shape.rows() : 0; }
  // With more streams, the sums for fn do not fit in the registers, and take a launch of their own.
  constexpr bool sums_fn() const {
    return shape.projects() && (only_fn != 0 || shape.streams <= 4);
  }
  constexpr bool spreads_dz() const { return shape.projects() && only_fn == 0; }

  // A token's record has pre, post, comb and three factors in fp32, and then rho dz in bf16.
  constexpr int post_at() const { return shape.streams; }
  constexpr int comb_at() const { return 2 * shape.streams; }
  constexpr int factors_at() const { return shape.streams * (shape.streams + 2); }
  // Where the cluster is to finish pre's logits, their slopes and their z follow the factors.
  constexpr bool defers_logits() const { return single != 0 && shape.pre_form == PreForm::own; }
  constexpr int slopes_at() const { return factors_at() + 3; }
  constexpr int record_floats() const {
    return round_up(slopes_at() + defers_logits() * 2 * shape.streams, 4);
  }
  constexpr int depth() const { return ceil_div(rows(), 16); }  // in products
  constexpr int record_bytes() const { return 4 * record_floats() + 32 * depth(); }

  // Of streams a <= b. dout counts as one more stream.
  constexpr int product_of(int a, int b) const { return b * (b + 1) / 2 + a; }
  constexpr int products() const { return product_of(shape.streams, shape.streams); }
  constexpr int token_inputs() const { return 2 * rows() + 4 + products() + 2 * factors_at(); }
  constexpr int gates_shared_bytes() const {
    return 4 * kWarpSize * (token_inputs() + kKeptSteps * shape.streams);
  }

  constexpr int threads() const { return warps * kWarpSize; }
  constexpr int columns() const { return warps * kWarpColumns; }
  constexpr int column_blocks() const { return ceil_div(shape.hidden, columns()); }
  // The gradients of post and comb, for one token and block.
  constexpr int gate_sums() const {
    return shape.mixes() && only_fn == 0
               ? round_up(shape.streams * (1 + shape.has_comb() * shape.streams), 4)
               : 0;
  }

  // A stage has a tile's streams, x, dout, the streams' gradients and records. Padding spreads the
  // banks: over the tokens, and for a cluster over a token's inputs and its weighted dout too.
  constexpr int inputs() const {
    return only_fn != 0 ? 1 : 2 * shape.streams + shape.mixes() + collapses();
  }
  constexpr int pitch() const { return columns() * size_of(shape.dtype) + kWordBytes; }
  constexpr int input_bytes() const { return kTile * pitch() + single * kWordBytes; }
  constexpr int records_at() const { return inputs() * input_bytes(); }
  constexpr int stage_bytes() const { return round_up(records_at() + kTile * record_bytes(), 128); }
  constexpr int fn_at() const { return stages * stage_bytes(); }
  constexpr int gate_sums_at() const {
    return fn_at() + (spreads_dz() ? threads() * 2 * shape.streams * depth() * kWordBytes : 0);
  }
  constexpr int inbox_at() const { return gate_sums_at() + 2 * 4 * warps * kTile * gate_sums(); }
  constexpr int weights_at() const {
    return inbox_at() + 2 * kTile * column_blocks() * 2 * kWordBytes;
  }
  constexpr int weighted_at() const { return round_up(weights_at() + pitch(), 128) - kWordBytes; }
  constexpr int barriers_at() const { return weighted_at() + kTile * pitch(); }
  constexpr int shared_bytes() const {
    return single != 0 ? barriers_at() + kWordBytes : inbox_at();
  }
};

struct SumsConfig {
  int in_flight;  // terms for each thread
};

// `count` sums of `parts` terms each. A sum's terms lie `part_stride` floats apart. The sums lie in
// runs of `run`, which begin `run_stride` apart.
struct SumJob {
  const float* terms;
  char* sums;
  u64 part_stride;
  u32 parts;
  u32 count;
  u32 run;
  u32 run_stride;
  u32 lanes;  // that share a sum: 1, or 32 for many parts
  DType dtype;

  static constexpr u32 kThreads = 256;
  constexpr u32 blocks() const {
    return static_cast<u32>(ceil_div<u64>(u64{count} * lanes, kThreads));
  }
};

struct BackwardParams {
  enum { kFn, kWeight, kBase, kScale, kPost, kComb, kJobs };

  Params forward;  // its outputs but residual_out are their gradients, and may be null
  Tokens dresidual_out;
  Tokens dresidual;
  Tokens dx;
  Tokens dpre;
  float* products;  // [tokens, products]
  char* records;
  float* partial_fn;      // [groups of tokens, rows, streams, hidden]; null if fn is frozen
  float* partial_weight;  // [groups of tokens, hidden]
  float* partial_affine;  // [blocks of gates and then any clusters' warps, rows + 3]
  float* partial_gates;   // [blocks of columns, tokens, gate sums]
  u32 gate_blocks;
  u32 deferring_warps;  // of a cluster, each with a row of partial_affine
  u32 cluster;          // blocks, or 0 if there are no clusters
  SumJob jobs[kJobs];
};

}  // namespace lathe::mhc
