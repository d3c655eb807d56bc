// Names a chunk of one head, and finds its record in the workspace.
#pragma once

#include "delta/prefill/pipeline.cuh"

namespace lathe::delta {

struct Chunk {
  static constexpr u32 kHeads = 1024;  // the most that there may be

  u32 stream;  // sequence and head, in one register
  int first;   // token
  int left;    // tokens in the segment from there on; zero past the block's last chunk

  template <PrefillConfig C>
  LATHE_INLINE static Chunk first_of(const Work<C>& work) {
    return {ptx::hidden(work.segment.sequence * kHeads + work.head), work.segment.first,
            work.segment.length};
  }

  LATHE_INLINE u32 sequence() const { return stream / kHeads; }
  LATHE_INLINE u32 head() const { return stream % kHeads; }

  LATHE_INLINE Chunk next() const { return {stream, first + kChunk, left - kChunk}; }

  // Each sequence's records begin at least one further on, so no two chunks share one.
  template <PrefillConfig C>
  LATHE_INLINE Word* record(const PrefillParams& p) const {
    const u64 number = u64{sequence()} * p.sequence_records + static_cast<u32>(first) / kChunk;
    return reinterpret_cast<Word*>(p.records +
                                   (number * C.shape.heads() + head()) * C.kRecordBytes);
  }
};

// Calls visit(place in the record, place in the stage, whether it is recorded) for each of the
// thread's words. The tiles above the diagonal are zero, and are left out.
template <PrefillConfig C, class Visit>
LATHE_INLINE void for_each_recorded(Word* record, Stage<C> stage, const Visit& visit) {
  constexpr int kTriangleWords = C.kTriangleBytes / kWordBytes;
  const u32 thread = ptx::thread_index() % kGroupThreads;
#pragma unroll
  for (int i = 0; i < PanelWords::kCount; ++i) {
    const u32 words = 2 * (i + 1);  // in each row
    Word* own = record + (kTileSide / 2 * i + thread / 8) * words + thread % 8;
#pragma unroll
    for (int panel = 0; panel < 2 - C.summarises; ++panel) {
      visit(own + panel * kTriangleWords, PanelWords::in(stage.inverse(), i, panel),
            thread % 8 < words);
    }
  }
  if (thread < 2 * sizeof(TokenVector) / kWordBytes + 1) {
    visit(record + 2 * kTriangleWords + thread,
          reinterpret_cast<Word*>(&stage.vectors().from_start) + thread, true);
  }
}

}  // namespace lathe::delta
