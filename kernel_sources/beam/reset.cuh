// beam_reset. A block has one request. Options that are out of range become the nearest legal ones.
#pragma once

#include "beam/state.cuh"

namespace lathe::beam {

LATHE_INLINE u32 clamped(i64 value, i64 least, i64 most) {
  return static_cast<u32>(smaller(larger(value, least), most));
}

// An end id that is out of range or repeated becomes -1, which no token is.
LATHE_INLINE int end_id(const ResetParams& p, u32 request, u32 i) {
  const i64 id = i < p.end_count ? read_index(p.end_ids, -1, request, i) : -1;
  if (id < 0 || id >= kMaxVocabulary) return -1;
  for (u32 j = 0; j < i; ++j) {
    if (read_index(p.end_ids, -1, request, j) == id) return -1;
  }
  return static_cast<int>(id);
}

template <SlotConfig C>
LATHE_INLINE void reset(const ResetParams& p) {
  const u32 thread = ptx::thread_index();
  const u32 request = ptx::block_index();
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const Slot slot = Slot::of(p.slots, request);
  if (slot.data == nullptr) return;
  for (u32 beam = thread; beam < static_cast<u32>(slot.layout.beams); beam += C.threads) {
    ptx::store(slot.beams() + beam, {beam == 0 ? 0 : lowest(), 0, 0, 0});
    ptx::store(slot.hypotheses() + beam, {});
  }
#pragma unroll 1
  for (int beam = 0; beam < slot.layout.beams; ++beam) {
    for (u32 column = thread; column < p.positions; column += C.threads)
      write<int>(p.indirection, 0, slot.index, beam, column);
  }
  if (thread < kMaxEnds) {
    const int end = end_id(p, request, thread);
    ptx::store(slot.request()->ends + thread, end);
    ptx::store(slot.request()->excluded + thread, p.pooled != 0 ? end : -1);
  }
  if (thread != 0) return;
  const auto number = [&](const Table& table, float absent) {
    const float value = read(table, absent, request);
    // NOLINTNEXTLINE(misc-redundant-expression): it holds for finite values alone
    return ptx::bits_of(value - value == 0 ? value : absent);
  };
  const i64 most = slot.layout.max_length;
  ptx::store_word(slot.data, {{slot.layout.stamp(), 0, 0, 0}});
  ptx::store_word(&slot.request()->max_steps,
                  {{clamped(read_index(p.max_new_tokens, most, request), 1, most),
                    clamped(read_index(p.early_stopping, 0, request), 0, 2),
                    number(p.length_penalty, 1), number(p.diversity_rate, 0)}});
  ptx::store_word(&slot.request()->pooled,
                  {{static_cast<u32>(p.pooled),
                    clamped(read_index(p.prompt_lengths, 0, request), 0, ~0U), p.end_count, 0}});
}

}  // namespace lathe::beam
