// How the rows of a matrix are dealt out to threads. Shared by planners and kernels.
//
// A row is cut into vectors of 16 bytes, counted from its first element whatever its address.
// `threads` threads in each of `cluster` blocks share a row, and each holds `items` vectors. They
// work in teams of up to a warp: a team owns a run of consecutive vectors, which its lanes take in
// turn. A row longer than all that is visited one tile at a time.
#pragma once

#include "common/types.h"

namespace lathe {

struct RowLayout {
  int hidden;   // elements in a row
  DType dtype;  // of the rows
  int aligned;  // every row starts and ends on a 16-byte boundary
  int threads;  // a power of two below 32, or a multiple of 32
  int items;
  int cluster;
  int rows;  // side by side in one block

  constexpr int vector() const { return kWordBytes / size_of(dtype); }
  constexpr int row_bytes() const { return hidden * size_of(dtype); }
  constexpr int vectors() const { return ceil_div(row_bytes(), kWordBytes); }
  constexpr int team() const { return smaller(threads, kWarpSize); }
  constexpr int teams() const { return threads / team() * cluster; }
  constexpr int team_vectors() const { return team() * items; }
  constexpr int tile_vectors() const { return threads * cluster * items; }
  constexpr int tiles() const { return ceil_div(vectors(), tile_vectors()); }
  constexpr int block_threads() const { return threads * rows; }

  // A misaligned run of vectors touches one more word of memory than it has vectors.
  constexpr int words() const { return aligned != 0 ? items : items + 1; }

  // For RowReducer: two barriers, and two rounds of two sums from each team of each row.
  constexpr int reducer_bytes() const {
    return teams() == 1 ? 0 : 16 + 2 * rows * teams() * 2 * size_of(accumulator_of(dtype));
  }
};

// Rows in memory as [tokens, heads], with strides in bytes.
struct RowView {
  char* data;
  i64 token_stride;
  i64 head_stride;
};

}  // namespace lathe
