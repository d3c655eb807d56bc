// What a chunk needs that depends on no state: T B, and the scores Q K^T * Gamma.
//
// T B = B (I + strict_lower(K K^T * Gamma) B)^-1, which scales rows where the other form would
// columns.
#pragma once

#include "delta/prefill_inverse.cuh"

namespace lathe::delta {

// Calls visit(tile, values) with the warp's tiles of sums * Gamma, up to the diagonal one. Above
// the diagonal, Gamma may overflow.
template <class Visit>
LATHE_INLINE void for_each_decayed(const Sums& sums, const TokenVector& c, int warp,
                                   const Visit& visit) {
  const float rows[2] = {c[warp * kTileSide + Sums::row(0)], c[warp * kTileSide + Sums::row(2)]};
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (tile > warp) break;
    float values[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      values[e] =
          sums.values[8 * tile + e] * ptx::exp2(rows[Sums::half(e)] - c.for_sum(8 * tile + e));
    }
    visit(tile, values);
  }
}

template <PrefillConfig C>
LATHE_INLINE void solve_chunk(Stage<C> stage) {
  constexpr bool kSm90 = C.wgmma != 0;
  using Multiplier = Products<kSm90>;
  const ChunkVectors& gates = stage.vectors();
  Sums sums;
  const auto multiply_by_keys = [&](Panel rows) {
    Multiplier::begin();
#pragma unroll
    for (int panel = 0; panel < C.key_panels(); ++panel) {
      Multiplier::start(sums, rows + panel, stage.k() + panel, panel > 0);
    }
    Multiplier::commit();
  };
  multiply_by_keys(stage.k());
  const Inverter<kSm90> inverter(stage.inverse(), stage.scores());
  const int warp = inverter.warp();
  Multiplier::template wait<0>(sums);
  for_each_decayed(sums, gates.log2_decay, warp, [&](int tile, float* values) {
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] *= gates.beta.for_sum(8 * tile + e);
    inverter.put(tile, values);
  });

  if constexpr (C.summarises == 0) multiply_by_keys(stage.q());
  Tile inverse[kTiles];
  inverter.solve(
      C.groups,
      {gates.beta[warp * kTileSide + Sums::row(0)], gates.beta[warp * kTileSide + Sums::row(2)]},
      inverse);
  sync_group(C.groups);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    stage.inverse().template store<Turn::plain, kSm90>(warp, tile, inverse[tile]);
    if (C.summarises == 0 && tile > warp)
      stage.scores().template store<Turn::plain, kSm90>(warp, tile, {});
  }
  if constexpr (C.summarises == 0) {
    Multiplier::template wait<0>(sums);
    for_each_decayed(sums, gates.log2_decay, warp, [&](int tile, float* values) {
#pragma unroll
      for (int e = 0; e < 8; ++e)
        values[e] = tile < warp || Sums::column(e) <= Sums::row(e) ? values[e] : 0;
      stage.scores().template store<Turn::plain, kSm90>(warp, tile, Tile::round(values));
    });
  }
  Multiplier::publish();
#pragma unroll
  for (int group = 0; group < C.groups; ++group) stage.mark_ready(group);
}

}  // namespace lathe::delta
