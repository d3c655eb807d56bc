// (B^-1 + L)^-1 for a diagonal B and a strictly lower 64x64 L, by one group. Warp w has the w-th 16
// rows. B may hold zeros, since it is never inverted.
//
// It is forward substitution by blocks, all on tensor cores. Each warp finds its diagonal tile D_w,
// doubling the blocks from 2 to 16 rows by
//
//   [A 0; C D]^-1 = [A^-1 0; -D^-1 C A^-1, D^-1]
//
// After one barrier it finds the rest of its rows alone, from right to left:
//
//   X_w = D_w,   X_j = -(sum over m > j of X_m L_mj) D_j
//
// Every step works on the very fp16 values that are stored, so later entries make up for the
// rounding of earlier ones. Scaling by B afterwards would undo that, and cost 2% on repeated keys.
#pragma once

#include "delta/prefill/pipeline.cuh"

namespace lathe::delta {

// Two 8x8 blocks, which one mma multiplies with two others.
struct BlockPair {
  u32 blocks[2];

  LATHE_INLINE static BlockPair round(const float (&sums)[4]) {
    return {{ptx::round_to_f16_pair(sums[0], sums[1]), ptx::round_to_f16_pair(sums[2], sums[3])}};
  }

  // sums += this other^T
  LATHE_INLINE void multiply(const BlockPair& other, float (&sums)[4]) const {
    ptx::multiply_add(sums, {blocks[0], 0, 0, blocks[1]}, other.blocks[0], other.blocks[1]);
  }

  LATHE_INLINE BlockPair times_transposed(const BlockPair& other) const {
    float sums[4] = {};
    multiply(other, sums);
    return round(sums);
  }
};

// The lane's first row whose key is NaN, too long for fp16, or makes its write overshoot by more
// than its beta shows. The arguments are those of invert_tile, and the diagonal holds -|k|^2.
LATHE_INLINE u32 first_long_key(const Tile& tile, const Pair (&b)[2]) {
  constexpr float kMostGain = 1.5F;  // beta |k|^2
  constexpr float kLongest = 4;      // |k|^2, at any beta
  constexpr float kUnit = 1.03F;     // |k|^2 that passes at any beta
  const u32 row = lane_index() / 4;
  u32 first = kTileSide;
#pragma unroll
  for (int half = 1; half >= 0; --half) {
    const u32 diagonal = tile.quarters[3 * half] >> row % 2 * 16;
    const float beta = row % 2 == 0 ? b[half].values[0] : b[half].values[1];
    const float gain = -unpack<DType::f16>(&diagonal, 0) *
                       smaller(ptx::max(beta, kMostGain / kLongest), kMostGain / kUnit);
    first = gain <= kMostGain ? first : row + 8 * half;
  }
  return row / 2 == lane_index() % 4 ? first : kTileSide;
}

// -L is the part of `tile` below its diagonal. `b` has the lane's columns of B, in each half.
LATHE_INLINE Tile invert_tile(const Tile& tile, const Tile& transposed, const Pair (&b)[2]) {
  const u32 lane = lane_index();
  const u32 row = lane / 4;
  const u32 column = lane % 4 * 2;
  float x[4];
  float x_transposed[4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto [left, right] = b[half].values;
    const float below = left * right * unpack<DType::f16>(tile.quarters, 6 * half);
    const float above = left * right * unpack<DType::f16>(transposed.quarters, 6 * half + 1);
    const bool upper = row == column;
    const bool lower = row == column + 1;
    x[2 * half] = upper ? left : lower ? below : 0;
    x[2 * half + 1] = lower ? right : 0;
    x_transposed[2 * half] = upper ? left : 0;
    x_transposed[2 * half + 1] = upper ? above : lower ? right : 0;
  }
#pragma unroll
  for (u32 size = 2; size < 8; size *= 2) {
    const u32 kept = (row ^ column) / size == 1 && column < row ? ~0U : 0;
    const BlockPair corner{{tile.quarters[0] & kept, tile.quarters[3] & kept}};
    const BlockPair rounded = BlockPair::round(x);
    const BlockPair half_way = BlockPair::round(x_transposed).times_transposed(corner);
    rounded.multiply(half_way, x);
    half_way.multiply(rounded, x_transposed);
  }
  const BlockPair diagonal = BlockPair::round(x);
  const BlockPair half_way =
      BlockPair::round(x_transposed).times_transposed({{tile.quarters[1], 0}});
  const BlockPair corner = BlockPair{{diagonal.blocks[1], 0}}.times_transposed(half_way);
  return {{diagonal.blocks[0], corner.blocks[0], 0, diagonal.blocks[1]}};
}

// The warp's diagonal tile, with NaN from a long key's row on. Those rows of L are cleared, since
// the products would spread their overflow to the earlier ones.
template <bool kSm90>
LATHE_INLINE Tile invert_rows_before(u32 first, Panel lower, int warp, const Pair (&b)[2]) {
  const auto ending_in = [&](Tile tile, u32 bits) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      tile.quarters[i] = Sums::row(2 * i) < first ? tile.quarters[i] : bits;
    return tile;
  };
#pragma unroll 1
  for (int j = 0; j <= warp; ++j)
    lower.store<Turn::plain, kSm90>(warp, j, ending_in(lower.load<Turn::plain>(warp, j), 0));
  ptx::sync_warp();
  const Tile cleared = lower.load<Turn::plain>(warp, warp);
  return ending_in(invert_tile(cleared, lower.load<Turn::transposed>(warp, warp), b), ~0U);
}

