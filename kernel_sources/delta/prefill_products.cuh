// A chunk's products that depend on no state: L = strict_lower(K K^T * Gamma), and the scores
// Q K^T * Gamma.
#pragma once

#include "delta/prefill_pipeline.cuh"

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

// It begins with the barrier that publishes Q, K and the gates.
template <PrefillConfig C>
LATHE_INLINE void multiply_keys(Stage<C> stage) {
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

  const auto store = [&](Panel panel, int tile, const Tile& values) {
    panel.store<Turn::plain, kSm90>(warp, tile, values);
  };
  sync_group(C.groups);

  multiply_by_keys(stage.k());
  const Sums gamma = decay_between(gates.log2_decay, warp);
  const auto decayed = [&](int tile) {
    float values[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] = sums.values[8 * tile + e] * gamma.values[8 * tile + e];
    return Tile::round(values);
  };
  Multiplier::template wait<0>(sums);

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (tile <= warp) store(stage.inverse(), tile, decayed(tile));
  }

  if constexpr (C.summarises == 0) {
    multiply_by_keys(stage.q());
    const u32 visible = (Sums::column(0) <= Sums::row(0) ? 0xffffU : 0) |
                        (Sums::column(1) <= Sums::row(1) ? 0xffff0000U : 0);
    Multiplier::template wait<0>(sums);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Tile all = decayed(tile);
      const u32 above = tile < warp ? ~0U : 0;
      const u32 below = tile <= warp ? ~0U : 0;
      const u32 along = above | (below & visible);
      store(stage.scores(), tile,
            {{all.quarters[0] & along, all.quarters[1] & below, all.quarters[2] & above,
              all.quarters[3] & along}});
    }
    Multiplier::publish();
  }
}

}  // namespace lathe::delta
