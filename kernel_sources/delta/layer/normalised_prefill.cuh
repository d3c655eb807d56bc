// Prefill with the gated norm in it, for blocks that hold whole heads. The rule's results then need
// not leave the SM.
#pragma once

#include "delta/layer/head_norm.cuh"
#include "delta/prefill/carry.cuh"
#include "delta/prefill/helpers.cuh"

namespace lathe::delta {

// All threads that hold state call its functions together.
template <NormalisedPrefillConfig C>
class ChunkNorm {
  static constexpr HeadNormConfig kNorm{C.rule.shape, C.options};
  static constexpr int kTeams = C.rule.holding_threads() / kNorm.lanes();
  static constexpr int kTurns = kChunk / kTeams;  // tokens for each team
  using Norm = HeadNorm<kNorm>;
  using Row = typename Norm::Row;

 public:
  static constexpr bool kIsOn = true;

  LATHE_INLINE explicit ChunkNorm(const LayerParams& p) : p_(p) {}

  LATHE_INLINE void prefetch_gates(const Chunk& chunk) const {
    const u32 thread = ptx::hidden(ptx::thread_index());
    const int token = static_cast<int>(thread % kChunk);
    const u32 column = thread / kChunk * kPanelSide;
    if (token < chunk.left && column < C.rule.shape.value_dim)
      ptx::prefetch_line(p_.z.at(chunk.sequence(), chunk.first + token, chunk.head()) + 2 * column);
  }

  // The groups have just put the chunk's results into the stage's panels of V.
  LATHE_INLINE void store_from(Stage<C.rule> stage, const Chunk& chunk) const {
    store(chunk, [&](Row(&results)[kTurns]) {
      sync_holders<C.rule>();
      const u32 column = ptx::hidden(Norm::column());
      const Panel panel = stage.values(column / kPanelSide);
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const Word word = *reinterpret_cast<Word*>(panel.at(token(i), column % kPanelSide * 2));
        if (Norm::has_columns())
          results[i] = {{word.part[0], word.part[1], word.part[2], word.part[3]}};
      }
      if constexpr (C.rule.moves_boxes()) ptx::fence_operands();  // a box may overwrite them
    });
    sync_holders<C.rule>();
  }

  // The groups have just stored the results of this chunk and of all later ones.
  LATHE_INLINE void store_from_workspace(Chunk chunk) const {
    sync_holders<C.rule>();
#pragma unroll 1
    for (; chunk.left > 0; chunk = chunk.next())
      store(chunk, [&](Row(&results)[kTurns]) { load(results, p_.results, chunk); });
  }

 private:
  LATHE_INLINE static int token(int turn) {
    return turn * kTeams + static_cast<int>(ptx::hidden(ptx::thread_index()) / kNorm.lanes());
  }
  LATHE_INLINE static bool has(int turn, const Chunk& chunk) {
    return Norm::has_columns() && token(turn) < chunk.left;
  }

  LATHE_INLINE static void load(Row (&rows)[kTurns], const TokenView& view, const Chunk& chunk) {
    const char* first =
        view.at(chunk.sequence(), chunk.first + token(0), chunk.head()) + 2 * Norm::column();
#pragma unroll
    for (int i = 0; i < kTurns; ++i)
      rows[i] = Row::load(first + i * kTeams * view.token_stride, has(i, chunk));
  }

  template <class LoadResults>
  LATHE_INLINE void store(const Chunk& chunk, const LoadResults& load_results) const {
    Norm norm(p_);
    norm.load_weights();
    Row gates[kTurns];
    Row results[kTurns];
    load(gates, p_.z, chunk);
    load_results(results);
    norm.normalise_prompts(results, gates);
#pragma unroll
    for (int i = 0; i < kTurns; ++i)
      norm.store(results[i], chunk.sequence(), chunk.first + token(i), chunk.head(), has(i, chunk));
  }

  const LayerParams& p_;
};

template <NormalisedPrefillConfig C>
LATHE_INLINE void normalised_prefill(const LayerAndPromptParams& p) {
  run_pipeline<C.rule>(p.rule, [&](u32 group) {
    HeadNorm<HeadNormConfig{C.rule.shape, C.options}>(p.layer).write_padding(
        C.rule.holding_threads());
    Carrier<C.rule, ChunkNorm<C>>(p.rule, group, ChunkNorm<C>(p.layer)).run();
  });
}

}  // namespace lathe::delta
