// Works out the M and N of a cut segment, which acts on a state as S M + N.
//
// It goes from the last chunk to the first, with X the transposed M of the chunks behind it:
//
//   Z = ((X K^T) to_end) T B,   N^T += Z V,   X = gamma_C X - (Z gamma) K
//
// So N is a plain sum. Forwards it would be a second state, at twice the cost.
#pragma once

#include "delta/prefill/rows.cuh"

namespace lathe::delta {

// 64 rows of X and of N^T.
template <PrefillConfig C>
class Summary {
  using Rows = ScaledRows<C>;
  using Multiplier = typename Rows::Multiplier;
  // Z is at most about 4, and meets V in V's dtype. This keeps small ones within fp16's range.
  static constexpr float kLift = C.shape.dtype == DType::f16 ? 4096 : 1;

 public:
  LATHE_INLINE explicit Summary(u32 panel)
      : row_(static_cast<int>(panel * kChunk + warp_in_group() * kTileSide + Sums::row(0))) {
    // The rows past K stay zero. The shuffle keeps the rest from being worked out ahead and spilt.
    const int own = row_ < C.shape.key_dim ? row_ - static_cast<int>(Sums::column(0)) : -64;
    const int diagonal = static_cast<int>(ptx::shuffle(own, static_cast<int>(lane_index())));
#pragma unroll
    for (int i = 0; i < 32 * Rows::kPanels; ++i) {
      const int offset = i / 4 * 8 + i % 2 - 8 * Sums::half(i);
      const bool is_one = offset == diagonal && i / 4 * 8 < C.shape.key_dim;
      x_.panels[i / 32].values[i % 32] = is_one ? 1 : 0;
    }
  }

  LATHE_INLINE void step(Stage<C> stage) {
    const ChunkVectors& decays = stage.vectors();
    Sums work;
    typename Rows::Rounded rounded;
    Largest<DType::f16> largest;
    x_.round(rounded, [&](int first) {
      Rows::multiply(work, rounded, stage.k(), first);
#pragma unroll
      for (int i = 0; i < Rows::kRounded * kTiles; ++i)
        largest.add(rounded[i / kTiles][i % kTiles]);
    });
    const bool adapts = x_.doubts(largest.sizes());
    Multiplier::template wait<0>(work);
    if (adapts) scale_sums(work, x_.adapt(x_.largest()));

    Tile tiles[kTiles];
    round_tiles(tiles, [&](int i) { return work.values[i] * decays.to_end.for_sum(i); });
    Multiplier::begin(tiles);
    Multiplier::template start<Turn::transposed>(work, tiles, stage.inverse(), false);
    Multiplier::commit();
    const float kept = decays.from_start[kChunk - 1];
    x_.scale({{kept, kept}});
    Multiplier::template wait<0>(work);

    round_tiles(tiles, [&](int i) { return -work.values[i] * decays.from_start.for_sum(i); });
    x_.add(tiles, stage.k());
    const RowPair lifted = x_.down() * RowPair{{kLift, kLift}};
    Tile z[kTiles];
    round_tiles<C.shape.dtype>(z, [&](int i) { return work.values[i] * lifted.for_sum(i); });
    Multiplier::begin(z, n_);
#pragma unroll
    for (int i = 0; i < C.summed_panels(); ++i)
      Multiplier::template start<Turn::transposed, C.shape.dtype>(n_[i], z, stage.summed() + i,
                                                                  true);
    Multiplier::commit();
    Multiplier::template wait<0>(x_.panels, n_);
  }

  LATHE_INLINE void store(const PrefillParams& p, const Work<C>& work) const {
    if (row_ >= C.carry_columns()) return;
    const auto put = [&](u32 panel, const Sums& sums, const RowPair& factors) {
      float* first = reinterpret_cast<float*>(
                         carry_row<C>(p, work.index, work.head, panel * kChunk + Sums::column(0))) +
                     row_;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        ptx::store(first + ((i / 4 * 8 + i % 2) * C.carry_columns() + 8 * Sums::half(i)),
                   sums.values[i] * factors.for_sum(i));
      }
    };
#pragma unroll
    for (int i = 0; i < C.summed_panels(); ++i) {
      if (work.first_summed + i < C.value_panels())
        put(work.first_summed + i, n_[i], {{1 / kLift, 1 / kLift}});
    }
#pragma unroll
    for (int i = 0; i < Rows::kPanels; ++i) {
      if (work.first_summed == 0) put(C.value_panels() + i, x_.panels[i], x_.down());
    }
  }

 private:
  int row_;  // the lane's first
  Rows x_;
  Sums n_[C.summed_panels()] = {};
};

template <PrefillConfig C>
LATHE_INLINE void summarise_segments(const PrefillParams& p, u32 group) {
  Stage<C> stage = Stage<C>::free_all();
  const u32 count = Work<C>::count(p);
#pragma unroll 1
  for (u32 number = ptx::block_index(); number < count; number += ptx::block_count()) {
    Work<C> work(p, number);
    work.make_uniform();
    if (!work.runs()) continue;
    Summary<C> summary(work.first_panel + group);
#pragma unroll 1
    for (int done = 0; done < work.segment.length; done += kChunk) {
      stage.wait_until_ready();
      summary.step(stage);
      stage.mark_free();
      stage = stage.template after<1>();
    }
    summary.store(p, work);
  }
}

}  // namespace lathe::delta
