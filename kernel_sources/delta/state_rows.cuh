// One thread's part of a state, in registers.
#pragma once

#include "delta/decode_token.cuh"

namespace lathe::delta {

// A number for each of a thread's rows. The lanes that share those take turns to hold them.
template <DecodeConfig C>
struct RowValues {
  float own[C.rows / C.joint_rows()];
};

template <DecodeConfig C>
class StateRows {
  static constexpr RuleShape kShape = C.shape;
  static constexpr int kPiece = C.piece_elements();
  static constexpr int kElements = C.elements();
  static constexpr int kJoint = C.joint_rows();
  static constexpr int kOwn = C.rows / kJoint;
  using Piece = Packed<kShape.state, kPiece, C.aligned != 0>;
  using Token = StagedToken<C>;

 public:
  struct Stored {
    Piece pieces[C.rows][C.pieces()];
  };

  LATHE_INLINE explicit StateRows(const DecodeBlock<C>& block)
      : block_(block),
        lane_(ptx::thread_index() % C.lanes),
        first_row_(ptx::thread_index() / C.lanes * C.rows) {}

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

  // Returns u.
  LATHE_INLINE RowValues<C> update(const Token& token) {
    if constexpr (kShape.channel_decay != 0) decay_columns(token.alphas());
    float vector[kElements];
    read_columns(token.k, vector);
    const float alpha = kShape.channel_decay != 0 ? 1 : token.alpha;
    RowValues<C> u = times(vector);
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      u.own[i] = token.beta * ptx::fma(-alpha, u.own[i], token.v[own_row(i)]);
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
      const float of_row = value_of_row(u, r);
#pragma unroll
      for (int e = 0; e < kElements; ++e)
        state_[r][e] = ptx::fma(of_row, vector[e], alpha * state_[r][e]);
    }
    return u;
  }

  LATHE_INLINE RowValues<C> output(const Token& token) const {
    float vector[kElements];
    read_columns(token.q, vector);
    return times(vector);
  }

  // A decay and then `add` round as an update does.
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
    typename Token::Four fours[ceil_div(C.rows, 4)];
#pragma unroll
    for (int i = 0; i < C.rows / 4; ++i) fours[i] = u[first_row_ / 4 + i];
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
      const float own =
          C.rows % 4 == 0 ? fours[r / 4].values[r % 4] : reinterpret_cast<const float*>(u)[row(r)];
#pragma unroll
      for (int e = 0; e < kElements; ++e) state_[r][e] = ptx::fma(own, vector[e], state_[r][e]);
    }
  }

  LATHE_INLINE void store_output(const TokenView& view, u32 token, const RowValues<C>& out) const {
    char* first = view.at(block_.sequence, token, block_.head);
    for_each_value(out, [&](u32 row, float value) {
      Packed<kShape.out, 1>::round(&value).store(first + row * size_of(kShape.out));
    });
  }

  // Calls visit(row of the head, its value) on one of each row's lanes.
  template <class Visit>
  LATHE_INLINE void for_each_value(const RowValues<C>& values, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (lane_ < kJoint && block_.has_row(own_row(i)))
        visit(block_.first_row + own_row(i), values.own[i]);
    }
  }

 private:
  LATHE_INLINE u32 row(int r) const { return first_row_ + r; }
  LATHE_INLINE u32 own_row(int i) const { return row(i * kJoint) + lane_ % kJoint; }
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
        visit(r, i, first + (r * kShape.state_row_bytes() + i * C.lanes * kWordBytes),
              block_.has_row(row(r)) ? left : 0);
      }
    }
  }

  LATHE_INLINE static float value_of_row(const RowValues<C>& values, int r) {
    if constexpr (kJoint == 1) return values.own[r];
    const u32 holder = ptx::thread_index() % kWarpSize / kJoint * kJoint + r % kJoint;
    return from_lane(values.own[r / kJoint], holder);
  }

  // The rows' products with a vector. In each of the first exchanges, a lane hands half of its rows
  // to the other one. That takes fewer shuffles than summing each row alone, and gives the same
  // bits.
  LATHE_INLINE RowValues<C> times(const float* vector) const {
    float sums[C.rows];
#pragma unroll
    for (int r = 0; r < C.rows; ++r) sums[r] = own_dot(state_[r], vector);
#pragma unroll
    for (int mask = 1; mask < kJoint; mask *= 2) {
      const bool keeps_odd = (lane_ & mask) != 0;
#pragma unroll
      for (int i = 0; i < C.rows / (2 * mask); ++i) {
        const float even = sums[2 * i];
        const float odd = sums[2 * i + 1];
        sums[i] = (keeps_odd ? odd : even) + ptx::shuffle_xor(keeps_odd ? even : odd, mask);
      }
    }
    RowValues<C> result;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
#pragma unroll
      for (int mask = kJoint; mask < C.lanes; mask *= 2) sums[i] += ptx::shuffle_xor(sums[i], mask);
      result.own[i] = sums[i];
    }
    return result;
  }

  // Two chains of sums halve the latency.
  LATHE_INLINE static float own_dot(const float* a, const float* b) {
    float sums[2] = {a[0] * b[0], a[1] * b[1]};
#pragma unroll
    for (int e = 2; e < kElements; ++e) sums[e % 2] = ptx::fma(a[e], b[e], sums[e % 2]);
    return sums[0] + sums[1];
  }

  DecodeBlock<C> block_;
  u32 lane_;
  u32 first_row_;
  float state_[C.rows][kElements];
};

}  // namespace lathe::delta