// The first of two steps, both in place. `lower` holds -L, then -|k|^2, and whatever above its
// diagonal. B must be exact in fp16. Returns the warp's diagonal tile, with NaN for a long key.
//
// A scan has B = I here, and beta in the rows of L. That costs it a product with beta later on, but
// serves the tiniest beta.
template <PrefillConfig C>
LATHE_INLINE Tile invert_diagonal(Panel lower, GroupPlace place, const TokenVector& b) {
  const int warp = place.warp;
  ptx::sync_warp();
  const Pair* own = b.pairs + warp * kTileSide / 2 + lane_index() % 4;
  const Pair beta[2] = {C.scans != 0 ? Pair{{1, 1}} : own[0], C.scans != 0 ? Pair{{1, 1}} : own[4]};
  const Tile given = lower.load<Turn::plain>(warp, warp);
  Tile diagonal = invert_tile(given, lower.load<Turn::transposed>(warp, warp), beta);
  const u32 long_key = C.scans == 0 ? first_long_key(given, beta) : kTileSide;
  if constexpr (C.shape.channel_decay == 0) {
    if (long_key < kTileSide) diagonal.quarters[0] = ~0U;
  } else if (ptx::ballot(long_key < kTileSide) != 0) [[unlikely]] {
    const u32 first = kTileSide - ptx::largest_in_warp(kTileSide - long_key);
    diagonal = invert_rows_before<C.wgmma != 0>(first, lower, warp, beta);
  }
  lower.store<Turn::plain, C.wgmma != 0>(warp, warp, diagonal);
  sync_group(place.group);
  return diagonal;
}

template <int kWarp>
LATHE_INLINE void substitute_rows(Panel lower, const Tile& diagonal, Tile (&left)[kTiles - 1]) {
#pragma unroll
  for (int j = kWarp - 1; j >= 0; --j) {
    float sum[8] = {};
#pragma unroll
    for (int m = kWarp; m > j; --m)
      multiply_add(sum, m == kWarp ? diagonal : left[m], lower.load_right<Turn::transposed>(m, j));
    float solved[8] = {};
    multiply_add(solved, Tile::round(sum), lower.load_right<Turn::transposed>(j, j));
    left[j] = Tile::round(solved);
  }
}

// The second step: warp w finds its w tiles left of the diagonal, so the first warps end early.
template <bool kSm90>
LATHE_INLINE void substitute(Panel lower, GroupPlace place, const Tile& diagonal) {
  const int warp = place.warp;
  Tile left[kTiles - 1] = {};
  if (warp == 3) {
    substitute_rows<3>(lower, diagonal, left);
  } else if (warp == 2) {
    substitute_rows<2>(lower, diagonal, left);
  } else if (warp == 1) {
    substitute_rows<1>(lower, diagonal, left);
  }
  sync_group(place.group);
#pragma unroll
  for (int j = 0; j < kTiles - 1; ++j)
    lower.store<Turn::plain, kSm90>(warp, j < warp ? j : j + 1, left[j]);
}

}  // namespace lathe::delta
