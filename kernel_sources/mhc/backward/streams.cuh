// Takes a block's columns through its share of the tokens, eight at a time. With R' the streams
// that pre saw, which post's inputs give again, and T their whole gradient:
//
//   T[s] = dR'[s] + pre[s] du + (fn^T rho dz)[s] - shrink R'[s]      dfn += rho dz flatten(R')^T
//   dR[s] = sum_d comb[s][d] T[d]     dx = sum_d post[d] T[d]     dcomb[s][d] = R[s] . T[d]
//
// A lane has four columns of two tokens. With columns for a product's rows, that is how the first
// product gives its sums, and how the second takes its operand.
#pragma once

#include "mhc/backward/collapse.cuh"

namespace lathe::mhc {

template <BackwardConfig C>
class StreamsBackward {
  static constexpr Shape kShape = C.shape;
  static constexpr int kN = kShape.streams;
  static constexpr int kOwnStreams = C.only_fn != 0 ? 1 : kN;
  static constexpr int kGroups = C.sums_fn() ? kShape.row_groups() : 0;
  using Tile = BackwardTile<C>;
  using Four = Packed<kShape.dtype, 4>;
  using Values = float[kOwnStreams][2][4];  // for each stream, token and column

 public:
  LATHE_INLINE explicit StreamsBackward(const BackwardParams& p) : p_(p), collapse_(p) {}

  LATHE_INLINE void run() {
    const u32 groups = ptx::block_count() / (C.column_blocks() * (kN / kOwnStreams));
    const u32 share = ceil_div<u32>(p_.forward.tokens, groups * kTile) * kTile;
    const u32 first = group_ * share;
    end_ = smaller(first + share, p_.forward.tokens);
    const auto fetch = [&](u32 round) {
      Tile(round).fetch(p_, first + round * kTile, end_, first_column_, stream_);
    };
#pragma unroll
    for (int round = 0; round < C.stages - 1; ++round) fetch(round);
    if constexpr (C.spreads_dz()) load_fn();
    weight_ = Four::load(p_.forward.weight + column() * size_of(kShape.dtype),
                         has_weight() && has_columns());
    if constexpr (C.single != 0) {
      collapse_.begin();
      ptx::wait_for_copies<C.stages - 2>();
      ptx::sync_block();
      collapse_.send(0);
      collapse_.receive(0, first, end_);
    }
    // A round has few branches, so that the compiler can overlap its chains of shuffles.
#pragma unroll 1
    for (u32 round = 0, tile = first;; ++round, tile += kTile) {
      ptx::wait_for_copies<C.stages - 2 - C.single>();
      ptx::sync_block();
      if (C.gate_sums() > 0) store_gate_sums(tile - kTile, round - 1, round > 0);
      if (tile >= end_) break;
      if constexpr (C.single != 0) collapse_.send(round + 1);
      fetch(round + C.stages - 1);
      step(Tile(round), tile, round);
    }
    ptx::wait_for_copies<0>();
    collapse_.store_sums(group_);
    store_parameter_sums();
  }

 private:
  LATHE_INLINE static u32 own_column() { return ptx::thread_index() / 4 * 4; }
  LATHE_INLINE u32 column() const { return first_column_ + own_column(); }
  LATHE_INLINE bool has_columns() const { return column() < kShape.hidden; }
  LATHE_INLINE bool has_weight() const {
    return C.collapses() && C.only_fn == 0 && p_.forward.weight != nullptr;
  }

  // The thread's operand for two of its columns of a stream, and 16 rows of fn.
  LATHE_INLINE static Word& fn_tile(int stream, int pair, int depth) {
    const int index = (stream * 2 + pair) * C.depth() + depth;
    return reinterpret_cast<Word*>(ptx::shared_memory() +
                                   C.fn_at())[index * C.threads() + ptx::thread_index()];
  }

  LATHE_INLINE void load_fn() const {
#pragma unroll 4
    for (int i = 0; i < kN * C.depth(); ++i) {
      const int stream = i / C.depth();
      Packed<kShape.fn, 4> rows[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const u32 row = i % C.depth() * 16 + Sums::column(e / 2 * 4 + e % 2);
        rows[e] =
            rows[e].load(p_.forward.fn + ((u64{row} * kN + stream) * kShape.hidden + column()) *
                                             size_of(kShape.fn),
                         row < C.rows() && has_columns());
      }
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        Word tile;
#pragma unroll
        for (int e = 0; e < 4; ++e)
          tile.part[e] = ptx::round_to_bf16_pair(rows[e / 2 * 2][2 * pair + e % 2],
                                                 rows[e / 2 * 2 + 1][2 * pair + e % 2]);
        fn_tile(stream, pair, i % C.depth()) = tile;
      }
    }
  }

