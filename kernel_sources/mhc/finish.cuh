// The second of two launches. A block has some columns of one token. Each half of a warp adds up
// one word of the sums over the splits. Then the last warp of a token's first block runs Sinkhorn,
// while the others collapse the streams. A head with no projection has no sums, and is this launch
// alone.
#pragma once

#include "common/quantiser.cuh"
#include "mhc/gates.cuh"

namespace lathe::mhc {

// The sum of the squares of a token's u. Each warp reads all of its streams, which is slow and
// rare.
template <Shape S>
LATHE_INLINE float own_squares(const Collapser<S>& collapser, const Tokens& streams, u32 token) {
  float squares = 0;
#pragma unroll 1
  for (u32 column = ptx::thread_index() % kWarpSize * kWordColumns; column < S.hidden;
       column += kWarpSize * kWordColumns) {
    squares += collapser.squares_of(collapser.collapse(Streams<S>::load(streams, token, column)));
  }
  return sum_over_lanes<kWarpSize>(squares);
}

// The same from each collapsing thread's `own`, where that is needed every time. A token's blocks
// must agree to the bit, so if there are several, each sums all columns.
template <FinishConfig C>
LATHE_INLINE float squares_of_token(float own, const Collapser<C.shape>& collapser, const Params& p,
                                    u32 token, float* slots) {
  const u32 thread = ptx::thread_index();
  if constexpr (C.blocks() > 1) {
    own = 0;
#pragma unroll 1
    for (u32 column = thread * kWordColumns; column < C.shape.hidden;
         column += C.kCollapsing * kWordColumns) {
      own += collapser.squares_of(
          collapser.collapse(Streams<C.shape>::load(p.residual, token, column)));
    }
  }
  own = sum_over_lanes<kWarpSize>(own);
  if (thread % kWarpSize == 0) slots[thread / kWarpSize] = own;
  ptx::sync_on(1, C.kCollapsing);
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < C.kCollapsing / kWarpSize; ++warp) sum += slots[warp];
  return sum;
}

// Over a token's whole result, from each collapsing thread's `own`. The block works out the columns
// of the token's other blocks again, so that it need not wait for them.
template <FinishConfig C>
LATHE_INLINE u32 largest_of_token(u32 own, const Collapser<C.shape>& collapser, const Params& p,
                                  u32 token, u32* slots) {
  constexpr Shape kShape = C.shape;
  constexpr u32 kStride = C.kCollapsing * kWordColumns;
  const u32 thread = ptx::thread_index();
  const Tokens& residual = kShape.mixes() ? p.residual_out : p.residual;
#pragma unroll 1
  for (u32 column = thread * kWordColumns; C.blocks() > 1 && column < kShape.hidden;
       column += kStride) {
    if (column / (C.words * kStride) == ptx::block_index() % C.blocks()) continue;
    const Word weight = p.weight == nullptr ? Word{} : ptx::load_word(p.weight + 2 * column);
    const Word u = collapser.collapse(Streams<kShape>::load(residual, token, column));
    own = larger(own, largest_size_in<kShape.dtype>(collapser.normalise(u, weight)));
  }
  own = largest_over_lanes<kWarpSize>(own);
  if (thread % kWarpSize == 0) slots[thread / kWarpSize] = own;
  ptx::sync_on(1, C.kCollapsing);
#pragma unroll
  for (int warp = 0; warp < C.kCollapsing / kWarpSize; ++warp) own = larger(own, slots[warp]);
  return own;
}

