// How the rows of a matrix are dealt out to threads. Shared by planners and kernels.
//
// A row is cut into vectors of 16 bytes. `threads` threads in each of `cluster` blocks share a row,
// and take its vectors in turn until each holds `items`. A row longer than that is visited one tile
// at a time. A team is the part of a row's threads that lies in one warp.
#pragma once

#include "common/types.h"

namespace lathe {

enum class Cut : int {
  // Every row starts and ends on a 16-byte boundary.
  aligned,
  // The vectors begin where the output's address is aligned. The row's two ends, of one to two
  // vectors each, are dealt out as single elements.
  peeled,
  // The vectors begin at the first element, and move element by element where that is misaligned.
  // It is slower than peeling, but the order of a sum does not depend on the row's address.
  fixed,
};

struct RowLayout {
  int hidden;   // elements in a row
  DType dtype;  // of the rows
  int batched;  // the rows have a third axis, outside the tokens
  Cut cut;
  int threads;  // a power of two below 32, or a multiple of 32
  int items;
  int cluster;
  int rows;  // side by side in one block

  constexpr int vector() const { return kWordBytes / size_of(dtype); }
  constexpr int padded_hidden() const { return round_up(hidden, vector()); }

  constexpr int vectors() const {
    return cut == Cut::peeled ? larger(hidden / vector() - 2, 1) : ceil_div(hidden, vector());
  }

  // Elements of the peeled ends that one thread holds, as one more item after its vectors.
  constexpr int ends() const {
    return cut == Cut::peeled ? ceil_div(smaller(hidden, 4 * vector()), threads * cluster) : 0;
  }

  constexpr int slots() const { return cut == Cut::peeled ? items + 1 : items; }
  constexpr int team() const { return smaller(threads, kWarpSize); }
  constexpr int teams() const { return threads / team() * cluster; }
  constexpr int tile_vectors() const { return threads * cluster * items; }
  constexpr int tiles() const { return ceil_div(vectors(), tile_vectors()); }
  constexpr int block_threads() const { return threads * rows; }

  // For RowReducer: two barriers, and two rounds of two sums from each team of each row.
  constexpr int reducer_bytes() const {
    return teams() == 1 ? 0 : 16 + 2 * rows * teams() * 2 * size_of(accumulator_of(dtype));
  }
};

// Rows in memory as [batch, tokens, heads], with strides in bytes.
struct RowView {
  char* data;
  i64 token_stride;
  i64 head_stride;
  i64 batch_stride;
};

struct RowAxes {
  u32 heads;
  u32 tokens;  // only a batched layout needs them
};

}  // namespace lathe
