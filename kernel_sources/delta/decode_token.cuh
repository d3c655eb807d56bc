// The recurrent kernel's place in the grid, and how a token reaches its shared memory.
#pragma once

#include "common/packed.cuh"
#include "common/sequences.cuh"
#include "delta/channel_gates.cuh"

namespace lathe::delta {

template <DecodeConfig C>
struct DecodeBlock {
  u32 sequence;
  u32 head;
  u32 first_row;

  LATHE_INLINE explicit DecodeBlock(u32 block)
      : sequence(block / C.blocks_per_sequence()),
        head(block / C.blocks_per_head() % C.shape.heads()),
        first_row(block % C.blocks_per_head() * C.block_rows()) {}

  LATHE_INLINE DecodeBlock(u32 its_sequence, u32 its_head, u32 its_first_row)
      : sequence(its_sequence), head(its_head), first_row(its_first_row) {}

  // For a rare path in a loop. The compiler would work its addresses out before the loop, in every
  // call.
  LATHE_INLINE DecodeBlock hidden() const {
    return {ptx::hidden(sequence), ptx::hidden(head), first_row};
  }

  // Rows count from the block's first.
  LATHE_INLINE bool has_row(u32 row) const {
    return C.shape.value_dim % C.block_rows() == 0 || first_row + row < C.shape.value_dim;
  }

  LATHE_INLINE char* row_in(const StateView& states, u32 slot, u32 row) const {
    return state_row<C.shape>(states, slot, head, first_row + row);
  }

  LATHE_INLINE void prefetch(const Sequences& all) const {
    const int slot = guess_source(all, sequence);
    if (slot == kNoSlot) return;
    const u32 rows = smaller<u32>(C.block_rows(), C.shape.value_dim - first_row);
    ptx::prefetch_to_l2(row_in(all.source, slot, 0), rows * C.shape.state_row_bytes());
  }
};

// A token in shared memory, ready for the state. Columns and rows past the end are zero.
template <DecodeConfig C>
struct StagedToken {
  struct alignas(kWordBytes) Four {
    float values[4];
  };

  Four k[C.staged_columns() / 4];
  // With the output's scale. Any decays of the channels follow it.
  Four q[(C.staged_columns() + (C.replays() ? 2 : 1) * C.decay_columns()) / 4];
  float v[C.staged_rows()];
  float alpha;
  float beta;
  int slot;         // for the state after this token
  float log_alpha;  // for its record

  LATHE_INLINE Four* alphas() { return q + C.staged_columns() / 4; }
  LATHE_INLINE const Four* alphas() const { return q + C.staged_columns() / 4; }
  LATHE_INLINE const Four* log_alphas() const { return alphas() + C.decay_columns() / 4; }
};

// A token's q, k and v on their way there, spread over one warp.
template <DecodeConfig C>
class VectorFetch {
  static constexpr RuleShape kShape = C.shape;
  static constexpr int kPieces = C.staged_columns() / (4 * kWarpSize);
  static constexpr int kValues = C.staged_rows() / kWarpSize;
  using Piece = Packed<kShape.keys, 4, C.aligned != 0>;
  using Value = Packed<kShape.dtype, 1>;

 public:
  LATHE_INLINE explicit VectorFetch(u32 thread = ptx::thread_index()) : thread_(thread) {}

  LATHE_INLINE void start(const RuleParams& p, const DecodeBlock<C>& block, u32 token) {
    constexpr int kSize = size_of(kShape.keys);
    constexpr int kValueSize = size_of(kShape.dtype);
    const auto head_of = [&](const TokenView& view, int heads) {
      return view.at(block.sequence, token, p.head_in(heads, block.head, kShape.heads()));
    };
    const char* k = head_of(p.k, kShape.key_heads) + 4 * lane() * kSize;
    const char* q = head_of(p.q, kShape.query_heads) + 4 * lane() * kSize;
    const char* v = head_of(p.v, kShape.value_heads) + (block.first_row + lane()) * kValueSize;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int left = kShape.key_dim - 4 * (i * kWarpSize + lane());
      k_[i] = Piece::load(k + 4 * i * kWarpSize * kSize, left);
      q_[i] = Piece::load(q + 4 * i * kWarpSize * kSize, left);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int row = i * kWarpSize + lane();
      v_[i] =
          Value::load(v + i * kWarpSize * kValueSize, row < C.block_rows() && block.has_row(row));
    }
  }

