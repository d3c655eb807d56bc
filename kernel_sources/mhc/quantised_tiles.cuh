// Quantises the results of a single launch. Where a scale spans several blocks, a result waits a
// round for their maxima, which hides the exchange. With nothing to quantise, it does nothing.
#pragma once

#include "mhc/maxima.cuh"
#include "mhc/worker.cuh"

namespace lathe::mhc {

template <ProjectConfig C>
class QuantisedTiles {
  static constexpr QuantConfig kQuant = C.shape.quant;
  static constexpr bool kWaits = C.scales_cross_blocks();

 public:
  LATHE_INLINE QuantisedTiles(const Worker<C>& worker, const Params& p)
      : worker_(worker), quantiser_(p.quant) {
    quantiser_.write_padding(C.threads());
  }

  // The block must have passed a barrier since it took that round's result.
  LATHE_INLINE void relay(u32 round) const {
    if constexpr (kWaits) Maxima<C>::relay(worker_.place, round);
  }

  LATHE_INLINE void take(u32 round, const Word& result) const {
    if constexpr (kWaits) {
      Maxima<C>::post(worker_.place, round, largest_size_in<C.shape.dtype>(result));
      if (round > 0) store_waiting(round - 1);
      waiting() = result;
    } else if constexpr (C.scale_warps() > 1) {
      Maxima<C>::post(worker_.place, round, largest_size_in<C.shape.dtype>(result));
      Maxima<C>::meet_span(worker_.place);
      store(round, result, Maxima<C>::of_span(worker_.place, round));
    } else if constexpr (kQuant.is_on()) {
      constexpr int kLanes = kQuant.is_per_token() ? 4 : kQuant.group_lanes();
      store(round, result, largest_over_lanes<kLanes>(largest_size_in<C.shape.dtype>(result)));
    }
  }

  LATHE_INLINE void finish(u32 rounds) const {
    if constexpr (kWaits) {
      if (rounds == 0) return;
      ptx::sync_block();  // the last round's maxima are posted
      relay(rounds - 1);
      store_waiting(rounds - 1);
    }
  }

 private:
  // The widest blocks have no registers to spare, and a spill would miss their small L1.
  LATHE_INLINE Word& waiting() const {
    return *shared_words(C.results_at() + worker_.place.thread);
  }

  LATHE_INLINE void store_waiting(u32 round) const {
    store(round, waiting(), Maxima<C>::of_span(worker_.place, round));
  }

  LATHE_INLINE void store(u32 round, const Word& result, u32 largest) const {
    const u32 tile = worker_.first + round * kTile;
    if (worker_.has_work(tile))
      quantiser_.store(result, largest, tile + worker_.place.g, worker_.place.column);
  }

  const Worker<C>& worker_;
  Quantiser<kQuant, C.shape.dtype> quantiser_;
};

}  // namespace lathe::mhc
