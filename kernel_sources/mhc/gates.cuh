// From a token's sums to its gates, and to the layer's input.
#pragma once

#include "mhc/mix.cuh"

namespace lathe::mhc {

LATHE_INLINE void add_to(Word& sum, const Word& term) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sum.part[i] =
        ptx::bits_of(ptx::float_from_bits(sum.part[i]) + ptx::float_from_bits(term.part[i]));
  }
}

// One warp calls these two. The loads may be long on their way, so they are apart from the stores.
template <Shape S>
LATHE_INLINE float load_affine(const Params& p, u32 lane) {
  if (lane < S.rows()) return ptx::load(p.base + lane);
  return lane - kMaxRows < S.scales() ? ptx::load(p.scale + lane - kMaxRows) : 0;
}

LATHE_INLINE void store_affine(Affine& affine, u32 lane, float value) {
  if (lane < kMaxRows) affine.base[lane] = value;
  if (lane - kMaxRows < 3) affine.scale[lane - kMaxRows] = value;
}

// What normalises streams with this sum of squares.
template <Shape S>
LATHE_INLINE float rho_for(float squares, const Params& p) {
  constexpr float kShare = 1.0F / (S.streams * S.hidden);
  if (S.eps_outside == 0) return ptx::rsqrt(ptx::fma(squares, kShare, p.rms_eps));
  return ptx::reciprocal(ptx::reciprocal(ptx::rsqrt(squares * kShare)) + p.rms_eps);
}

// A model's first site has none to take over, and reads the first stream.
constexpr float first_site_pre(int stream) { return stream == 0 ? 1 : 0; }

template <Shape S>
LATHE_INLINE float given_pre(const Params& p, int stream, u32 token) {
  if (S.pre_form != PreForm::shifted) return 1.0F / S.streams;
  if (p.pre.data == nullptr) return first_site_pre(stream);
  return ptx::load(reinterpret_cast<const float*>(p.pre.at(token)) + stream);
}

// The first kWords of a token's sums.
template <Shape S, int kWords>
class Sums {
 public:
  LATHE_INLINE Sums(const Word* first, int stride, const Params& p) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[i] = first[i * stride];
    rho_ = rho_for<S>(squares(), p);
  }

  LATHE_INLINE float squares() const {
    float sum = 0;
#pragma unroll
    for (int s = 0; s < S.streams; ++s) sum += product(s, s);
    return sum;
  }
  LATHE_INLINE float projected(int row) const { return at(4 * S.gram_words() + row); }

  // The dot product of streams a and b, for a <= b.
  LATHE_INLINE float product(int a, int b) const {
    return at(2 * (a < 2 ? b : S.streams + b - 2) + a % 2);
  }

  LATHE_INLINE float logit(int row, const Affine& affine) const {
    const float scale = affine.scale[smaller(row / S.streams, 2)];
    return ptx::fma(rho_ * projected(row), scale, affine.base[row]);
  }

  LATHE_INLINE float pre(int stream, const Affine& affine, const Params& p) const {
    return sigmoid(logit(stream, affine)) + p.pre_eps;
  }

 private:
  LATHE_INLINE float at(int i) const { return ptx::float_from_bits(words_[i / 4].part[i % 4]); }

  Word words_[kWords];
  float rho_;
};

// u = sum over s of pre[s] R[s]. The norm's sum of squares is pre^T G pre, for the streams' Gram
// matrix G, which spares a second reduction over the splits. Only where the streams cancel is that
// too coarse. All threads that have the token see so alike, and then sum the squares of u itself.
template <Shape S>
class Collapser {
 public:
  LATHE_INLINE Collapser(const Sums<S, S.urgent_words()>& sums, const Affine& affine,
                         const Params& p, const float (&given)[S.streams])
      : p_(p) {
    // G is good to about 2^-20, so this leaves the factor good to 2^-13.
    constexpr float kMostCancellation = 256;
#pragma unroll
    for (int s = 0; s < S.streams; ++s)
      pre_[s] = S.pre_form == PreForm::own ? sums.pre(s, affine, p) : given[s];
    float squares = 0;
    float apart = 0;  // what the streams' squares come to before they cancel
#pragma unroll
    for (int a = 0; a < S.streams; ++a) {
      float row = pre_[a] * sums.product(a, a);
      apart = ptx::fma(pre_[a], row, apart);
#pragma unroll
      for (int b = a + 1; b < S.streams; ++b) row = ptx::fma(2 * pre_[b], sums.product(a, b), row);
      squares = ptx::fma(pre_[a], row, squares);
    }
    margin_ = ptx::fma(kMostCancellation, squares, -apart);
    factor_ = factor_for(squares);
  }

  // With no projection there is no G, so a norm always needs `use_own_squares`.
  LATHE_INLINE Collapser(const Params& p, const float (&given)[S.streams])
      : p_(p), factor_(0), margin_(-1) {
#pragma unroll
    for (int s = 0; s < S.streams; ++s) pre_[s] = given[s];
  }

  LATHE_INLINE bool cancels() const { return p_.weight != nullptr && !(margin_ >= 0); }

  LATHE_INLINE Word collapse(const Streams<S>& streams) const { return streams.collapse(pre_); }

  LATHE_INLINE static float squares_of(const Word& u) {
    float squares = 0;
#pragma unroll
    for (int column = 0; column < kWordColumns; ++column) {
      const float value = unpack<S.dtype>(u.part, column);
      squares = ptx::fma(value, value, squares);
    }
    return squares;
  }

  // Takes the sum of u's squares over the whole token. A token that does not cancel ignores it, so
  // its bits do not depend on its neighbours.
  LATHE_INLINE void use_own_squares(float squares) {
    if (cancels()) factor_ = factor_for(squares);
  }