  // In place of start, from 16-bit numbers in shared memory: q, k and the block's rows of v.
  LATHE_INLINE void take_row(const u16* row, const DecodeBlock<C>& block) {
    const auto* pairs = reinterpret_cast<const u32*>(row);
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const int pair = 2 * (i / 2 * kWarpSize + lane()) + i % 2;
      const bool exists = 2 * pair < kShape.key_dim;
      q_[i / 2].part[i % 2] = exists ? pairs[pair] : 0;
      k_[i / 2].part[i % 2] = exists ? pairs[kShape.key_dim / 2 + pair] : 0;
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int own = i * kWarpSize + lane();
      v_[i].part[0] =
          own < C.block_rows() && block.has_row(own) ? row[2 * kShape.key_dim + own] : 0;
    }
  }

  LATHE_INLINE void finish(const RuleParams& p, StagedToken<C>& staged) const {
    const auto put = [&](const Piece* pieces, auto* columns, float scale) {
      float squares = 0;
#pragma unroll
      for (int e = 0; e < 4 * kPieces; ++e) {
        squares = ptx::fma(pieces[e / 4][e % 4], pieces[e / 4][e % 4], squares);
      }
      const float norm = ptx::rsqrt(sum_over_lanes<kWarpSize>(squares) + kL2NormEps);
      const float by = p.l2norm != 0 ? scale * norm : scale;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const Piece& x = pieces[i];
        columns[i * kWarpSize + lane()] = {{x[0] * by, x[1] * by, x[2] * by, x[3] * by}};
      }
    };
    put(k_, staged.k, 1);
    put(q_, staged.q, p.scale);
    // Hidden, or the compiler widens v beside its load, and waits for it there.
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      staged.v[i * kWarpSize + lane()] = Value{{ptx::hidden(v_[i].part[0])}}[0];
  }

 private:
  LATHE_INLINE int lane() const { return static_cast<int>(thread_ % kWarpSize); }

  u32 thread_;
  Piece k_[kPieces];
  Piece q_[kPieces];
  Value v_[kValues];
};

// The same for its gates, and for the slot of the state after it.
template <DecodeConfig C>
class GateFetch {
  static constexpr RuleShape kShape = C.shape;

 public:
  LATHE_INLINE explicit GateFetch(u32 thread = ptx::thread_index()) : thread_(thread) {}

  // `number` counts from the sequence's start.
  LATHE_INLINE void start(const RuleParams& p, const DecodeBlock<C>& block, Span span, int number) {
    const u32 token = span.first + number;
    gate_ = GateValue::at(own_gate(p.gates), block.sequence, token, block.head);
    if constexpr (kShape.channel_decay != 0)
      channels_.start(p.gates, block.sequence, token, block.head, lane());
    const Sequences& all = p.sequences;
    slot_ = all.per_token != 0 ? slot_after(all, block.sequence, number)
                               : checkpoint_after(p.checkpoints, all, block.sequence, number + 1);
  }

  LATHE_INLINE void finish(const RuleParams& p, StagedToken<C>& staged) const {
    const u32 own = ptx::bits_of(gate_.value(own_gate(p.gates)));
    GateValues gates;
#pragma unroll
    for (int i = 0; i < Gates::kCount; ++i)
      gates.given[i] = ptx::float_from_bits(ptx::shuffle(own, i));
    if constexpr (kShape.channel_decay != 0) {
      channels_.finish(p, gates, reinterpret_cast<float*>(staged.alphas()), lane());
      if (lane() != 0) return;
      staged.beta = gates.beta(p.gates);
      staged.slot = slot_;
    } else if (lane() == 0) {
      staged.alpha = gates.alpha(p.gates);
      staged.beta = gates.beta(p.gates);
      staged.slot = slot_;
      if constexpr (C.replays()) staged.log_alpha = gates.log_alpha(p.gates);
    }
  }

 private:
  LATHE_INLINE int lane() const { return static_cast<int>(thread_ % kWarpSize); }
  LATHE_INLINE const GateView& own_gate(const Gates& gates) const {
    return gates.views[lane() % Gates::kCount];
  }

  u32 thread_;
  GateValue gate_;
  ChannelGates<C> channels_;
  int slot_ = kNoSlot;
};

// Both, by one warp.
template <DecodeConfig C>
class TokenFetch {
 public:
  LATHE_INLINE explicit TokenFetch(u32 thread = ptx::thread_index())
      : vectors_(thread), gates_(thread) {}

  LATHE_INLINE void start(const RuleParams& p, const DecodeBlock<C>& block, Span span, int number) {
    vectors_.start(p, block, span.first + number);
    gates_.start(p, block, span, number);
  }

  LATHE_INLINE void finish(const RuleParams& p, StagedToken<C>& staged) const {
    vectors_.finish(p, staged);
    gates_.finish(p, staged);
  }

 private:
  VectorFetch<C> vectors_;
  GateFetch<C> gates_;
};

}  // namespace lathe::delta
