// A chunk's products that depend on no state: -L = -strict_lower(K K^T * Gamma), and the scores
// Q K^T * Gamma.
#pragma once

#include "delta/prefill/rows.cuh"

namespace lathe::delta {

// The warp's rows of Gamma. Above the diagonal it is mirrored, and so cannot overflow.
LATHE_INLINE Sums decay_between(const TokenVector& c, int warp) {
  const RowPair rows = RowPair::of(c, warp);
  Sums gamma;
#pragma unroll
  for (int i = 0; i < 32; ++i)
    gamma.values[i] = ptx::exp2(-ptx::size(rows.for_sum(i) - c.for_sum(i)));
  return gamma;
}

// Starts rows K^T.
template <PrefillConfig C>
LATHE_INLINE void multiply_by_keys(Sums& sums, Stage<C> stage, Panel rows) {
  using Multiplier = Products<C.wgmma != 0>;
  Multiplier::begin();
#pragma unroll
  for (int panel = 0; panel < C.key_panels(); ++panel)
    Multiplier::start(sums, rows + panel, stage.k() + panel, panel > 0);
  Multiplier::commit();
}

// What turns the warp's rows of decayed products of keys into those of -L.
template <PrefillConfig C>
LATHE_INLINE RowPair lower_factors(Stage<C> stage, int warp) {
  const RowPair signs{{-1, -1}};
  return C.scans != 0 ? signs * RowPair::of(stage.vectors().beta, warp) : signs;
}

LATHE_INLINE Tile decayed_tile(const Sums& sums, const Sums& gamma, int tile,
                               const RowPair& factors) {
  float values[8];
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    values[e] =
        ptx::fma(factors.for_sum(e) * sums.values[8 * tile + e], gamma.values[8 * tile + e], 0.0F);
  }
  return Tile::round(values);
}

template <PrefillConfig C>
LATHE_INLINE void store_lower(Stage<C> stage, const Sums& keys, const Sums& gamma, int warp) {
  const RowPair factors = lower_factors(stage, warp);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (tile > warp) continue;
    stage.inverse().template store<Turn::plain, C.wgmma != 0>(
        warp, tile, decayed_tile(keys, gamma, tile, factors));
  }
}

template <PrefillConfig C>
LATHE_INLINE void store_scores(Stage<C> stage, const Sums& queries, const Sums& gamma, int warp) {
  const u32 lane = ptx::hidden(lane_index());
  const u32 visible =
      (lane % 4 * 2 <= lane / 4 ? 0xffffU : 0) | (lane % 4 * 2 < lane / 4 ? 0xffff0000U : 0);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const Tile all = decayed_tile(queries, gamma, tile, {{1, 1}});
    const u32 above = tile < warp ? ~0U : 0;
    const u32 below = tile <= warp ? ~0U : 0;
    const u32 along = above | (below & visible);
    stage.scores().template store<Turn::plain, C.wgmma != 0>(
        warp, tile,
        {{all.quarters[0] & along, all.quarters[1] & below, all.quarters[2] & above,
          all.quarters[3] & along}});
  }
}

// It has the barrier that publishes Q and K, and the gates too if this group made them. The caller
// publishes the scores. `meanwhile` runs once the last product has started.
template <PrefillConfig C, class Meanwhile>
LATHE_INLINE void multiply_keys(Stage<C> stage, int warp, const Meanwhile& meanwhile) {
  using Multiplier = Products<C.wgmma != 0>;
  Sums sums;
  if constexpr (C.helpers == 1) sync_group(C.groups);
  const Sums gamma = decay_between(stage.vectors().log2_decay, warp);
  if constexpr (C.helpers == 2) sync_group(C.groups);
  multiply_by_keys(sums, stage, stage.k());
  Multiplier::template wait<0>(sums);
  store_lower(stage, sums, gamma, warp);
  multiply_by_keys(sums, stage, stage.q());
  meanwhile();
  Multiplier::template wait<0>(sums);
  store_scores(stage, sums, gamma, warp);
}

}  // namespace lathe::delta
