// The convolution's gradients. With e = dy silu'(y), for the output y before SiLU, token t gives
//
//   dx[t - (width - 1) + j] += w[j] e[t]     dw[j] += e[t] x[t - (width - 1) + j]     dbias += e[t]
//
// A thread walks along its part of the tokens with a few channels, and keeps the last inputs and
// the unfinished dx in registers. It reads width - 1 tokens past its part, which complete its last
// dx. Each part leaves a partial row of dw and dbias, and a second kernel adds those up in order.
#pragma once

#include "common/packed.cuh"
#include "common/sequences.cuh"
#include "conv/backward.h"

namespace lathe::conv {

template <BackwardConfig C>
class ChannelGradients {
  static constexpr ConvShape kShape = C.shape;
  static constexpr int kWidth = kShape.width;
  static constexpr int kWindow = kShape.window();
  static constexpr int kN = C.vector;
  static constexpr DType kGivenBias = kShape.bias;
  static constexpr DType kBias = kGivenBias == DType::none ? DType::f32 : kGivenBias;
  using Token = Packed<kShape.dtype, kN, C.aligned != 0>;
  using Column = Packed<kShape.state, 1>;

 public:
  LATHE_INLINE ChannelGradients(const BackwardParams& p, int channel)
      : p_(p), channel_(channel), count_(smaller(kShape.channels - channel, kN)) {
    weights_ =
        weights_.load(p.weight + channel * (kWidth * size_of(kShape.weight)), count_ * kWidth);
    if (kGivenBias != DType::none) bias_ = bias_.load(p.bias + channel * size_of(kBias), count_);
  }

  // Tokens `begin` to `end` of sequence n. From its start, that includes its initial window.
  LATHE_INLINE void walk(u32 n, Span span, int begin, int end) {
    start(n, span, begin);
#pragma unroll 1
    for (int first = begin; first < end + kWindow; first += C.ahead) {
      Token x[C.ahead];
      Token dy[C.ahead];
#pragma unroll
      for (int i = 0; i < C.ahead; ++i) {
        const int count = first + i < smaller(span.length, end + kWindow) ? count_ : 0;
        x[i] = Token::load(address(p_.x, n, span.first + first + i), count);
        dy[i] = Token::load(address(p_.dy, n, span.first + first + i), count);
      }
      prefetch(n, span.first + first + C.ahead, span.first + smaller(span.length, end + kWindow));
#pragma unroll
      for (int i = 0; i < C.ahead; ++i) {
        const int t = first + i;
        float finished[kN];
        step(x[i], dy[i], t < span.length, t < end, finished);
        const bool is_own = begin == 0 || t - kWindow >= begin;
        if (is_own && t < end + kWindow) store(n, span, t, finished);
      }
    }
  }

  // For tokens in no sequence.
  LATHE_INLINE void store_zeros(int begin, int end) const {
#pragma unroll 1
    for (int t = begin; t < end && p_.dx.data != nullptr; ++t)
      Token().store(address(p_.dx, 0, t), count_);
  }

  LATHE_INLINE void store_sums(u32 part) const {
#pragma unroll
    for (int c = 0; c < kN; ++c) {
      if (c >= count_) break;
      if (p_.partial_dbias != nullptr)
        ptx::store(p_.partial_dbias + u64{part} * C.bias_row() + channel_ + c, dbias_[c]);
      if (p_.partial_dweight == nullptr) continue;
      float* row = p_.partial_dweight + u64{part} * C.weight_row() + (channel_ + c) * kWidth;
      Packed<DType::f32, kWidth>::round(dweight_[c]).store(reinterpret_cast<char*>(row));
    }
  }

 private:
  LATHE_INLINE char* address(const TokenView& view, u32 n, int token) const {
    return view.at(n, token) + channel_ * size_of(kShape.dtype);
  }

  LATHE_INLINE char* address(const StateView& view, u32 n, int c, int column) const {
    return view.data + n * view.slot_stride + (channel_ + c) * view.channel_stride +
           column * view.column_stride;
  }

  // Neighbouring threads have the same line, so each asks L2 for another token's.
  LATHE_INLINE void prefetch(u32 n, int first, int end) const {
    const int token = first + static_cast<int>(ptx::thread_index() % C.ahead);
    const bool takes_x = ptx::thread_index() / C.ahead % 2 == 0;
    if (token < end)
      ptx::prefetch_line(takes_x ? address(p_.x, n, token) : address(p_.dy, n, token));
  }

  LATHE_INLINE float load_column(const StateView& view, u32 n, int c, int column) const {
    return Column::load(address(view, n, c, column), view.data != nullptr && c < count_)[0];
  }

