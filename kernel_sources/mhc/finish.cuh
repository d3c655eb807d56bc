// The second of two launches. A block has some columns of one token. Each of its warps adds up one
// word of the sums over the splits. Then the last warp of a token's first block runs Sinkhorn,
// while the others collapse the streams.
#pragma once

#include "mhc/gates.cuh"

namespace lathe::mhc {

template <FinishConfig C>
LATHE_INLINE void finish(const Params& p) {
  constexpr Shape kShape = C.shape;
  static_assert(kShape.sum_words() * kWarpSize <= C.kThreads);
  auto& affine = *reinterpret_cast<Affine*>(ptx::shared_memory());
  Word* totals = reinterpret_cast<Word*>(&affine + 1);
  const u32 thread = ptx::thread_index();
  const u32 warp = thread / kWarpSize;
  const u32 lane = thread % kWarpSize;
  const u32 token = ptx::block_index() / kShape.elementwise_blocks();
  const u32 part = ptx::block_index() % kShape.elementwise_blocks();
  const u32 column = (part * kElementwise + thread) * kWordColumns;
  const bool collapses = thread < kElementwise && column < kShape.hidden;
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();

  Streams<kShape> streams{};
  Word weight{};
  if (collapses) {
    streams = streams.load(kShape.mixes() ? p.residual_out : p.residual, token, column);
    if (p.weight != nullptr) weight = ptx::load_word(p.weight + 2 * column);
  }
  const float parameter = warp == 0 ? load_affine<kShape>(p, lane) : 0;
  if (warp < kShape.sum_words()) {
    constexpr int kBatch = 4;  // loads in flight
    const Word* partials = p.partials + (u64{token} * kShape.sum_words() + warp) * p.splits;
    Word sum{};
    for (u32 split = lane; split < p.splits; split += kBatch * kWarpSize) {
      Word terms[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (split + i * kWarpSize < p.splits)
          terms[i] = ptx::load_word(partials + split + i * kWarpSize);
      }
#pragma unroll
      for (const Word& term : terms) add_to(sum, term);
    }
#pragma unroll
    for (u32& bits : sum.part)
      bits = ptx::bits_of(sum_over_lanes<kWarpSize>(ptx::float_from_bits(bits)));
    if (lane == 0) totals[warp] = sum;
  }
  if (warp == 0) store_affine(affine, lane, parameter);
  ptx::sync_block();  // the totals are written

  if (collapses) {
    ptx::store_word(p.out.at(token) + 2 * column,
                    collapse<kShape>(streams, {totals, 1, p}, affine, weight, p));
  }
  if constexpr (kShape.has_gates()) {
    if (part == 0 && thread == kElementwise) store_gates<kShape>({totals, 1, p}, affine, p, token);
  }
}

}  // namespace lathe::mhc
