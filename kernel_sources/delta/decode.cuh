// The gated delta rule, token by token:
//
//   u = beta (v - alpha S k),   S = alpha S + u k^T,   o = scale S q
//
// Rows of S never mix, so a block takes some rows of one head. A few lanes share a row and hold it
// in registers across the tokens, each a word out of every `lanes`. Tokens go in rounds: while the
// state is still on its way, each warp works out one token's norms and gates into shared memory.
// One barrier then publishes the round, and another keeps the next from overwriting it.
#pragma once

#include "delta/decode_token.cuh"

namespace lathe::delta {

// One thread's part of the state.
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

  LATHE_INLINE void step(const Token& token, float (&out)[C.rows]) {
    float vector[kElements];
    read_columns(token.k, vector);
    const float alpha = token.alpha;
#pragma unroll
    for (int r = 0; r < C.rows; ++r) {
      const float u = token.beta * ptx::fma(-alpha, dot(state_[r], vector), token.v[row(r)]);
#pragma unroll
      for (int e = 0; e < kElements; ++e)
        state_[r][e] = ptx::fma(u, vector[e], alpha * state_[r][e]);
    }
    read_columns(token.q, vector);
#pragma unroll
    for (int r = 0; r < C.rows; ++r) out[r] = dot(state_[r], vector);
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

  // Calls visit(row of the head, its output) on one of each row's lanes.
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

template <DecodeConfig C>
LATHE_INLINE void decode(const RuleParams& p) {
  static_assert(sizeof(StagedToken<C>) * C.warps() == C.shared_bytes());
  constexpr u32 kAhead =
      C.aligned * (C.prefetch << 20) / (C.block_rows() * C.shape.state_row_bytes());
  const Sequences& all = p.sequences;
  const DecodeBlock<C> block(ptx::block_index());
  const bool prefetches = kAhead > 0 && ptx::thread_index() == C.threads - 1;
  if (prefetches && ptx::block_index() < kAhead) block.prefetch(all);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  const int warp = static_cast<int>(ptx::thread_index() / kWarpSize);
  auto* staged = reinterpret_cast<StagedToken<C>*>(ptx::shared_memory());
  const SlotIndices indices(all, block.sequence);
  const Span sequence = span_of(all, block.sequence);
  TokenFetch<C> fetch;
  if (warp < sequence.length) fetch.start(p, block, sequence, warp);
  const Slots slots = indices.resolve(all);
  StateRows<C> state(block);
  if (slots.padding) {
#pragma unroll 1
    for (int t = 0; t < sequence.length; ++t) state.store_output(p.out, sequence.first + t, {});
    return;
  }
  const auto stored = state.load(all.source, slots.source);
  if (warp < sequence.length) fetch.finish(p, staged[warp]);
  if (prefetches) DecodeBlock<C>(ptx::block_index() + kAhead).prefetch(all);
  ptx::sync_block();
  state.take(stored);

#pragma unroll 1
  for (int t = 0; t < sequence.length; ++t) {
    if (t > 0 && t % C.warps() == 0) {
      TokenFetch<C> next;
      if (t + warp < sequence.length) next.start(p, block, sequence, t + warp);
      ptx::sync_block();
      if (t + warp < sequence.length) next.finish(p, staged[warp]);
      ptx::sync_block();
    }
    const StagedToken<C>& token = staged[t % C.warps()];
    float out[C.rows];
    state.step(token, out);
    state.store_output(p.out, sequence.first + t, out);
    state.store(
        all.per_token != 0 ? all.destination.moved_by(t * all.draft_stride) : p.checkpoints.states,
        token.slot);
  }
  state.store(all.destination, slots.destination);
}

}  // namespace lathe::delta
