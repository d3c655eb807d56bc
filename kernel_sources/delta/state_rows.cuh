// One thread's part of a state, in registers.
#pragma once

#include "delta/decode_token.cuh"

namespace lathe::delta {

template <DecodeConfig C>
class StateRows {
  static constexpr RuleShape kShape = C.shape;
  static constexpr int kPiece = C.piece_elements();
  static constexpr int kElements = C.elements();
  static constexpr int kWarpRows = kWarpSize / C.lanes;  // at a time
  using Piece = Packed<kShape.state, kPiece, C.aligned != 0>;
  using Token = StagedToken<C>;

 public:
  struct Stored {
    Piece pieces[C.rows][C.pieces()];
  };

  LATHE_INLINE explicit StateRows(const DecodeBlock<C>& block)
      : block_(block),
        lane_(ptx::thread_index() % C.lanes),
        first_row_(ptx::thread_index() / kWarpSize * kWarpRows * C.rows +
                   ptx::thread_index() % kWarpSize / C.lanes) {}

  // Loading and taking are two steps, so that other work fits between them.
  LATHE_INLINE Stored load(const StateView& states, int slot) const {
    Stored stored;
    for_each_piece(states, slot, [&](int r, int i, char* address, int count) {
      stored.pieces[r][i] = Piece::load(address, count);
    });
    return stored;
  }

  LATHE_INLINE void take(const Stored& stored) {
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
#pragma unroll
      for (int e = 0; e < kElements; ++e) state_[r][e] = stored.pieces[r][e / kPiece][e % kPiece];
    }
  }

  LATHE_INLINE void store(const StateView& states, int slot) const {
    for_each_piece(states, slot, [&](int r, int i, char* address, int count) {
      Piece::round(state_[r] + i * kPiece).store(address, count);
    });
  }

  LATHE_INLINE void step(const Token& token, float (&u)[C.rows], float (&out)[C.rows]) {
    if constexpr (kShape.channel_decay != 0) decay_columns(token.alphas());
    float vector[kElements];
    read_columns(token.k, vector);
    const float alpha = kShape.channel_decay != 0 ? 1 : token.alpha;
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
      u[r] = token.beta * ptx::fma(-alpha, dot(state_[r], vector), token.v[row(r)]);
#pragma unroll
      for (int e = 0; e < kElements; ++e)
        state_[r][e] = ptx::fma(u[r], vector[e], alpha * state_[r][e]);
    }
    read_columns(token.q, vector);
#pragma unroll
    for (int r = 0; r < C.rows; ++r) out[r] = dot(state_[r], vector);
  }

  // A decay and then `add` round as a step's update does.
  LATHE_INLINE void decay(float alpha) {
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
#pragma unroll
      for (int e = 0; e < kElements; ++e) state_[r][e] *= alpha;
    }
  }

  LATHE_INLINE void decay_columns(const typename Token::Four* alphas) {
    float vector[kElements];
    read_columns(alphas, vector);
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
#pragma unroll
      for (int e = 0; e < kElements; ++e) state_[r][e] *= vector[e];
    }
  }

  LATHE_INLINE void add(const typename Token::Four* k, const typename Token::Four* u) {
    float vector[kElements];
    read_columns(k, vector);
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
      const float own = reinterpret_cast<const float*>(u)[row(r)];
#pragma unroll
      for (int e = 0; e < kElements; ++e) state_[r][e] = ptx::fma(own, vector[e], state_[r][e]);
    }
  }

  LATHE_INLINE void store_output(const TokenView& view, u32 token,
                                 const float (&out)[C.rows]) const {
    constexpr int kSize = size_of(kShape.out);
    char* first =
        view.at(block_.sequence, token, block_.head) + (block_.first_row + row(0)) * kSize;
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
      Packed<kShape.out, 1>::round(out + r).store(first + r * kWarpRows * kSize,
                                                  lane_ == 0 && block_.has_row(row(r)));
    }
  }

  // Calls visit(row of the head, its value) on one of each row's lanes.
  template <class Visit>
  LATHE_INLINE void for_each_output(const float (&out)[C.rows], const Visit& visit) const {
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
      if (lane_ == 0 && block_.has_row(row(r))) visit(block_.first_row + row(r), out[r]);
    }
  }

 private:
  LATHE_INLINE u32 row(int r) const { return first_row_ + r * kWarpRows; }
  LATHE_INLINE u32 column(int piece) const { return (piece * C.lanes + lane_) * kPiece; }

  LATHE_INLINE void read_columns(const typename Token::Four* staged, float* values) const {
#pragma unroll
    for (int e = 0; e < kElements; e += 4) {
      const auto four = staged[(column(e / kPiece) + e % kPiece) / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[e + i] = four.values[i];
    }
  }

  template <class Visit>
  LATHE_INLINE void for_each_piece(const StateView& states, int slot, const Visit& visit) const {
    if (slot == kNoSlot) return;
    char* first = block_.row_in(states, slot, row(0)) + lane_ * kWordBytes;
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
#pragma unroll
      for (int i = 0; i < C.pieces(); ++i) {
        const bool whole = (i + 1) * C.lanes * kPiece <= kShape.key_dim;
        const int left = whole ? kPiece : kShape.key_dim - static_cast<int>(column(i));
        visit(r, i, first + (r * kWarpRows * kShape.state_row_bytes() + i * C.lanes * kWordBytes),
              block_.has_row(row(r)) ? left : 0);
      }
    }
  }

  // The dot product over all lanes of a row. Two chains of sums halve the latency.
  LATHE_INLINE static float dot(const float* a, const float* b) {
    float sums[2] = {a[0] * b[0], a[1] * b[1]};
#pragma unroll
    for (int e = 2; e < kElements; ++e) sums[e % 2] = ptx::fma(a[e], b[e], sums[e % 2]);
    return sum_over_lanes<C.lanes>(sums[0] + sums[1]);
  }

  DecodeBlock<C> block_;
  u32 lane_;
  u32 first_row_;
  float state_[C.rows][kElements];
};

}  // namespace lathe::delta
