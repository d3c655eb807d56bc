// The gated norm of every token that is in a sequence, after prefill has given the rule's results.
#pragma once

#include "common/sequences.cuh"
#include "delta/layer/head_norm.cuh"

namespace lathe::delta {

template <HeadNormConfig C>
LATHE_INLINE void normalise_prompts(const LayerParams& p) {
  using Row = typename HeadNorm<C>::Row;
  constexpr u32 kHeads = C.shape.value_heads;
  constexpr u32 kTeams = C.kThreads / C.lanes();
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const Sequences& all = p.decode.rule.sequences;
  const bool is_packed = all.cu_seqlens.columns != 0;
  HeadNorm<C> norm(p);
  norm.write_padding(C.kThreads);
  norm.load_weights();

  // From the last tokens on, whose results are still in L2.
  const u32 block = ptx::block_count() - 1 - ptx::block_index();
  const u32 blocks_per_row = ceil_div<u64>(u64{kHeads} * all.tokens, C.heads_per_block());
  const u32 row = block / blocks_per_row;
  const u64 first = u64{block % blocks_per_row} * C.heads_per_block();
  const u32 first_token = first / kHeads;
  const auto unit = [&](int turn) {
    return static_cast<u32>(first % kHeads) + turn * kTeams + ptx::thread_index() / C.lanes();
  };
  const auto token = [&](int turn) { return static_cast<int>(first_token + unit(turn) / kHeads); };
  Row results[C.kTurns];
  Row gates[C.kTurns];
#pragma unroll
  for (int i = 0; i < C.kTurns; ++i) {
    const auto load = [&](const TokenView& view) {
      return Row::load(view.at(row, token(i), unit(i) % kHeads) + 2 * norm.column(),
                       norm.has_columns() && token(i) < all.tokens);
    };
    results[i] = load(p.results);
    gates[i] = load(p.z);
  }

  const int begin = is_packed ? start_of(all, 0) : 0;
  const int end = is_packed ? start_of(all, all.count) : all.tokens;
  norm.normalise_prompts(results, gates);
#pragma unroll
  for (int i = 0; i < C.kTurns; ++i) {
    norm.store(results[i], row, token(i), unit(i) % kHeads,
               norm.has_columns() && token(i) >= begin && token(i) < end);
  }
}

}  // namespace lathe::delta
