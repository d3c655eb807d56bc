// The sums over a chunk's tokens, with one decay for each head. With E = G U^T * Gamma and
// F = -strict_lower(B Y U^T * Gamma):
//
//   dQ = gamma G S + E K      dK = -gamma B Y S + to_end U D + E^T Q + (F + F^T) K
//
// A token's dg adds up the terms that reach across it. Each has its alpha for a factor, so nothing
// cancels, however strong the decay.
#pragma once

#include "delta/backward/value_sums.cuh"
#include "delta/prefill/products.cuh"

namespace lathe::delta {

template <BackwardConfig B>
class HeadDecay {
  using Multiplier = typename Room<B>::Multiplier;

 public:
  // `free` is a stage that nothing reads any more.
  LATHE_INLINE HeadDecay(const Room<B>& room, const ValueStage& free) : room_(room), free_(free) {}

  LATHE_INLINE HeadGradients finish(ValueSums<B>& sums) const {
    const ChunkVectors& gates = room_.chunk().vectors();
    const bool is_first = room_.place.group == 0;
    const RowPair beta = room_.rows_of(gates.beta);
    const RowPair gamma = room_.rows_of(gates.from_start);
    const RowPair read = gamma * sums.g_s.scale.unit();
    const RowPair known = gamma * sums.y_s.scale.unit();
    const RowPair erased = known * beta * -1.0F;
    const RowPair lasting = room_.rows_of(gates.to_end) * sums.u_d.scale.unit();
    const float counts = room_.has_columns() ? 1 : 0;

    HeadGradients result;
    Tile tiles[kTiles];
    room_.load(tiles, room_.q() + room_.own_panel());
    RowPair from_start = row_products(tiles, [&](int i) { return sums.g_s[i]; }) * read;
    room_.load(tiles, room_.k() + room_.own_panel());
    const RowPair k_y_s = row_products(tiles, [&](int i) { return sums.y_s[i]; });
    const RowPair to_end = row_products(tiles, [&](int i) { return sums.u_d[i]; }) * lasting;
    from_start = from_start + k_y_s * erased;
    result.dbeta = sums.y_v + k_y_s * known * -counts;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      result.dq.values[i] = read.for_sum(i) * sums.g_s[i];
      result.dk.values[i] =
          ptx::fma(erased.for_sum(i), sums.y_s[i], lasting.for_sum(i) * sums.u_d[i]);
    }
    const RowPair across = diagonal_of(sums.d_s) * (gates.kept() * sums.y_s.scale.unit());

