// The floor of a memory-bound op: a copy or a read of as many bytes, which does nothing else. It
// starts as early and prefetches as far as the ops do, so that neither gains from that in a
// comparison.
#pragma once

#include "bench/floor.h"
#include "common/ptx.cuh"

namespace lathe::bench {

template <FloorConfig C>
LATHE_INLINE void copy_words(const FloorParams& p) {
  constexpr u64 kBlockWords = C.threads * C.items;
  const u64 block_start = ptx::block_index() * kBlockWords;
  const u64 first = block_start + ptx::thread_index();
  const auto prefetch = [&](u64 start) {
    if (ptx::thread_index() != 0 || start >= p.words) return;
    const u64 words = smaller(kBlockWords, p.words - start);
    ptx::prefetch_to_l2(p.source + start, static_cast<u32>(words * kWordBytes));
  };
  if (ptx::block_index() < p.blocks_ahead) prefetch(block_start);
  prefetch(block_start + p.blocks_ahead * kBlockWords);
  ptx::wait_for_prior_grid();
  if constexpr (C.overlaps != 0) ptx::release_next_grid();

  Word words[C.items] = {};
#pragma unroll
  for (int i = 0; i < C.items; ++i) {
    const u64 index = first + i * C.threads;
    if (index < p.words) words[i] = ptx::load_word(p.source + index);
  }
#pragma unroll
  for (int i = 0; i < C.items; ++i) {
    const u64 index = first + i * C.threads;
    // A read needs a store that the compiler cannot rule out.
    const bool stores = C.copies != 0 || (words[i].part[0] == 0x7fc5a5a5U && words[i].part[3] == 1);
    if (index < p.words && stores) ptx::store_word(p.destination + index, words[i]);
  }
}

}  // namespace lathe::bench
