// What the host and mHC's staged kernels agree on. They serve any count of streams and any dtype,
// with a launch for each stage: mix, project, gates, collapse. The backward pass begins with the
// same projection.
#pragma once

#include "mhc/mhc.h"

namespace lathe::mhc {

struct StagedConfig {
  Shape shape;
  int backward;  // the projection also gives the streams' products with each other and with dout

  static constexpr int kThreads = 256;
  static constexpr int kBlockTokens = kThreads / kWarpSize * 16;  // of the projection
  static constexpr int kSplitColumns = 512;

  constexpr int splits() const { return ceil_div(shape.hidden, kSplitColumns); }

  // A token's sums: the rows of fn, and then its squares or those products.
  constexpr int projected() const { return shape.projects() ? shape.rows() : 0; }
  constexpr int products() const {
    return backward != 0 ? shape.streams * (shape.streams + 3) / 2 : 1;
  }
  constexpr int sums() const { return projected() + products(); }
  // For streams a <= b. dout counts as one more stream.
  constexpr int product_of(int a, int b) const { return projected() + b * (b + 1) / 2 + a; }

  // Eight rows of fn for one stream and a warp's columns, split in two.
  constexpr int fn_tiles() const { return shape.streams * ceil_div(projected(), kGroupRows); }
  constexpr int fn_shared_bytes() const { return fn_tiles() * 2 * kWarpSize * kWordBytes; }

  // The workspace has [splits, sums, tokens], and then forwards the tokens' pre.
  constexpr int token_bytes() const { return 4 * (splits() * sums() + shape.streams); }
};

}  // namespace lathe::mhc