template <FinishConfig C>
LATHE_INLINE void finish(const Params& p) {
  constexpr Shape kShape = C.shape;
  constexpr int kLanes = kWarpSize / 2;
  auto& affine = *reinterpret_cast<Affine*>(ptx::shared_memory());
  Word* totals = reinterpret_cast<Word*>(&affine + 1);
  const u32 thread = ptx::thread_index();
  const u32 warp = thread / kWarpSize;
  const u32 lane = thread % kWarpSize;
  const u32 row = ptx::block_index() / C.blocks();
  const u32 token = p.first_token + row;
  const u32 part = ptx::block_index() % C.blocks();
  const auto column = [&](int i) {
    return ((part * C.words + i) * C.kCollapsing + thread) * kWordColumns;
  };
  const auto collapses = [&](int i) { return thread < C.kCollapsing && column(i) < kShape.hidden; };
  ptx::release_next_grid();
  // The first launch is still running, and does not read these.
  if (kShape.projects() && row == 0 && thread == 0) {
    constexpr u32 kBlockBytes = 2 * C.words * C.kCollapsing * kWordColumns;
    if (p.weight != nullptr)
      prefetch_within(p.weight + 2 * column(0),
                      smaller(kBlockBytes, 2 * (kShape.hidden - column(0))));
    ptx::peek(p.base);
    ptx::peek(p.scale);
  }
  ptx::wait_for_prior_grid();
  constexpr QuantConfig kQuant = kShape.quant;
  const Quantiser<kQuant, kShape.dtype> quantiser(p.quant);
  quantiser.write_padding(C.kThreads);
  if (token >= p.tokens) return;

  const Tokens& residual = kShape.mixes() ? p.residual_out : p.residual;
  Streams<kShape> streams[C.words] = {};
  Word weights[C.words] = {};
#pragma unroll
  for (int i = 0; i < C.words; ++i) {
    if (!collapses(i)) continue;
    streams[i] = Streams<kShape>::load(residual, token, column(i));
    if (p.weight != nullptr) weights[i] = ptx::load_word(p.weight + 2 * column(i));
  }
  float pre[kShape.streams];
#pragma unroll
  for (int s = 0; s < kShape.streams; ++s) pre[s] = given_pre<kShape>(p, s, token);
  const float parameter = kShape.projects() && warp == 0 ? load_affine<kShape>(p, lane) : 0;
  if (kShape.projects() && 2 * warp < kShape.sum_words()) {
    constexpr int kBatch = C.words == 1 ? 4 : 2;  // loads in flight
    const u32 word = smaller<u32>(thread / kLanes, kShape.sum_words() - 1);
    const Word* partials = p.partials + (u64{row} * kShape.sum_words() + word) * p.splits;
    Word sum{};
#pragma unroll 1
    for (u32 split = lane % kLanes; split < p.splits; split += kBatch * kLanes) {
      Word terms[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (split + i * kLanes < p.splits) terms[i] = ptx::load_word(partials + split + i * kLanes);
      }
#pragma unroll
      for (const Word& term : terms) add_to(sum, term);
    }
#pragma unroll
    for (u32& bits : sum.part)
      bits = ptx::bits_of(sum_over_lanes<kLanes>(ptx::float_from_bits(bits)));
    if (thread == word * kLanes) totals[word] = sum;
  }
  if constexpr (kShape.projects()) {
    if (warp == 0) store_affine(affine, lane, parameter);
    ptx::sync_block();  // the totals are written
  }

  if (thread < C.kCollapsing) {
    auto collapser = kShape.projects() ? Collapser<kShape>({totals, 1, p}, affine, p, pre)
                                       : Collapser<kShape>(p, pre);
    Word u[C.words];
#pragma unroll
    for (int i = 0; i < C.words; ++i) u[i] = collapser.collapse(streams[i]);
    if (!kShape.projects() && p.weight != nullptr) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < C.words; ++i) squares += collapses(i) ? collapser.squares_of(u[i]) : 0;
      collapser.use_own_squares(squares_of_token<C>(squares, collapser, p, token, affine.base));
    } else if (collapser.cancels()) [[unlikely]] {
      collapser.use_own_squares(own_squares(collapser, residual, token));
    }
    Word results[C.words] = {};
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < C.words; ++i) {
      if (!collapses(i)) continue;
      results[i] = collapser.normalise(u[i], weights[i]);
      store_result<kShape>(p, token, column(i), results[i]);
      if (kQuant.is_per_token())
        largest = larger(largest, largest_size_in<kShape.dtype>(results[i]));
    }
    if constexpr (kQuant.is_per_token()) {
      largest = largest_of_token<C>(largest, collapser, p, token,
                                    reinterpret_cast<u32*>(totals + kShape.sum_words()));
    }
#pragma unroll
    for (int i = 0; kQuant.is_on() && i < C.words; ++i) {
      if constexpr (kQuant.group != 0)
        largest =
            largest_over_lanes<kQuant.group_lanes()>(largest_size_in<kShape.dtype>(results[i]));
      if (collapses(i)) quantiser.store(results[i], largest, token, column(i));
    }
  }
  if constexpr (kShape.projects()) {
    if (part == 0 && thread == C.kCollapsing) store_gates<kShape>(totals, 1, affine, p, token);
  }
}

}  // namespace lathe::mhc
