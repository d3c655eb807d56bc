// The sums over a chunk's tokens, with a decay for each channel. They undo channel_products.cuh.
//
// At each level of halving, a token has a factor f = exp2(mask steps), and meets the tokens of the
// other half. The gradient of that exponent goes back through the transposed mask. So each term of
// a token's dg has its alpha for a factor, and nothing cancels, however strong the decay.
#pragma once

#include "delta/backward/slopes.cuh"
#include "delta/backward/value_sums.cuh"
#include "delta/prefill/channel_steps.cuh"

namespace lathe::delta {

template <BackwardConfig B>
class ChannelDecay {
  static constexpr PrefillConfig kChunked = B.chunk();

 public:
  // `free` is a stage that nothing reads any more.
  LATHE_INLINE ChannelDecay(const Room<B>& room, const ValueStage& free)
      : room_(room), free_(free) {}

  LATHE_INLINE HeadGradients finish(ValueSums<B>& sums) {
    const RowPair beta = room_.rows_of(room_.chunk().vectors().beta);
    share_pairs(sums, beta);
    HeadGradients result;
    add_edges(sums, beta, result);
#pragma unroll 1
    for (int half = kChunk / 2; half > 0; half /= 2) add_level(half, beta, result);

    // The products of each token with itself have no decay.
    Tile k[kTiles];
    Tile q[kTiles];
    load_keys(k, q);
    const RowPair own = room_.rows_of(own_products());
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      result.dq.values[i] = ptx::fma(own.for_sum(i), element(k, i), result.dq.values[i]);
      result.dk.values[i] = ptx::fma(own.for_sum(i), element(q, i), result.dk.values[i]);
    }
    if (!room_.has_columns()) result.dbeta = {};
    result.dbeta = result.dbeta + sums.y_v;
    const TokenVector& across = across_chunk();
    sync_group(room_.place.group);
    room_.template store_rounded<DType::bf16>(
        scratch(0), [&](int i) { return ptx::fma(0.5F, dg_.values[i], across.for_sum(i)); });
    Room<B>::sync_groups();
    return result;
  }

