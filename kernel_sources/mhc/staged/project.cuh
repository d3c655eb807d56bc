// The sums of 16 tokens over one split of the columns, by each warp. Factors are split into two
// bf16 numbers, which leaves a product good to 2^-16.
#pragma once

#include "common/packed.cuh"
#include "common/panel.cuh"
#include "mhc/staged/staged.h"

namespace lathe::mhc {

// A lane's eight columns of one row.
template <DType T>
struct SplitColumns {
  static constexpr bool kIsExact = T == DType::bf16;

  u32 high[4];
  u32 low[4];

  LATHE_INLINE explicit SplitColumns(const Packed<T, kWordColumns>& given) {
#pragma unroll
    for (int i = 0; i < kWordColumns; i += 2) {
      high[i / 2] = kIsExact ? given.part[i / 2] : ptx::round_to_bf16_pair(given[i], given[i + 1]);
      pack_pair<DType::bf16>(low, i, given[i] - unpack<DType::bf16>(high, i),
                             given[i + 1] - unpack<DType::bf16>(high, i + 1));
    }
  }
};

template <StagedConfig C>
class StagedProjection {
  static constexpr Shape kShape = C.shape;
  static constexpr int kN = kShape.streams;
  static constexpr int kGroups = kShape.row_groups();
  // So few streams are held at once that two blocks fit an SM, and hide each other's loads.
  static constexpr int kBatch = smaller(kN, 8 / size_of(kShape.dtype));
  using Columns = Packed<kShape.dtype, kWordColumns>;

 public:
  LATHE_INLINE explicit StagedProjection(const Params& p) : p_(p) {}

  LATHE_INLINE void run() {
    const u32 end = smaller<u32>((split_ + 1) * C.kSplitColumns, kShape.hidden);
#pragma unroll 1
    for (u32 start = split_ * C.kSplitColumns; start < end; start += kWarpColumns) {
      const u32 column = start + lane_index() % 4 * kWordColumns;
      Columns streams[2][kBatch];
      const auto load_from = [&](int first) {
#pragma unroll
        for (int i = 0; i < 2 * smaller(kBatch, kN - first); ++i)
          streams[i % 2][i / 2] = load(i % 2, first + i / 2, column);
      };
      if (kBatch == kN) load_from(0);
      // All tokens run at once, so L2 has no room for more than one step ahead.
      prefetch(start + kWarpColumns, end);
      share_fn(column);
      if (first_ >= tokens_) continue;
#pragma unroll
      for (int s = 0; s < kN; ++s) {
        if (kBatch < kN && s % kBatch == 0) load_from(s);
        project(streams[0][s % kBatch], streams[1][s % kBatch], s);
#pragma unroll
        for (int half = 0; half < 2; ++half) add_squares(streams[half][s % kBatch], squares_[half]);
      }
    }
    store();
  }

 private:
  LATHE_INLINE u32 token(int half) const { return first_ + Sums::row(2 * half); }

  LATHE_INLINE const char* address(u32 token, int stream, u32 column) const {
    const Tokens& streams = kShape.mixes() ? p_.residual_out : p_.residual;
    return streams.at(p_.first_token + token, stream) + column * size_of(kShape.dtype);
  }

  LATHE_INLINE Columns load(int half, int stream, u32 column) const {
    return Columns::load(address(token(half), stream, column),
                         token(half) < tokens_ && column < kShape.hidden);
  }

  LATHE_INLINE void prefetch(u32 column, u32 end) const {
    const u32 own = first_ + lane_index() % kTileSide;
    if (own >= tokens_ || column >= end || lane_index() >= kTileSide) return;
#pragma unroll
    for (int s = 0; s < kN; ++s) ptx::prefetch_line(address(own, s, column));
  }

  // A lane's high and then low columns of fn, for a stream and a group of rows.
  LATHE_INLINE static Word& fn_word(u32 tile, int part) {
    return reinterpret_cast<Word*>(
        ptx::shared_memory())[(2 * tile + part) * kWarpSize + lane_index()];
  }

  // Each warp splits a share of the tiles.
  LATHE_INLINE void share_fn(u32 column) const {
    constexpr int kWarps = C.kThreads / kWarpSize;
    constexpr int kRounds = ceil_div(C.fn_tiles(), kWarps);
    ptx::sync_block();
#pragma unroll 5
    for (int round = 0; round < kRounds; ++round) {
      const u32 tile = round * kWarps + ptx::thread_index() / kWarpSize;
      const u32 row = tile / kN * kGroupRows + lane_index() / 4;
      const SplitColumns weights(Packed<kShape.fn, kWordColumns>::load(
          p_.fn + ((u64{row} * kN + tile % kN) * kShape.hidden + column) * size_of(kShape.fn),
          row < kShape.rows() && column < kShape.hidden));
      if (tile >= C.fn_tiles()) continue;
      fn_word(tile, 0) = {{weights.high[0], weights.high[1], weights.high[2], weights.high[3]}};
      fn_word(tile, 1) = {{weights.low[0], weights.low[1], weights.low[2], weights.low[3]}};
    }
    ptx::sync_block();
  }

  // Both operands take the lane's columns in the same order, whichever the product means them in.
  LATHE_INLINE void project(const Columns& upper, const Columns& lower, int stream) {
    const SplitColumns<kShape.dtype> rows[2] = {SplitColumns(upper), SplitColumns(lower)};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Word high = fn_word(group * kN + stream, 0);
      const Word low = fn_word(group * kN + stream, 1);
      const auto add = [&](const u32* a, const u32* b, const u32* right) {
#pragma unroll
        for (int i = 0; i < 4; i += 2)
          ptx::multiply_add<DType::bf16>(sums_[group], {a[i], b[i], a[i + 1], b[i + 1]}, right[i],
                                         right[i + 1]);
      };
      if (!rows[0].kIsExact) add(rows[0].low, rows[1].low, high.part);
      if (kShape.fn != DType::bf16) add(rows[0].high, rows[1].high, low.part);
      add(rows[0].high, rows[1].high, high.part);
    }
  }

  LATHE_INLINE static void add_squares(const Columns& columns, float& sum) {
#pragma unroll
    for (int i = 0; i < kWordColumns; ++i) sum = ptx::fma(columns[i], columns[i], sum);
  }

  LATHE_INLINE void store() const {
    const auto put = [&](u32 sum, int half, float value) {
      if (token(half) < tokens_)
        ptx::store(reinterpret_cast<float*>(p_.partials) + u64{split_ * C.sums() + sum} * tokens_ +
                       token(half),
                   value);
    };
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      if (Sums::column(i) < kShape.rows()) put(Sums::column(i), Sums::half(i), sums_[i / 4][i % 4]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_over_lanes<4>(squares_[half]);
      if (lane_index() % 4 == 0) put(kShape.rows(), half, sum);
    }
  }

  const Params& p_;
  u32 tokens_ = smaller(p_.pass_tokens, p_.tokens - p_.first_token);
  u32 split_ = ptx::block_index() % C.splits();
  u32 first_ = ptx::block_index() / C.splits() * C.kBlockTokens +
               ptx::thread_index() / kWarpSize * kTileSide;
  float sums_[kGroups][4] = {};
  float squares_[2] = {};
};

template <StagedConfig C>
LATHE_INLINE void staged_project(const Params& p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  StagedProjection<C>(p).run();
}

}  // namespace lathe::mhc
