// Takes a group's 64 rows of a state through a run of tokens one by one, in fp32 as decode does. It
// is for brief sequences, and mends what chunks gave if they were too noisy.
#pragma once

#include "delta/decode_token.cuh"
#include "delta/prefill/mend.cuh"
#include "delta/prefill/pipeline.cuh"

namespace lathe::delta {

template <PrefillConfig C>
class ExactRows {
  // As a block of decode: four lanes share two rows, and each warp stages a token.
  static constexpr DecodeConfig kLayout{.shape = C.shape,
                                        .aligned = 1,
                                        .threads = kGroupThreads,
                                        .lanes = 4,
                                        .rows = 2,
                                        .prefetch = 0};
  static constexpr int kPieces = ceil_div(C.shape.key_dim, 16);  // of four columns, for each lane
  using Token = StagedToken<kLayout>;
  static constexpr int kRound = smaller<int>(kLayout.warps(), kPanelBytes / sizeof(Token));

 public:
  LATHE_INLINE ExactRows(const RuleParams& p, u32 sequence, u32 head, u32 panel, bool mends)
      : p_(p), block_(sequence, head, panel * kChunk), mender_(mends) {}

  // Rows of kColumns, from the group's first on. Without this, the state starts from zero.
  template <DType T, int kColumns>
  LATHE_INLINE void load(const char* first_row) {
    for_each_piece([&](float* values, u32 row, u32 column, bool exists) {
      const auto piece =
          Packed<T, 4>::load(first_row + (row * kColumns + column) * size_of(T), exists);
#pragma unroll
      for (int e = 0; e < 4; ++e) values[e] = piece[e];
    });
  }

  // The sequence's tokens from number `done` on. The group must be finished with `scratch`.
  LATHE_INLINE void run(Span span, int done, int destination, u32 group, Panel scratch) {
    const int warp = static_cast<int>(thread_ / kWarpSize);
    auto* staged = reinterpret_cast<Token*>(scratch.start());
    const auto stages = [&](int first) { return warp < kRound && first + warp < span.length; };
    TokenFetch<kLayout> fetch(thread_);
#pragma unroll 1
    for (int first = done - kRound; first < span.length; first += kRound) {
      if (stages(first + kRound)) fetch.start(p_, block_, span, first + kRound + warp);
      ExactOutputs outputs;
#pragma unroll 1
      for (int t = larger(first, done); t < smaller(first + kRound, span.length); ++t) {
        step(staged[t - first]);
        const ExactOutputs own = read(staged[t - first], span.first + t);
        if (static_cast<int>(thread_ % 4) == t - first) outputs = own;
        store(p_.checkpoints.states, staged[t - first].slot);
      }
      mender_.store(outputs);
      sync_group(group);  // the round's tokens are read
      if (stages(first + kRound)) fetch.finish(p_, staged[warp]);
      sync_group(group);  // the next round's are written
    }
    mender_.finish();
    store(p_.sequences.destination, destination);
  }

 private:
  LATHE_INLINE u32 row(int r) const { return thread_ / 4 + r * kGroupThreads / 4; }
  LATHE_INLINE u32 piece(int i) const { return 4 * i + thread_ % 4; }

  template <class Visit>
  LATHE_INLINE void for_each_piece(const Visit& visit) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const bool has_columns = C.shape.key_dim % 16 == 0 || 4 * piece(i) < C.shape.key_dim;
        visit(state_[r][i], row(r), 4 * piece(i), block_.has_row(row(r)) && has_columns);
      }
    }
  }

  LATHE_INLINE void store(const StateView& states, int slot) {
    if (slot == kNoSlot) return;
    char* first_row = block_.row_in(states, slot, 0);
    for_each_piece([&](const float* values, u32 row, u32 column, bool exists) {
      Packed<C.shape.state, 4>::round(values).store(
          first_row + (row * C.shape.key_dim + column) * size_of(C.shape.state), exists);
    });
  }

  // The products of the lane's two rows with a vector.
  LATHE_INLINE void dot(const typename Token::Four* vector, float (&results)[2]) const {
    float sums[2][2] = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const auto four = vector[piece(i)];
#pragma unroll
      for (int e = 0; e < 8; ++e)
        sums[e / 4][e % 2] =
            ptx::fma(state_[e / 4][i][e % 4], four.values[e % 4], sums[e / 4][e % 2]);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) results[r] = sum_over_lanes<4>(sums[r][0] + sums[r][1]);
  }

  LATHE_INLINE void step(const Token& token) {
    const float alpha = C.shape.channel_decay != 0 ? 1 : token.alpha;
    if constexpr (C.shape.channel_decay != 0) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const auto alphas = token.alphas()[piece(i)];
#pragma unroll
        for (int e = 0; e < 8; ++e) state_[e / 4][i][e % 4] *= alphas.values[e % 4];
      }
    }
    float u[2];
    dot(token.k, u);
#pragma unroll
    for (int r = 0; r < 2; ++r) u[r] = token.beta * ptx::fma(-alpha, u[r], token.v[row(r)]);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const auto four = token.k[piece(i)];
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        float& value = state_[e / 4][i][e % 4];
        value = ptx::fma(u[e / 4], four.values[e % 4], alpha * value);
      }
    }
  }

  LATHE_INLINE ExactOutputs read(const Token& token, u32 number) const {
    ExactOutputs outputs;
    dot(token.q, outputs.values);
    auto* first = reinterpret_cast<u16*>(p_.out.at(block_.sequence, number, block_.head));
#pragma unroll
    for (int r = 0; r < 2; ++r)
      outputs.places[r] = block_.has_row(row(r)) ? first + block_.first_row + row(r) : nullptr;
    if (!mender_.keeps()) return outputs;
    float held = 0;
    float asked = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      for (const float value : token.q[piece(i)].values) asked = ptx::fma(value, value, asked);
#pragma unroll
      for (int e = 0; e < 8; ++e)
        held = ptx::fma(state_[e / 4][i][e % 4], state_[e / 4][i][e % 4], held);
    }
    outputs.usual_energy = sum_over_lanes<4>(held) * sum_over_lanes<4>(asked) / C.shape.key_dim;
    return outputs;
  }

  const RuleParams& p_;
  DecodeBlock<kLayout> block_;
  OutputMender<C.shape.out> mender_;
  // Hidden from the compiler, which would keep addresses made from it in registers for every chunk.
  u32 thread_ = ptx::hidden(ptx::thread_index()) % kGroupThreads;
  float state_[2][kPieces][4] = {};
};

}  // namespace lathe::delta
