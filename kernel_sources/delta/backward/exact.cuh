// The backward pass token by token in fp32, for whatever the chunks cannot serve. It is written to
// be plainly right, and is slow. A block takes one key head of one sequence.
//
// It first leaves each chunk's starting state in the place of the snapshots. Then, from the last
// chunk to the first and a few rows at a time, it keeps every token's state and undoes the tokens.
// The gradient of a chunk's starting state takes that state's place.
#pragma once

#include "delta/backward/places.cuh"
#include "delta/backward/slopes.cuh"

namespace lathe::delta {

template <DType T>
LATHE_INLINE float load_number(const char* first, u32 index, bool exists) {
  return Packed<T, 1>::load(first + u64{index} * size_of(T), exists)[0];
}

template <DType T>
LATHE_INLINE void store_number(char* first, u32 index, bool exists, float value) {
  Packed<T, 1>::round(&value).store(first + u64{index} * size_of(T), exists);
}

template <BackwardConfig B>
class ExactBackward {
  static constexpr RuleShape kShape = B.shape;
  static constexpr PrefillConfig kChunked = B.chunk();
  static constexpr int kWarps = B.kThreads / kWarpSize;
  static constexpr int kColumns = B.lane_columns();
  static constexpr int kRows = B.warp_rows();
  static constexpr int kPadded = kColumns * kWarpSize;

  // In the block's scratch. The three gradients follow each other as they do in shared memory.
  struct Token {
    float q[kPadded];
    float k[kPadded];
    float alpha[kPadded];
    float gradients[3][kPadded];  // of q, k and log alpha
    float dbeta;
    float beta;
    float norms[2];
    float dv[kShape.value_dim];
  };
  static_assert(sizeof(Token) == 4 * B.token_floats());

  struct Rows {
    float values[kRows][kColumns];
  };

 public:
  LATHE_INLINE explicit ExactBackward(const BackwardParams& p) : p_(p), rule_(p.scans.rule) {}

  LATHE_INLINE void run(u32 sequence, u32 key_head) {
    const Span span = span_of(rule_.sequences, sequence);
    const int last = larger(span.length - 1, 0) / kChunk;
    const auto begin = [&](int number, u32 member) {
      const u32 head = head_of<B>(rule_, key_head, member);
      chunk_ =
          Chunk{sequence * Chunk::kHeads + head, span.first, span.length}.moved_by(number * kChunk);
      member_ = member;
      is_first_ = number == 0;
      stage_tokens();
    };
    for (int number = 0; number < last; ++number) {
      for (u32 member = 0; member < B.family(); ++member) {
        begin(number, member);
        for (first_row_ = 0; first_row_ < kShape.value_dim; first_row_ += kWarps * kRows)
          store_rows<DType::f32>(checkpoint(chunk_.next()), run_forwards(false));
      }
    }
    for (int number = last; number >= 0; --number) {
      for (u32 member = 0; member < B.family(); ++member) {
        begin(number, member);
        for (first_row_ = 0; first_row_ < kShape.value_dim; first_row_ += kWarps * kRows)
          run_backwards();
        store_tokens();
        if (tokens() > 0) store_decays();
      }
    }
  }

 private:
  LATHE_INLINE static u32 warp() { return ptx::thread_index() / kWarpSize; }
  LATHE_INLINE static u32 column(int c) { return c * kWarpSize + lane_index(); }
  LATHE_INLINE u32 row(int r) const { return first_row_ + warp() * kRows + r; }
  LATHE_INLINE bool has_row(int r) const { return row(r) < kShape.value_dim; }
  LATHE_INLINE int tokens() const { return smaller(chunk_.left, kChunk); }
  LATHE_INLINE bool is_last_of(int heads) const {
    return !B.shares(heads) || member_ + 1 == B.family();
  }
  LATHE_INLINE bool is_first_of(int heads) const { return !B.shares(heads) || member_ == 0; }

  LATHE_INLINE char* place_in(const TokenView& view, int heads, int t) const {
    return view.at(chunk_.sequence(), chunk_.first + t,
                   rule_.head_in(heads, chunk_.head(), kShape.heads()));
  }
  LATHE_INLINE Token& token(int t) const {
    return reinterpret_cast<Token*>(p_.scratch +
                                    u64{ptx::block_index()} * B.exact_scratch_bytes())[t];
  }
  LATHE_INLINE float& history(int t, int r, int c) const {
    return reinterpret_cast<float*>(
        &token(kChunk))[((t * kRows + r) * kColumns + c) * B.kThreads + ptx::thread_index()];
  }
  LATHE_INLINE char* checkpoint(const Chunk& chunk) const {
    return snapshot_of<kChunked>(p_, chunk, 0, false);
  }
  LATHE_INLINE char* given(const StateView& states) const {
    return states.data == nullptr ? nullptr
                                  : state_row<kShape>(states, chunk_.sequence(), chunk_.head(), 0);
  }

  template <class Visit>
  LATHE_INLINE static void for_each_element(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) visit(i / kColumns, i % kColumns);
  }

