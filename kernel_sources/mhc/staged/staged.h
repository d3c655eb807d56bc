// What the host and mHC's staged kernels agree on. They serve any count of streams and any dtype,
// with a launch for each stage: mix, project, gates, collapse.
#pragma once

#include "mhc/mhc.h"

namespace lathe::mhc {

struct StagedConfig {
  Shape shape;

  static constexpr int kThreads = 256;
  static constexpr int kBlockTokens = kThreads / kWarpSize * 16;  // of the projection
  static constexpr int kSplitColumns = 512;

  constexpr int splits() const { return ceil_div(shape.hidden, kSplitColumns); }

  // A token's sums: the rows of fn, and then its squares.
  constexpr int sums() const { return shape.rows() + 1; }

  // Eight rows of fn for one stream and a warp's columns, split in two.
  constexpr int fn_tiles() const { return shape.streams * shape.row_groups(); }
  constexpr int fn_shared_bytes() const { return fn_tiles() * 2 * kWarpSize * kWordBytes; }

  // The workspace has [splits, sums, tokens], and then forwards the tokens' pre.
  constexpr int token_bytes() const { return 4 * (splits() * sums() + shape.streams); }
};

}  // namespace lathe::mhc