  // Every warp calls it. Returns the sum of what the thread stored.
  LATHE_INLINE float store_gates(const BackwardParams& p, const Chunk& chunk, u32 record) const {
    const Gates& gates = p.scans.rule.gates;
    ChannelSteps<kChunked> steps(gates, chunk, room_.place.group);
    const float rate = steps.rate();
    float by_rate = 0;
    float by_bias[8] = {};
    steps.template for_each_word<1>([&](int i, float(&values)[8]) {
      const Word sums = steps.has(i) ? *PanelWords::in(scratch(0), i) : Word{};
      const auto convert = [&](GateForm form) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const float sum = unpack<DType::bf16>(sums.part, e);
          const DecaySlopes slopes = DecaySlopes::at(form, values[e], rate, gates.lower_bound);
          by_rate = ptx::fma(sum, slopes.by_a_log, by_rate);
          by_bias[e] += values[e] = sum * slopes.by_gate;
        }
      };
      // Each form gets code of its own, with no branch for an element.
      if (gates.form == GateForm::bounded) {
        convert(GateForm::bounded);
      } else if (gates.form == GateForm::raw) {
        convert(GateForm::raw);
      } else {
        convert(gates.form == GateForm::log ? GateForm::log : GateForm::linear);
      }
      if (steps.has(i) && p.dg.data != nullptr)
        store_dg(p, chunk, PanelWords::row(i), steps.column(), values);
    });

    float total = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      total += by_bias[e];
      by_bias[e] += ptx::shuffle_xor(by_bias[e], 8);
      by_bias[e] += ptx::shuffle_xor(by_bias[e], 16);
    }
    float* biases = partial_bias<B>(p, record, room_.place.warp, chunk.head()) + steps.column();
    Packed<DType::f32, 8>::round(by_bias).store(
        reinterpret_cast<char*>(biases), lane_index() < 8 && steps.column() < B.shape.key_dim);
    by_rate = sum_over_lanes<kWarpSize>(by_rate);
    if (lane_index() == 0)
      ptx::store(partial_rate<B>(p, record, ptx::thread_index() / kWarpSize, chunk.head()),
                 by_rate);
    return total;
  }

 private:
  // Tokens from `first` to `last`, which may be none.
  struct Run {
    int first;
    int last;
  };

  struct Operands {
    Tile k;
    Tile mixed;  // q for the tokens of later halves, and else k
  };

  // The tiles of tokens that a warp's own ones meet.
  struct Reach {
    int first;
    int count;
  };

  // Two panels for each group, whose first holders are done with.
  LATHE_INLINE Panel scratch(int index) const {
    if (room_.has_columns())
      return (index == 0 ? room_.chunk().k() : room_.chunk().lasting_k()) + room_.place.group;
    return {(index == 0 ? free_.state : free_.gradient).offset};
  }
  // G U^T, and Y U^T with B in its upper half; both mirrored.
  LATHE_INLINE Panel pairs(u32 which) const { return room_.chunk().inverse() + which; }
  // Of the chunk's own vectors, only beta is in use.
  LATHE_INLINE float* units() const {
    return reinterpret_cast<float*>(&room_.chunk().vectors().effects);
  }
  LATHE_INLINE TokenVector& own_products() const { return room_.chunk().vectors().log2_decay; }
  LATHE_INLINE TokenVector& across_chunk() const {
    ChunkVectors& vectors = room_.chunk().vectors();
    return room_.place.group == 0 ? vectors.from_start : vectors.to_end;
  }

  LATHE_INLINE void load_keys(Tile (&k)[kTiles], Tile (&q)[kTiles]) const {
    room_.load(k, room_.k() + room_.own_panel());
    room_.load(q, room_.q() + room_.own_panel());
  }

  // The aligned run of `tokens` that has the warp's own, or the run beside that.
  LATHE_INLINE Reach reach_of(int tokens, bool beside = false) const {
    const int count = larger(tokens / kTileSide, 1);
    return {(room_.place.warp ^ (beside ? tokens / kTileSide : 0)) & -count, count};
  }

  // Tokens that meet only within their tile wait for no other warp.
  LATHE_INLINE void sync_over(int tokens) const {
    if (tokens < kTileSide) return ptx::sync_warp();
    sync_group(room_.place.group);
  }

  // Calls visit(tile). The first call is outside the loop, where it overlaps other work.
  template <class Visit>
  LATHE_INLINE static void for_each_in(Reach reach, const Visit& visit) {
    visit(reach.first);
#pragma unroll 1
    for (int i = 1; i < reach.count; ++i) visit(reach.first + i);
  }

  // sums += a times one tile of b's rows. wgmma would have to take all four.
  template <DType T = DType::f16>
  LATHE_INLINE static void add_product(Sums& sums, const Tile& a, Panel b, int tile) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      multiply_add<T>(sums.values + 8 * i, a, b.load_right<Turn::transposed>(tile, i));
  }

  // Twos, in fp16 and in bf16 alike, in the columns that run_of(row) gives. Each half of a register
  // compares its column with the run's ends, by whether a subtraction borrows from that bit.
  template <class RunOf>
  LATHE_INLINE Tile mask_for(int tile, const RunOf& run_of) const {
    constexpr u32 kBoth = 0x10001;
    constexpr u32 kTwos = 0x4000 * kBoth;
    const u32 columns = (tile * kTileSide + ptx::hidden(Sums::column(0))) * kBoth + 0x10000;
    Tile mask;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Run run = run_of(static_cast<int>(room_.row(2 * half)));
      const u32 past_first = kTwos + columns - run.first * kBoth;
      const u32 before_last = kTwos + run.last * kBoth - columns;
#pragma unroll
      for (u32 i = 0; i < 2; ++i)
        mask.quarters[2 * i + half] =
            (past_first + 8 * i * kBoth) & (before_last - 8 * i * kBoth) & kTwos;
    }
    return mask;
  }

  // The decay over each row's run, which lies within its aligned run of `tokens`.
  template <class RunOf>
  LATHE_INLINE Sums decays_over(int tokens, const RunOf& run_of) const {
    Sums decays{};
    for_each_in(reach_of(tokens), [&](int tile) {
      add_product(decays, mask_for(tile, run_of), room_.steps() + room_.own_panel(), tile);
    });
#pragma unroll
    for (int i = 0; i < 32; ++i)
      decays.values[i] = ptx::exp2(decays.values[i] * (0.5F / kStepScale));
    return decays;
  }

  // Adds to each token's dg the terms of the rows in its run. A third of bf16's bits would be lost
  // where terms cancel, so what rounding leaves goes as a second product.
  template <class RunOf>
  LATHE_INLINE void add_to_dg(const Sums& terms, int tokens, const RunOf& run_of) {
    Tile tiles[kTiles];
    round_tiles<DType::bf16>(tiles, [&](int i) { return terms.values[i]; });
    sync_over(tokens);
    room_.store(scratch(0), tiles);
    room_.template store_rounded<DType::bf16>(
        scratch(1), [&](int i) { return terms.values[i] - element<DType::bf16>(tiles, i); });
    sync_over(tokens);
    for_each_in(reach_of(tokens), [&](int tile) {
      const Tile mask = mask_for(tile, run_of);
#pragma unroll
      for (int i = 0; i < 2; ++i) add_product<DType::bf16>(dg_, mask, scratch(i), tile);
    });
  }

  LATHE_INLINE void share_pairs(const ValueSums<B>& sums, const RowPair& beta) const {
    const u32 group = room_.place.group;
    const int diagonal = static_cast<int>(room_.row(0) - Sums::column(0));
    const auto offset = [](int i) { return i / 4 * 8 + i % 2 - 8 * Sums::half(i); };
    const RowPair weights = group == 0 ? RowPair{{kPairScale, kPairScale}} : beta * kPairScale;
    const Panel weighted = scratch(0);
    room_.store_rounded(weighted, [&](int i) {
      return offset(i) < diagonal ? sums.pairs[i] * weights.for_sum(i) : 0;
    });
    RowPair own{};
#pragma unroll
    for (int i = 0; i < 32; ++i)
      own.rows[Sums::half(i)] += offset(i) == diagonal ? sums.pairs[i] : 0;
    const float unit = sums.pairs.scale.unit();
    if (group == 0) room_.put_row_sums(own_products(), own * unit);
    if (ptx::thread_index() % kGroupThreads == 0) units()[group] = unit * (0.5F / kPairScale);
    const RowPair kept = room_.rows_of(room_.chunk().kept_by_channel()[room_.own_panel()]);
    room_.put_row_sums(across_chunk(), diagonal_of(sums.d_s) * kept * sums.y_s.scale.unit());
    sync_group(group);
    Tile upper[kTiles];
    room_.template load<Turn::transposed>(upper, weighted);
    room_.store_rounded(pairs(group), [&](int i) {
      return offset(i) < diagonal ? sums.pairs[i] * kPairScale : element(upper, i);
    });
    Room<B>::sync_groups();
  }

  // The terms that reach the state before the chunk, and the one after.
  LATHE_INLINE void add_edges(const ValueSums<B>& sums, const RowPair& beta,
                              HeadGradients& result) {
    Tile k[kTiles];
    Tile q[kTiles];
    Sums terms = decays_over(kChunk, [](int row) { return Run{0, row}; });
    load_keys(k, q);
    result.dbeta = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float erased = terms.values[i] * sums.y_s[i] * -sums.y_s.scale.unit();
      const float by_beta = erased * element(k, i);
      result.dq.values[i] = terms.values[i] * sums.g_s[i] * sums.g_s.scale.unit();
      result.dk.values[i] = beta.for_sum(i) * erased;
      result.dbeta.rows[Sums::half(i)] += by_beta;
      terms.values[i] = ptx::fma(result.dq.values[i], element(q, i), beta.for_sum(i) * by_beta);
    }
    add_to_dg(terms, kChunk, [](int token) { return Run{token, kChunk - 1}; });

    terms = decays_over(kChunk, [](int row) { return Run{row + 1, kChunk - 1}; });
    room_.load(k, room_.k() + room_.own_panel());
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float written = terms.values[i] * sums.u_d[i] * sums.u_d.scale.unit();
      result.dk.values[i] += written;
      terms.values[i] = written * element(k, i);
    }
    add_to_dg(terms, kChunk, [](int token) { return Run{0, token - 1}; });
  }

  // Later halves hold queries and earlier ones keys, so one product serves both dq and dk.
  LATHE_INLINE void add_level(int half, const RowPair& beta, HeadGradients& result) {
    const auto is_later = [&](int token) { return (token & half) != 0; };
    const auto half_of = [&](int token) {
      const int first = token & -half;
      return Run{first, first + half - 1};
    };
    const bool later[2] = {is_later(room_.row(0)), is_later(room_.row(2))};
    Sums decays = decays_over(half, [&](int row) {
      return is_later(row) ? Run{half_of(row).first, row} : Run{row + 1, half_of(row).last};
    });
    const auto operands = [&](int column) {
      const auto tile_of = [&](Panel keys) {
        return (keys + room_.own_panel()).template load<Turn::plain>(room_.place.warp, column);
      };
      Operands own{tile_of(room_.k()), tile_of(room_.q())};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!later[i % 2]) own.mixed.quarters[i] = own.k.quarters[i];
      }
      return own;
    };
    Tile k[kTiles];
    Tile mixed[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const Operands own = operands(i);
      k[i] = own.k * decays.tile(i);
      mixed[i] = own.mixed * decays.tile(i);
    }
    sync_over(half);
    room_.store(scratch(0), mixed);
    room_.store(scratch(1), k);

    sync_over(half);
    const Reach others = reach_of(half, true);
    Tile met[kTiles / 2][2];