  // A null state is one of zeros, and is not stored.
  template <DType T>
  LATHE_INLINE Rows load_rows(const char* state) const {
    Rows rows;
    for_each_element([&](int r, int c) {
      rows.values[r][c] =
          load_number<T>(state, row(r) * kShape.key_dim + column(c),
                         state != nullptr && has_row(r) && column(c) < kShape.key_dim);
    });
    return rows;
  }

  template <DType T>
  LATHE_INLINE void store_rows(char* state, const Rows& rows) const {
    for_each_element([&](int r, int c) {
      store_number<T>(state, row(r) * kShape.key_dim + column(c),
                      state != nullptr && has_row(r) && column(c) < kShape.key_dim,
                      rows.values[r][c]);
    });
  }

  LATHE_INLINE float stage_vector(float* to, const char* from) const {
    float squares = 0;
    for (int c = 0; c < kColumns; ++c) {
      to[column(c)] = load_number<kShape.keys>(from, column(c), column(c) < kShape.key_dim);
      squares = ptx::fma(to[column(c)], to[column(c)], squares);
    }
    const float norm =
        rule_.l2norm != 0 ? ptx::rsqrt(sum_over_lanes<kWarpSize>(squares) + kL2NormEps) : 1;
    for (int c = 0; c < kColumns; ++c) to[column(c)] *= norm;
    return norm;
  }

  LATHE_INLINE TokenGates gates_of(int t, u32 channel) const {
    return {rule_.gates, chunk_.sequence(), static_cast<u32>(chunk_.first + t), chunk_.head(),
            smaller<u32>(channel, kShape.decays() - 1)};
  }

  LATHE_INLINE void stage_tokens() const {
    ptx::sync_block();
    for (int t = static_cast<int>(warp()); t < tokens(); t += kWarps) {
      Token& own = token(t);
      const float query_norm = stage_vector(own.q, place_in(rule_.q, kShape.query_heads, t));
      const float key_norm = stage_vector(own.k, place_in(rule_.k, kShape.key_heads, t));
#pragma unroll 1
      for (int c = 0; c < kColumns; ++c) {
        own.alpha[column(c)] = gates_of(t, column(c)).values(rule_.gates).alpha(rule_.gates);
        if (is_first_of(kShape.query_heads)) own.gradients[0][column(c)] = 0;
        if (is_first_of(kShape.key_heads)) own.gradients[1][column(c)] = 0;
        own.gradients[2][column(c)] = 0;
      }
      if (lane_index() != 0) continue;
      own.beta = gates_of(t, 0).values(rule_.gates).beta(rule_.gates);
      own.dbeta = 0;
      own.norms[0] = query_norm;
      own.norms[1] = key_norm;
    }
    ptx::sync_block();
  }

  LATHE_INLINE static float dot(const float* own, const float* vector) {
    float sum = 0;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) sum = ptx::fma(own[c], vector[column(c)], sum);
    return sum_over_lanes<kWarpSize>(sum);
  }

  LATHE_INLINE float residual(const Rows& decayed, int t, int r) const {
    const float value =
        load_number<kShape.dtype>(place_in(rule_.v, kShape.value_heads, t), row(r), has_row(r));
    return value - dot(decayed.values[r], token(t).k);
  }

  // The history has each token's state once decayed.
  LATHE_INLINE Rows run_forwards(bool keeps_history) const {
    Rows state = is_first_ ? load_rows<kShape.state>(given(rule_.sequences.source))
                           : load_rows<DType::f32>(checkpoint(chunk_));
#pragma unroll 1
    for (int t = 0; t < tokens(); ++t) {
      const Token& own = token(t);
      for_each_element([&](int r, int c) { state.values[r][c] *= own.alpha[column(c)]; });
      if (keeps_history)
        for_each_element([&](int r, int c) { history(t, r, c) = state.values[r][c]; });
      float u[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) u[r] = own.beta * residual(state, t, r);
      for_each_element([&](int r, int c) {
        state.values[r][c] = ptx::fma(u[r], own.k[column(c)], state.values[r][c]);
      });
    }
    return state;
  }

  LATHE_INLINE void run_backwards() const {
    run_forwards(true);
    Rows gradient = chunk_.left <= kChunk
                        ? load_rows<kShape.state>(given(rule_.sequences.destination))
                        : load_rows<DType::f32>(checkpoint(chunk_.next()));
#pragma unroll 1
    for (int t = tokens() - 1; t >= 0; --t) undo(t, gradient);
    if (is_first_) {
      store_rows<kShape.state>(given(p_.dinitial), gradient);
    } else {
      store_rows<DType::f32>(checkpoint(chunk_), gradient);
    }
  }

  LATHE_INLINE void undo(int t, Rows& gradient) const {
    Token& own = token(t);
    Rows decayed;
    for_each_element([&](int r, int c) { decayed.values[r][c] = history(t, r, c); });
    float sums[3][kColumns] = {};
    float dbeta = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float* d = gradient.values[r];
      const float* s = decayed.values[r];
      const float g = rule_.scale * load_number<kShape.out>(place_in(rule_.out, kShape.heads(), t),
                                                            row(r), has_row(r));
      const float x = residual(decayed, t, r);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) d[c] = ptx::fma(g, own.q[column(c)], d[c]);
      const float y = dot(d, own.k);
      const float u = own.beta * x;
      const float dv = own.beta * y;
      dbeta = ptx::fma(y, x, dbeta);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        sums[0][c] = ptx::fma(g, ptx::fma(u, own.k[column(c)], s[c]), sums[0][c]);
        sums[1][c] = ptx::fma(u, d[c], ptx::fma(-dv, s[c], sums[1][c]));
        d[c] = ptx::fma(-dv, own.k[column(c)], d[c]);
        sums[2][c] = ptx::fma(d[c], s[c], sums[2][c]);
        d[c] *= own.alpha[column(c)];
      }
      if (lane_index() == 0 && has_row(r))
        own.dv[row(r)] = dv + (is_first_of(kShape.value_heads) ? 0 : own.dv[row(r)]);
    }

    constexpr int kSums = 3 * kPadded + 1;
    auto* of_warps = reinterpret_cast<float*>(ptx::shared_memory());
