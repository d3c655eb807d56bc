// 64 rows of a state in a group's registers, and a chunk's work on them.
#pragma once

#include "delta/prefill_rows.cuh"
#include "delta/prefill_transfer.cuh"

namespace lathe::delta {

template <PrefillConfig C>
class StatePanel {
  using Rows = ScaledRows<C>;
  using Multiplier = typename Rows::Multiplier;

 public:
  // With registers to spare, S Q^T runs while the residual is worked out.
  static constexpr bool kRoomy = C.wgmma != 0 && Rows::kPanels <= 2 && C.groups + C.helpers < 3;
  static constexpr bool kKeepsValues = C.wgmma != 0 && Rows::kPanels <= 2;

  // Takes `rows` rows of kColumns from `first_row` on. The rest is zero.
  template <DType T, int kColumns>
  LATHE_INLINE void load(const char* first_row, int rows, Panel scratch) {
    StateTransfer<T, kColumns>(scratch).load(first_row, rows, state_.panels);
    state_.adapt({});
  }

  template <DType T, int kColumns>
  LATHE_INLINE void store(char* first_row, int rows, Panel scratch) const {
    StateTransfer<T, kColumns>(scratch).store(first_row, rows, [&](int i) {
      return state_.panels[i / 32].values[i % 32] * state_.down().for_sum(i);
    });
  }

  // With rows for columns throughout, so that the state is the operand in registers:
  //
  //   U = (V - gamma S K^T) (T B)^T,   O = gamma S Q^T + U scores^T,   S = gamma_C S + (U to_end) K
  //
  // `values` holds the chunk's V, and gets its O. `meanwhile` runs during the first product. The
  // scales follow V; the state, which can only outgrow it slowly, is looked at if `reviews`.
  template <class Meanwhile>
  LATHE_INLINE void step(Stage<C> stage, Panel values, float scale, bool reviews,
                         const Meanwhile& meanwhile) {
    const ChunkVectors& decays = stage.vectors();
    Tile v[kTiles];
    const auto load_values = [&] {
#pragma unroll
      for (int t = 0; t < kTiles; ++t) v[t] = values.load<Turn::transposed>(t, warp_in_group());
    };
    // Loads that follow a product wait for it.
    load_values();
    Sums gamma;
    if constexpr (kRoomy) gamma = decays.from_start.for_sums();
    Largest<C.shape.dtype> largest;
#pragma unroll
    for (const Tile& tile : v) largest.add(tile);
    Sums work;
    Sums out;
    typename Rows::Rounded rounded;
    state_.round(rounded, [&](int first) {
      Rows::multiply(work, rounded, stage.k(), first);
      Rows::multiply(out, rounded, stage.q(), first);
    });
    const bool adapts = state_.doubts(largest.sizes() * state_.up()) | reviews;
    meanwhile();

    Multiplier::template wait<kRoomy ? 1 : 0>(work);
    if constexpr (!kRoomy) Multiplier::finish(out);
    RowPair change{{1, 1}};
    if (adapts) [[unlikely]] {
      change = state_.adapt(largest.sizes());
      scale_sums(work, change);
      if constexpr (!kRoomy) scale_sums(out, change);
    }
    if constexpr (!kRoomy) gamma = decays.from_start.for_sums();
    if constexpr (!kKeepsValues || C.groups + C.helpers == 4) load_values();
    Tile residual[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      float left[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float scaled = unpack<C.shape.dtype>(v[t].quarters, e) * state_.up().for_sum(e);
        left[e] = ptx::fma(-gamma.values[8 * t + e], work.values[8 * t + e], scaled);
      }
      residual[t] = Tile::round(left);
    }
    const float kept = decays.from_start[kChunk - 1];
    Sums to_end;
    if constexpr (kRoomy) to_end = decays.to_end.for_sums();
    Multiplier::begin(residual);
    Multiplier::template start<Turn::plain>(work, residual, stage.inverse(), false);
    Multiplier::commit();
    state_.scale({{kept, kept}});
    if constexpr (kRoomy) {
      Multiplier::template wait<1>(out);
      if (adapts) scale_sums(gamma, change);
    }
    scale_sums(out, gamma);

    Multiplier::template wait<0>(work);
    Tile u[kTiles];
    round_tiles(u, [&](int i) { return work.values[i]; });
    Multiplier::begin(u, out);
    Multiplier::template start<Turn::plain>(out, u, stage.scores(), true);
    Multiplier::commit();
    if constexpr (!kRoomy) to_end = decays.to_end.for_sums();
    Tile decayed[kTiles];
    round_tiles(decayed, [&](int i) { return work.values[i] * to_end.values[i]; });
    state_.add(decayed, stage.k());
    Multiplier::template wait<1>(out);
    put_output(out, values, scale);
    if constexpr (C.moves_boxes()) Multiplier::publish();
    Multiplier::template wait<0>(state_.panels);
  }

 private:
  LATHE_INLINE void put_output(const Sums& out, Panel values, float scale) const {
    const RowPair factors = RowPair{{scale, scale}} * state_.down();
    Tile tiles[kTiles];
    round_tiles<C.shape.dtype>(tiles, [&](int i) { return out.values[i] * factors.for_sum(i); });
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
      values.store<Turn::transposed, C.wgmma != 0>(t, warp_in_group(), tiles[t]);
  }

  Rows state_;
};

}  // namespace lathe::delta
