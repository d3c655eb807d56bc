// What a chunk needs that depends on no state: T B, and the scores Q K^T * Gamma.
//
// T B is the inverse of B^-1 + L, for L = strict_lower(K K^T * Gamma).
#pragma once

#include "delta/prefill_inverse.cuh"

namespace lathe::delta {

// The warp's rows of Gamma. Above the diagonal it is mirrored, and so cannot overflow.
LATHE_INLINE Sums decay_between(const TokenVector& c, int warp) {
  const float rows[2] = {c[warp * kTileSide + Sums::row(0)], c[warp * kTileSide + Sums::row(2)]};
  Sums gamma;
#pragma unroll
  for (int i = 0; i < 32; ++i)
    gamma.values[i] = ptx::exp2(-ptx::size(rows[Sums::half(i)] - c.for_sum(i)));
  return gamma;
}

template <PrefillConfig C>
LATHE_INLINE void solve_chunk(Stage<C> stage) {
  constexpr bool kSm90 = C.wgmma != 0;
  using Multiplier = Products<kSm90>;
  const int warp = static_cast<int>(uniform(warp_in_group()));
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

  // L lies where the scores will.
  multiply_by_keys(stage.k());
  Sums factors = decay_between(gates.log2_decay, warp);
  Multiplier::template wait<0>(sums);
#pragma unroll
  for (int i = 0; i < 32; ++i) factors.values[i] *= sums.values[i];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (tile <= warp)
      stage.scores().template store<Turn::plain, kSm90>(warp, tile, factors.tile(tile));
  }

  if constexpr (C.summarises == 0) multiply_by_keys(stage.q());
  Tile tiles[kTiles];
  invert<kSm90>(stage.scores(), C.groups, warp, gates.beta, tiles);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile)
    stage.inverse().template store<Turn::plain, kSm90>(warp, tile, tiles[tile]);

  if constexpr (C.summarises == 0) {
    Multiplier::template wait<0>(sums);
    factors = decay_between(gates.log2_decay, warp);
    const int diagonal = warp * kTileSide + static_cast<int>(Sums::row(0) - Sums::column(0));
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const bool visible = i / 4 * 8 + i % 2 - 8 * Sums::half(i) <= diagonal;
      factors.values[i] = visible ? factors.values[i] * sums.values[i] : 0;
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) tiles[tile] = factors.tile(tile);
    sync_group(C.groups);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      stage.scores().template store<Turn::plain, kSm90>(warp, tile, tiles[tile]);
  }
  Multiplier::publish();
#pragma unroll
  for (int group = 0; group < C.groups; ++group) stage.mark_ready(group);
}

}  // namespace lathe::delta