#pragma unroll
    for (int i = 0; i < 3 * kColumns; ++i)
      of_warps[warp() * kSums + column(i)] = sums[i / kColumns][i % kColumns];
    if (lane_index() == 0) of_warps[warp() * kSums + kSums - 1] = dbeta;
    ptx::sync_block();
    for (u32 i = ptx::thread_index(); i < kSums; i += B.kThreads) {
      float& total = i + 1 < kSums ? own.gradients[i / kPadded][i % kPadded] : own.dbeta;
      for (int w = 0; w < kWarps; ++w) total += of_warps[w * kSums + i];
    }
    ptx::sync_block();
  }

  LATHE_INLINE void store_vector(char* to, const float* gradient, const float* vector,
                                 float norm) const {
    float own[kColumns];
    for (int c = 0; c < kColumns; ++c) own[c] = gradient[column(c)];
    const float along = rule_.l2norm != 0 ? dot(own, vector) : 0;
    for (int c = 0; c < kColumns; ++c)
      store_number<kShape.keys>(to, column(c), column(c) < kShape.key_dim,
                                norm * ptx::fma(-along, vector[column(c)], own[c]));
  }

  LATHE_INLINE void store_tokens() const {
    for (int t = static_cast<int>(warp()); t < tokens(); t += kWarps) {
      const Token& own = token(t);
      if (is_last_of(kShape.query_heads))
        store_vector(place_in(p_.dq, kShape.query_heads, t), own.gradients[0], own.q, own.norms[0]);
      if (is_last_of(kShape.key_heads))
        store_vector(place_in(p_.dk, kShape.key_heads, t), own.gradients[1], own.k, own.norms[1]);
      for (u32 i = lane_index(); i < kShape.value_dim && is_last_of(kShape.value_heads);
           i += kWarpSize)
        store_number<kShape.dtype>(place_in(p_.dv, kShape.value_heads, t), i, true, own.dv[i]);
      if (lane_index() != 0 || p_.dbeta.data == nullptr) continue;
      const float slope =
          beta_slope(rule_.gates, gates_of(t, 0).values(rule_.gates).given[Gates::kBeta]);
      store_as(rule_.gates.views[Gates::kBeta].dtype, place_in(p_.dbeta, kShape.heads(), t),
               own.dbeta * slope);
    }
  }

  // The first warp does it, with a lane for each decay.
  LATHE_INLINE void store_decays() const {
    if (warp() != 0) return;
    const u64 record = chunk_.number<kChunked>(p_.scans) / kShape.heads();
    const GateView& g = rule_.gates.views[Gates::kG];
    float by_rate = 0;
    for (u32 channel = lane_index(); channel < kShape.decays(); channel += kWarpSize) {
      float by_bias = 0;
      for (int t = 0; t < tokens(); ++t) {
        float sum = 0;
        for (int i = 0; i < kShape.key_dim / kShape.decays(); ++i)
          sum += token(t).gradients[2][channel + i];
        const DecaySlopes slopes = gates_of(t, channel).decay_slopes(rule_.gates);
        by_rate = ptx::fma(sum, slopes.by_a_log, by_rate);
        by_bias = ptx::fma(sum, slopes.by_gate, by_bias);
        if (p_.dg.data != nullptr)
          store_as(g.dtype, place_in(p_.dg, kShape.heads(), t) + TokenGates::offset(g, channel),
                   sum * slopes.by_gate);
      }
      for (int part = 0; part < B.bias_parts(); ++part)
        ptx::store(partial_bias<B>(p_, record, part, chunk_.head()) + channel,
                   part == 0 ? by_bias : 0);
    }
    by_rate = sum_over_lanes<kWarpSize>(by_rate);
    if (lane_index() < B.rate_parts())
      ptx::store(partial_rate<B>(p_, record, lane_index(), chunk_.head()),
                 lane_index() == 0 ? by_rate : 0);
  }

  const BackwardParams& p_;
  const RuleParams& rule_;
  Chunk chunk_{};
  u32 member_ = 0;
  bool is_first_ = false;  // chunk of its sequence
  u32 first_row_ = 0;
};

}  // namespace lathe::delta
