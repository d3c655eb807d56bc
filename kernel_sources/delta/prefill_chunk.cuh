// Names a chunk of one head, and finds its record in the workspace.
#pragma once

#include "delta/prefill_pipeline.cuh"

namespace lathe::delta {

struct Chunk {
  static constexpr u32 kHeads = 1024;  // the most that there may be

  u32 stream;  // sequence and head, in one register
  int first;   // token
  int left;    // tokens in the segment from there on; zero past the block's last chunk

  LATHE_INLINE u32 sequence() const { return stream / kHeads; }
  LATHE_INLINE u32 head() const { return stream % kHeads; }

  // Each sequence's records begin at least one further on, so no two chunks share one.
  template <PrefillConfig C>
  LATHE_INLINE Word* record(const PrefillParams& p) const {
    const u64 number = u64{sequence()} * p.sequence_records + static_cast<u32>(first) / kChunk;
    return reinterpret_cast<Word*>(p.records +
                                   (number * C.shape.heads() + head()) * C.kRecordBytes);
  }
};

// Calls visit(place in the record, place in the stage) for each of the thread's words.
template <PrefillConfig C, class Visit>
LATHE_INLINE void for_each_recorded(Word* record, Stage<C> stage, const Visit& visit) {
  constexpr int kPanelWords = kPanelBytes / kWordBytes;
  const u32 thread = ptx::thread_index() % kGroupThreads;
  Word* panels = reinterpret_cast<Word*>(stage.inverse().start()) + thread;
#pragma unroll
  for (int i = 0; i < (2 - C.summarises) * kPanelWords; i += kGroupThreads)
    visit(record + thread + i, panels + i);
  if (thread < 2 * sizeof(TokenVector) / kWordBytes) {
    visit(record + 2 * kPanelWords + thread,
          reinterpret_cast<Word*>(&stage.vectors().from_start) + thread);
  }
}

}  // namespace lathe::delta