  LATHE_INLINE void start(u32 n, Span span, int begin) {
#pragma unroll
    for (int j = 0; j < kWindow; ++j) {
      const int t = begin - kWindow + j;
      const Token x = Token::load(address(p_.x, n, span.first + t), t >= 0 ? count_ : 0);
#pragma unroll
      for (int c = 0; c < kN; ++c) {
        inputs_[c][j] = t >= 0 ? x[c] : load_column(p_.sequences.source, n, c, t + kWindow);
        pending_[c][j] = 0;
      }
    }
  }

  // `finished` is the gradient of the input that leaves the window.
  LATHE_INLINE void step(const Token& x, const Token& dy, bool exists, bool is_own,
                         float (&finished)[kN]) {
#pragma unroll
    for (int c = 0; c < kN; ++c) {
      const auto input = [&](int j) { return j < kWindow ? inputs_[c][j] : x[c]; };
      float e = dy[c];
      if constexpr (kShape.silu != 0) {
        float y = bias_[c];
#pragma unroll
        for (int j = 0; j < kWidth; ++j) y = ptx::fma(weights_[c * kWidth + j], input(j), y);
        const float gate = sigmoid(y);
        e = exists ? e * gate * ptx::fma(y, 1 - gate, 1.0F) : 0;
      }
      if (is_own) {
        dbias_[c] += e;
#pragma unroll
        for (int j = 0; j < kWidth; ++j) dweight_[c][j] = ptx::fma(e, input(j), dweight_[c][j]);
      }
      finished[c] = ptx::fma(weights_[c * kWidth], e, pending_[c][0]);
#pragma unroll
      for (int j = 1; j < kWidth; ++j) {
        pending_[c][j - 1] =
            ptx::fma(weights_[c * kWidth + j], e, j < kWindow ? pending_[c][j] : 0.0F);
        inputs_[c][j - 1] = input(j);
      }
    }
  }

  // `place` counts along the initial window and then the tokens. The last few are the final window.
  LATHE_INLINE void store(u32 n, Span span, int place, float (&values)[kN]) const {
    if (place >= span.length) [[unlikely]] {
#pragma unroll
      for (int c = 0; c < kN; ++c) values[c] += load_column(p_.dfinal, n, c, place - span.length);
    }
    if (place >= kWindow) {
      if (p_.dx.data != nullptr)
        Token::round(values).store(address(p_.dx, n, span.first + place - kWindow), count_);
    } else if (p_.sequences.destination.data != nullptr) {
#pragma unroll
      for (int c = 0; c < kN; ++c)
        Column::round(values + c).store(address(p_.sequences.destination, n, c, place), c < count_);
    }
  }

  const BackwardParams& p_;
  int channel_;
  int count_;
  Packed<kShape.weight, kN * kWidth, C.aligned != 0> weights_;
  Packed<kBias, kN, C.aligned != 0> bias_;
  float inputs_[kN][kWindow];
  float pending_[kN][kWindow];
  float dweight_[kN][kWidth] = {};
  float dbias_[kN] = {};
};

// Where sequence n lies in the run of all tokens.
LATHE_INLINE Span place_in_run(const Sequences& all, int n) {
  return all.cu_seqlens.columns != 0 ? span_of(all, n) : Span{n * all.tokens, all.tokens};
}

LATHE_INLINE int first_sequence_reaching(const Sequences& all, int token) {
  int low = 0;
  int high = all.count;
  while (low < high) {
    const int middle = (low + high) / 2;
    const Span span = place_in_run(all, middle);
    if (span.first + span.length < token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <BackwardConfig C>
LATHE_INLINE void backward(const BackwardParams& p) {
  const Sequences& all = p.sequences;
  const u32 part = ptx::block_index() / C.blocks_per_part();
  const auto channel = static_cast<int>(
      (ptx::block_index() % C.blocks_per_part() * C.threads + ptx::thread_index()) * C.vector);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (channel >= C.shape.channels) return;

  const int begin = static_cast<int>(part) * p.part_tokens;
  const int end = smaller(begin + p.part_tokens, p.all_tokens);
  ChannelGradients<C> gradients(p, channel);
  int written = begin;
#pragma unroll 1
  for (int n = first_sequence_reaching(all, begin); n < all.count; ++n) {
    const Span place = place_in_run(all, n);
    // An empty sequence belongs to the part that it lies in, or at the very end to the last.
    if (place.first >= end && end < p.all_tokens) break;
    const int from = larger(begin, place.first);
    const int to = smaller(end, place.first + place.length);
    if (from >= to && (place.length > 0 || place.first < begin)) continue;
    gradients.store_zeros(written, from);
    gradients.walk(n, span_of(all, n), from - place.first, to - place.first);
    written = larger(written, to);
  }
  gradients.store_zeros(written, end);
  gradients.store_sums(part);
}

}  // namespace lathe::conv