#pragma unroll
    for (int t = 0; t < kTiles / 2; ++t) {
      if (t >= others.count) break;
      const Tile mask = mask_for(others.first + t, [&](int row) { return half_of(row ^ half); });
#pragma unroll
      for (int i = 0; i < 2; ++i)
        met[t][i] = pairs(i).template load<Turn::plain>(room_.place.warp, others.first + t) * mask;
    }

    const auto if_later = [&](const RowPair& yes, float no) {
      return RowPair{{later[0] ? yes.rows[0] : no, later[1] ? yes.rows[1] : no}};
    };
    const RowPair to_queries = if_later({{1, 1}}, 0);
    const RowPair to_keys = if_later({}, 1);
    const RowPair weights = if_later(beta, 1) * -units()[1];
    const float score_unit = units()[0];
    RowPair by_beta{};
    // A tile of columns at a time, for want of registers.
#pragma unroll
    for (int column = 0; column < kTiles; ++column) {
      float products[2][8] = {};
#pragma unroll
      for (int t = 0; t < kTiles / 2; ++t) {
        if (t >= others.count) break;
#pragma unroll
        for (int i = 0; i < 2; ++i)
          multiply_add(products[i], met[t][i],
                       scratch(i).template load_right<Turn::transposed>(others.first + t, column));
      }
      const auto [own_k, own_mixed] = operands(column);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int i = 8 * column + e;
        const float scored = decays.values[i] * score_unit * products[0][e];
        const float erased = decays.values[i] * products[1][e];
        const float with_key = erased * unpack<DType::f16>(own_k.quarters, e);
        result.dq.values[i] = ptx::fma(to_queries.for_sum(i), scored, result.dq.values[i]);
        result.dk.values[i] = ptx::fma(to_keys.for_sum(i), scored,
                                       ptx::fma(weights.for_sum(i), erased, result.dk.values[i]));
        by_beta.rows[Sums::half(i)] += with_key;
        decays.values[i] = ptx::fma(scored, unpack<DType::f16>(own_mixed.quarters, e),
                                    weights.for_sum(i) * with_key);
      }
    }
    result.dbeta = result.dbeta + by_beta * to_queries * -units()[1];
    add_to_dg(decays, half, [&](int token) {
      return is_later(token) ? Run{token, half_of(token).last}
                             : Run{half_of(token).first, token - 1};
    });
  }

  LATHE_INLINE static void store_dg(const BackwardParams& p, const Chunk& chunk, int row,
                                    u32 column, const float* values) {
    const GateView& g = p.scans.rule.gates.views[Gates::kG];
    char* to =
        p.dg.at(chunk.sequence(), chunk.first + row, chunk.head()) + TokenGates::offset(g, column);
    if (g.dtype == DType::f32) {
      Packed<DType::f32, 8>::round(values).store(to);
    } else {
      ptx::store_word(
          to, g.dtype == DType::bf16 ? pack<DType::bf16>(values) : pack<DType::f16>(values));
    }
  }

  const Room<B>& room_;
  ValueStage free_;
  Sums dg_{};  // times two
};

}  // namespace lathe::delta