    Sums terms;
    multiply_by_keys(terms, room_.chunk(), is_first ? room_.q() : room_.k());
    const Sums decays = decay_between(gates.log2_decay, room_.place.warp);
    Sums& pairs = sums.pairs.sums;
    const int diagonal = static_cast<int>(room_.row(0) - Sums::column(0)) - (is_first ? 0 : 1);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const bool is_lower = i / 4 * 8 + i % 2 - 8 * Sums::half(i) <= diagonal;
      pairs.values[i] = is_lower ? pairs.values[i] * decays.values[i] : 0;
    }
    const RowPair weights = is_first ? RowPair{{1, 1}} : beta * -1.0F;
    const float unit = sums.pairs.scale.unit();
    Multiplier::template wait<0>(terms);
    room_.store_rounded(room_.chunk().inverse() + room_.place.group,
                        [&](int i) { return pairs.values[i] * (weights * kPairScale).for_sum(i); });
    if (ptx::thread_index() % kGroupThreads == 0) units()[room_.place.group] = unit / kPairScale;
    scale_sums(terms, pairs);
    const RowPair whole =
        sum_across_tokens(terms, weights * unit, ((from_start + across) * counts).over_row(),
                          ((to_end + across) * counts).over_row());
    if (!is_first && lane_index() % 4 == 0) result.dbeta = result.dbeta + whole * -unit;
    Multiplier::publish();
    Room<B>::sync_groups();
    add_pairs(result);
    return result;
  }

  // The first two warps of the second group call it. Returns the sum of what the warp stored.
  LATHE_INLINE float store_gates(const BackwardParams& p, const Chunk& chunk, u32 record) const {
    const u32 token = ptx::hidden(ptx::thread_index()) % kChunk;
    float by_rate = 0;
    float by_bias = 0;
    if (static_cast<int>(token) < chunk.left) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < 2 * kTiles; ++warp) sum += column_sums(warp)[token];
      by_bias = sum * room_.decay_slopes()[0][token];
      by_rate = sum * room_.decay_slopes()[1][token];
      if (p.dg.data != nullptr) {
        store_as(p.scans.rule.gates.views[Gates::kG].dtype,
                 p.dg.at(chunk.sequence(), chunk.first + token, chunk.head()), by_bias);
      }
    }
    by_rate = sum_over_lanes<kWarpSize>(by_rate);
    by_bias = sum_over_lanes<kWarpSize>(by_bias);
    if (lane_index() == 0) {
      ptx::store(partial_rate<B>(p, record, room_.place.warp, chunk.head()), by_rate);
      ptx::store(partial_bias<B>(p, record, room_.place.warp, chunk.head()), by_bias);
    }
    return by_bias;
  }

 private:
  LATHE_INLINE TokenVector& column_sums(int warp) const {
    return reinterpret_cast<TokenVector*>(free_.values.start())[warp];
  }
  LATHE_INLINE float* units() const { return reinterpret_cast<float*>(free_.outputs.start()); }

  // Leaves, for each token t, the warp's share of: the terms (i, j) with j < t <= i, `up_to` of the
  // rows from t on, and `past` of those before. Returns each row's sum of terms, with no weight.
  LATHE_INLINE RowPair sum_across_tokens(const Sums& terms, const RowPair& weights,
                                         const RowPair& up_to, const RowPair& past) const {
    const u32 lane = ptx::hidden(lane_index());
    const int diagonal = static_cast<int>(room_.row(0) - Sums::column(0));
    RowPair whole{};
    float columns[16] = {};
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const int half = Sums::half(i);
      const float own = terms.values[i] + terms.values[i + 1];
      const float near = ptx::shuffle_xor(own, 1);
      const float far = ptx::shuffle_xor(own + near, 2);
      const float before =
          whole.rows[half] + (((lane & 1) != 0 ? near : 0) + ((lane & 2) != 0 ? far : 0));
      whole.rows[half] += own + near + far;
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float sum = ptx::fma(e == 0 ? before : before + terms.values[i], weights.rows[half],
                                   up_to.rows[half]);
        columns[i / 4 * 2 + e] += i / 4 * 8 + e - 8 * half <= diagonal ? sum : past.rows[half];
      }
    }
    add_across_rows(columns);
    column_sums(static_cast<int>(ptx::thread_index() / kWarpSize)).pairs[lane] = {
        {columns[0], columns[1]}};
    return whole;
  }

  LATHE_INLINE void add_pairs(HeadGradients& result) const {
    const Panel e = room_.chunk().inverse();
    const Panel f = e + 1;
    const Panel k = room_.k() + room_.own_panel();
    Tile e_turned[kTiles];
    Tile f_turned[kTiles];
    room_.template load<Turn::transposed>(e_turned, e);
    room_.template load<Turn::transposed>(f_turned, f);
    const float e_unit = units()[0];
    const float f_unit = units()[1];
    Sums products[3];
    Multiplier::begin(e_turned, f_turned);
    Multiplier::template start<Turn::transposed>(products[0], e, k, false);
    Multiplier::template start<Turn::transposed>(products[1], e_turned,
                                                 room_.q() + room_.own_panel(), false);
    Multiplier::template start<Turn::transposed>(products[2], f, k, false);
    Multiplier::template start<Turn::transposed>(products[2], f_turned, k, true);
    Multiplier::commit();
    Multiplier::template wait<0>(products);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      result.dq.values[i] = ptx::fma(e_unit, products[0].values[i], result.dq.values[i]);
      result.dk.values[i] = ptx::fma(e_unit, products[1].values[i],
                                     ptx::fma(f_unit, products[2].values[i], result.dk.values[i]));
    }
  }

  const Room<B>& room_;
  ValueStage free_;
};

}  // namespace lathe::delta