  LATHE_INLINE void step(const Tile& tile, u32 first, u32 round) {
    Values seen;
    if constexpr (C.only_fn != 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        seen[0][i / 4][i % 4] = tile.columns(0, Sums::column(i / 4), own_column())[i % 4];
    } else {
      Values whole = {};
      if constexpr (C.spreads_dz()) spread_dz(tile, whole);
      float gates[2][larger(C.gate_sums(), 1)] = {};
#pragma unroll
      for (int t = 0; t < 2; ++t)
        undo_token(tile, t, first + Sums::column(t), seen, whole, gates[t]);
      if constexpr (C.single != 0) collapse_.receive(round + 1, first + kTile, end_);
      if constexpr (C.gate_sums() > 0) share_gate_sums(gates, round);
    }
    if constexpr (C.sums_fn()) add_to_fn(tile, seen);
  }

  LATHE_INLINE static void spread_dz(const Tile& tile, Values& whole) {
    const auto* dz = reinterpret_cast<const u32*>(tile.dz(Sums::row(0))) + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < 2 * kN; ++i) {
      float sums[4] = {};
#pragma unroll
      for (int depth = 0; depth < C.depth(); ++depth) {
        const Word factors = fn_tile(i / 2, i % 2, depth);
        ptx::multiply_add<DType::bf16>(sums, factors.part, dz[8 * depth], dz[8 * depth + 4]);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) whole[i / 2][e % 2][i % 2 * 2 + e / 2] = sums[e];
    }
  }

  LATHE_INLINE void undo_token(const Tile& tile, int t, u32 token, Values& seen, Values& whole,
                               float* gates) {
    const auto input = [&](int which) {
      return tile.columns(which, Sums::column(t), own_column());
    };
    const typename Tile::Record record = tile.record(Sums::column(t));
    const float* post = record.values + C.post_at();
    const auto comb = [&](int s, int d) { return record.values[C.comb_at() + s * kN + d]; };
    const float* factors = record.values + C.factors_at();
    const Four x = kShape.mixes() ? input(Tile::kX) : Four();
    const Four dout = C.collapses() ? input(Tile::kDout) : Four();
    Four streams[kN];
#pragma unroll
    for (int s = 0; s < kN; ++s) streams[s] = input(s);

    float dx[4] = {};
    float dstreams[kN][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float u = 0;
#pragma unroll
      for (int d = 0; d < kN; ++d) {
        float value = kShape.mixes() && kShape.has_comb() ? 0 : streams[d][i];
        if (kShape.mixes()) value = ptx::fma(post[d], x[i], value);
#pragma unroll
        for (int s = 0; s < kN * kShape.mixes() * kShape.has_comb(); ++s)
          value = ptx::fma(comb(s, d), streams[s][i], value);
        seen[d][t][i] = value;
        u = ptx::fma(record.values[d], value, u);
      }
      const float du =
          has_weight() ? ptx::fma(factors[0] * dout[i], weight_[i], -factors[1] * u) : dout[i];
      dweight_[i] = ptx::fma(factors[0] * dout[i], u, dweight_[i]);
#pragma unroll
      for (int d = 0; d < kN; ++d) {
        float& sum = whole[d][t][i];
        sum += input(Tile::kGradients + d)[i];
        if (C.collapses()) sum = ptx::fma(record.values[d], du, sum);
        if (kShape.projects()) sum = ptx::fma(-factors[2], seen[d][t][i], sum);
        if (!kShape.mixes()) continue;
        dx[i] = ptx::fma(post[d], sum, dx[i]);
        gates[d] = ptx::fma(x[i], sum, gates[d]);
      }
#pragma unroll
      for (int s = 0; s < kN; ++s) {
        dstreams[s][i] = kShape.mixes() && kShape.has_comb() ? 0 : whole[s][t][i];
#pragma unroll
        for (int d = 0; d < kN * kShape.mixes() * kShape.has_comb(); ++d) {
          dstreams[s][i] = ptx::fma(comb(s, d), whole[d][t][i], dstreams[s][i]);
          gates[kN + s * kN + d] = ptx::fma(streams[s][i], whole[d][t][i], gates[kN + s * kN + d]);
        }
      }
    }
    if (token >= end_ || !has_columns()) return;
    const u32 byte = column() * size_of(kShape.dtype);
#pragma unroll
    for (int s = 0; s < kN; ++s) Four::round(dstreams[s]).store(p_.dresidual.at(token, s) + byte);
    if (kShape.mixes()) Four::round(dx).store(p_.dx.at(token) + byte);
  }

  LATHE_INLINE void add_to_fn(const Tile& tile, const Values& seen) {
    u32 dz[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const u32 row = group * kGroupRows + Sums::row(0);
      dz[group] = tile.dz(Sums::column(0))[row] | u32{tile.dz(Sums::column(1))[row]} << 16;
    }
#pragma unroll
    for (int i = 0; i < 2 * kOwnStreams; ++i) {
      const auto both_tokens = [&](int e) {
        return ptx::round_to_bf16_pair(seen[i / 2][0][i % 2 * 2 + e],
                                       seen[i / 2][1][i % 2 * 2 + e]);
      };
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        ptx::multiply_add_left(dfn_[i][group], both_tokens(0), both_tokens(1), dz[group]);
    }
  }

  LATHE_INLINE static float* gate_sums(u32 round, u32 warp) {
    return reinterpret_cast<float*>(ptx::shared_memory() + C.gate_sums_at()) +
           (round % 2 * C.warps + warp) * kTile * C.gate_sums();
  }

  // Eight lanes have a token, and each ends with a quarter of one of the two tokens' sums.
  template <int kCount>
  LATHE_INLINE static void share_gate_sums(const float (&gates)[2][kCount], u32 round) {
    float sums[2 * kCount];
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) sums[i] = gates[i / kCount][i % kCount];
    add_across_rows(sums);
    float* own = gate_sums(round, ptx::thread_index() / kWarpSize) + Sums::column(0) * kCount +
                 Sums::row(0) * (kCount / 4);
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) own[i] = sums[i];
  }

  LATHE_INLINE void store_gate_sums(u32 first, u32 round, bool exists) const {
    const u64 start =
        (u64{first_column_ / C.columns()} * p_.forward.tokens + first) * C.gate_sums();
    const u32 count = exists ? smaller<u32>(end_ - first, kTile) * C.gate_sums() : 0;
#pragma unroll
    for (int done = 0; done < kTile * C.gate_sums(); done += C.threads()) {
      const u32 i = done + ptx::thread_index();
      if (i >= count) break;
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < C.warps; ++warp) sum += gate_sums(round, warp)[i];
      ptx::store(p_.partial_gates + start + i, sum);
    }
  }

  LATHE_INLINE void store_parameter_sums() {
    using Sum = Packed<DType::f32, 4>;
#pragma unroll
    for (float& sum : dweight_) sum = sum_over_lanes<4>(sum);
    Sum::round(dweight_).store(
        reinterpret_cast<char*>(p_.partial_weight + u64{group_} * kShape.hidden + column()),
        has_weight() && has_columns() && lane_index() % 4 == 0);
#pragma unroll
    for (int i = 0; i < 2 * kGroups * kOwnStreams; ++i) {
      const int stream = i / (2 * kGroups);
      const int group = i / 2 % kGroups;
      const u32 row = group * kGroupRows + Sums::column(i % 2);
      float sums[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[e] = dfn_[2 * stream + e / 2][group][e % 2 * 2 + i % 2];
      const u64 place =
          ((u64{group_} * C.rows() + row) * kN + stream_ + stream) * kShape.hidden + column();
      Sum::round(sums).store(reinterpret_cast<char*>(p_.partial_fn + place),
                             p_.partial_fn != nullptr && row < C.rows() && has_columns());
    }
  }

  const BackwardParams& p_;
  ClusterCollapse<C> collapse_;
  u32 first_column_ = ptx::block_index() % C.column_blocks() * C.columns();
  u32 stream_ = ptx::block_index() / C.column_blocks() % (kN / kOwnStreams);
  u32 group_ = ptx::block_index() / C.column_blocks() / (kN / kOwnStreams);  // of tokens
  u32 end_ = 0;
  Four weight_;
  float dweight_[4] = {};
  float dfn_[2 * kOwnStreams][larger(kGroups, 1)][4] = {};
};

template <BackwardConfig C>
LATHE_INLINE void backward_streams(const BackwardParams& p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  StreamsBackward<C>(p).run();
}

}  // namespace lathe::mhc
