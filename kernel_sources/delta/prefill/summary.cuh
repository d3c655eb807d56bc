// Works out the M and N of a cut segment, which acts on a state as S M + N.
//
// It goes from the last chunk to the first, with X the transposed M of the chunks behind it:
//
//   Z = ((X K^T) to_end) T B,   N^T += Z V,   X = gamma_C X - (Z gamma) K
//
// So N is a plain sum. Forwards it would be a second state, at twice the cost.
#pragma once

#include "delta/prefill/helpers.cuh"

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
    x_.set_identity(row_);
  }

  LATHE_INLINE void step(Stage<C> stage) {
    const ChunkVectors& decays = stage.vectors();
    Sums work;
    typename Rows::Rounded rounded;
    Largest<DType::f16> largest;
    x_.round(rounded, [&](int first) {
      Rows::multiply(work, rounded, stage.lasting_k(), first);
#pragma unroll
      for (int i = 0; i < Rows::kRounded * kTiles; ++i)
        largest.add(rounded[i / kTiles][i % kTiles]);
    });
    const bool adapts = x_.doubts(largest.sizes());
    Multiplier::template wait<0>(work);
    if (adapts) scale_sums(work, x_.adapt());

    Tile tiles[kTiles];
    const Sums to_end = token_factors<C>(decays.to_end);
    round_tiles(tiles, [&](int i) { return work.values[i] * to_end.values[i]; });
    Multiplier::begin(tiles);
    Multiplier::template start<Turn::transposed>(work, tiles, stage.inverse(), false);
    Multiplier::commit();
    x_.decay(stage, decays.kept());
    Multiplier::template wait<0>(work);

    const Sums gamma = token_factors<C>(decays.from_start);
    round_tiles(tiles, [&](int i) { return -work.values[i] * gamma.values[i]; });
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

  LATHE_INLINE void store(const Carry<C>& carry, u32 first_summed) {
    if (row_ >= C.carry_columns()) return;
#pragma unroll
    for (int panel = 0; panel < C.summed_panels(); ++panel) {
      if (first_summed + panel >= C.value_panels()) continue;
      float* first =
          reinterpret_cast<float*>(carry.row((first_summed + panel) * kChunk + Sums::column(0))) +
          row_;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        ptx::store(first + ((i / 4 * 8 + i % 2) * C.carry_columns() + 8 * Sums::half(i)),
                   n_[panel].values[i] / kLift);
      }
    }
    if (first_summed == 0) x_.store_as_factors(carry, row_ / kChunk);
  }

 private:
  int row_;  // the lane's first
  Rows x_;
  Sums n_[C.summed_panels()] = {};
};

template <PrefillConfig C>
LATHE_INLINE void summarise_segments(const PrefillParams& p, u32 group) {
  Stage<C> stage = Stage<C>::free_all();
  const u32 count = uniform(Work<C>::count(p));
#pragma unroll 1
  for (u32 number = ptx::block_index(), next; number < count; number = next) {
    Summary<C> summary(number % C.row_blocks() * C.groups + group);
    do {
      wait_for_chunk(stage, group);
      summary.step(stage);
      next = uniform(stage.vectors().next_work);
      stage.mark_free();
      stage = stage.template after<1>();
    } while (next == kSameWork);
    const Work<C> work(p, number);
    summary.store(work.carry(p), work.first_summed());
  }
}

template <PrefillConfig C>
LATHE_INLINE void summarise(const PrefillParams& p) {
  run_pipeline<C>(p, [&](u32 group) { summarise_segments<C>(p, group); });
}

}  // namespace lathe::delta