  LATHE_INLINE Word normalise(const Word& u, const Word& weight) const {
    if (p_.weight == nullptr) return u;
    float values[kWordColumns];
#pragma unroll
    for (int column = 0; column < kWordColumns; ++column)
      values[column] =
          unpack<S.dtype>(u.part, column) * factor_ * unpack<S.dtype>(weight.part, column);
    return pack<S.dtype>(values);
  }

 private:
  LATHE_INLINE float factor_for(float squares) const {
    return ptx::rsqrt(ptx::fma(squares, 1.0F / S.hidden, p_.norm_eps));
  }

  const Params& p_;
  float pre_[S.streams];
  float factor_;
  float margin_;  // negative where the streams cancel
};

// Beside a quantised result, the 16-bit one is optional.
template <Shape S>
LATHE_INLINE void store_result(const Params& p, u32 token, u32 column, const Word& result) {
  if (!S.quant.is_on() || p.out.data != nullptr)
    ptx::store_word(p.out.at(token) + 2 * column, result);
}

// One step of Sinkhorn, over rows or over columns. `factors` come as those of the step before,
// which are applied here, and leave as this step's. So only one FMA lies between two reciprocals.
template <int N, bool kRows>
LATHE_INLINE void normalise(float (&matrix)[N * N], float (&factors)[N], float eps) {
  float sums[N];
#pragma unroll
  for (int line = 0; line < N; ++line) {
    sums[line] = eps;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float& element = matrix[kRows ? line * N + i : i * N + line];
      sums[line] = ptx::fma(element, factors[i], sums[line]);
      element *= factors[i];
    }
  }
#pragma unroll
  for (int line = 0; line < N; ++line) factors[line] = ptx::reciprocal(sums[line]);
}

// Where Sinkhorn starts. logit(row) is that of a row of fn.
template <int N, class Logit>
LATHE_INLINE void softmax_rows(float (&matrix)[N * N], const Logit& logit, float eps) {
#pragma unroll
  for (int s = 0; s < N; ++s) {
    float* row = matrix + s * N;
#pragma unroll
    for (int d = 0; d < N; ++d) row[d] = logit((2 + s) * N + d);
    float most = row[0];
#pragma unroll
    for (int d = 1; d < N; ++d) most = larger(most, row[d]);
    float sum = 0;
#pragma unroll
    for (int d = 0; d < N; ++d) {
      row[d] = ptx::exp(row[d] - most);
      sum += row[d];
    }
    const float share = ptx::reciprocal(sum);
#pragma unroll
    for (int d = 0; d < N; ++d) row[d] = ptx::fma(row[d], share, eps);
  }
}

// Where comb has this element of Sinkhorn's result, and the other way round.
template <Shape S>
constexpr int stored_place(int i) {
  return S.comb_form == CombForm::transposed ? i % S.streams * S.streams + i / S.streams : i;
}

// One thread does it all: across lanes, the shuffles would take longer than the work.
template <Shape S, class Logit>
LATHE_INLINE void store_gates(const Logit& logit, const Params& p, u32 token) {
  constexpr int kN = S.streams;
  if constexpr (S.pre_form == PreForm::shifted) {
    float pre[kN];
#pragma unroll
    for (int s = 0; s < kN; ++s) pre[s] = sigmoid(logit(s)) + p.pre_eps;
    Packed<DType::f32, kN>::round(pre).store(p.pre_out.at(token));
  }
  float post[kN];
#pragma unroll
  for (int s = 0; s < kN; ++s) {
    post[s] = p.post_mult * sigmoid(logit(kN + s));
    if (!S.has_comb()) post[s] += p.pre_eps;
  }
  Packed<DType::f32, kN>::round(post).store(p.post_out.at(token));
  if constexpr (S.has_comb()) {
    float comb[kN * kN];
    softmax_rows<kN>(comb, logit, p.sinkhorn_eps);
    float factors[kN];
#pragma unroll
    for (float& factor : factors) factor = 1;
    normalise<kN, false>(comb, factors, p.sinkhorn_eps);
#pragma unroll 1
    for (int i = 1; i < p.sinkhorn_iters; ++i) {
      normalise<kN, true>(comb, factors, p.sinkhorn_eps);
      normalise<kN, false>(comb, factors, p.sinkhorn_eps);
    }
    float stored[kN * kN];
#pragma unroll
    for (int i = 0; i < kN * kN; ++i) stored[stored_place<S>(i)] = comb[i] * factors[i % kN];
    Packed<DType::f32, kN * kN>::round(stored).store(p.comb_out.at(token));
  }
}

// For the backward pass.
template <Shape S, class Totals>
LATHE_INLINE void store_projection(const Totals& totals, const Params& p, u32 token) {
  auto* to = reinterpret_cast<float*>(p.projection.at(token));
#pragma unroll
  for (int row = 0; row < S.rows(); ++row) ptx::store(to + row, totals.projected(row));
  ptx::store(to + S.rows(), totals.squares());
}

template <Shape S>
LATHE_INLINE void store_gates(const Word* totals, int stride, const Affine& affine, const Params& p,
                              u32 token) {
  using All = Sums<S, S.sum_words()>;
  if constexpr (S.has_gates()) {
    const All sums(totals, stride, p);
    store_gates<S>([&](int row) { return sums.logit(row, affine); }, p, token);
  }
  // Read again and last: before Sinkhorn, it would slow calls with no projection by 1%.
  if (p.projection.data != nullptr) [[unlikely]]
    store_projection<S>(All(totals + ptx::hidden(0), stride, p), p, token);
}

}  // namespace lathe::mhc
