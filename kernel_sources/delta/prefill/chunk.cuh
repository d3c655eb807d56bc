// Names a chunk of one head, and finds its record in the workspace.
#pragma once

#include "delta/prefill/pipeline.cuh"

namespace lathe::delta {

struct Chunk {
  static constexpr u32 kHeads = 1024;  // the most that there may be

  u32 stream;  // sequence and head, in one register
  int first;   // token
  int left;    // tokens in the segment from there on

  // The one that the work takes first.
  template <PrefillConfig C>
  LATHE_INLINE static Chunk first_of(const Work<C>& work) {
    const Segment& segment = work.segment;
    const Chunk chunk{ptx::hidden(segment.sequence * kHeads + work.head), segment.first,
                      segment.length};
    return work.goes_backwards() ? chunk.moved_by(larger(segment.length - 1, 0) & -kChunk) : chunk;
  }

  LATHE_INLINE u32 sequence() const { return stream / kHeads; }
  LATHE_INLINE u32 head() const { return stream % kHeads; }

  LATHE_INLINE Chunk moved_by(int tokens) const { return {stream, first + tokens, left - tokens}; }
  LATHE_INLINE Chunk next() const { return moved_by(kChunk); }

  // No two prepared chunks have the same: see count_records.
  template <PrefillConfig C>
  LATHE_INLINE u64 number(const PrefillParams& p) const {
    const u64 own = u64{sequence()} * p.sequence_records + static_cast<u32>(first) / kChunk;
    return own * C.shape.heads() + head();
  }

  template <PrefillConfig C>
  LATHE_INLINE Word* record(const PrefillParams& p) const {
    // Summaries take records with scores, or without.
    const u32 bytes = C.sums_values() ? p.record_bytes : C.record_bytes();
    return reinterpret_cast<Word*>(p.records + number<C>(p) * bytes);
  }
};

// The chunk that has this record. It has no tokens if there is none.
LATHE_INLINE Chunk chunk_with(const PrefillParams& p, u32 record, u32 head) {
  const Sequences& all = p.rule.sequences;
  const auto first_record = [&](int n) {
    return n * p.sequence_records + static_cast<u32>(start_of(all, n)) / kChunk;
  };
  const int n = last_that(0, all.count, [&](int middle) { return first_record(middle) <= record; });
  const Span span = span_of(all, n);
  const i64 done = (i64{record} - first_record(n)) * kChunk;
  if (done < 0 || done >= span.length || (span.length <= kBriefTokens && p.scans == 0)) return {};
  return {n * Chunk::kHeads + head, span.first + static_cast<int>(done),
          span.length - static_cast<int>(done)};
}

// Calls visit(place in the record, place in the stage, whether it is recorded) for each of the
// thread's words. The tiles above the diagonal are zero, and are left out.
template <PrefillConfig C, class Visit>
LATHE_INLINE void for_each_recorded(Word* record, Stage<C> stage, const Visit& visit) {
  constexpr int kScoreWord = C.scores_offset() / kWordBytes;
  // A block that prepares many chunks would keep these addresses meanwhile, and spill.
  const u32 thread =
      (C.groups == 0 ? ptx::hidden(ptx::thread_index()) : ptx::thread_index()) % kGroupThreads;
#pragma unroll
  for (int i = 0; i < PanelWords::kCount; ++i) {
    const u32 words = 2 * (i + 1);  // in each row
    Word* own = record + (kTileSide / 2 * i + thread / 8) * words + thread % 8;
#pragma unroll
    for (int panel = 0; panel < (C.sums_values() ? 1 : 2); ++panel) {
      visit(own + panel * kScoreWord, PanelWords::in(stage.inverse(), i, panel),
            thread % 8 < words);
    }
  }
  if (thread < C.recorded_vectors() * sizeof(TokenVector) / kWordBytes + 1) {
    TokenVector& first = C.scans != 0 ? stage.vectors().log2_decay : stage.vectors().beta;
    visit(record + C.kTriangleBytes / kWordBytes + thread, reinterpret_cast<Word*>(&first) + thread,
          true);
  }
  if (static_cast<int>(thread) < C.channel_bytes() / kWordBytes) {
    visit(record + (kScoreWord - C.channel_bytes() / kWordBytes) + thread,
          reinterpret_cast<Word*>(stage.kept_by_channel()) + thread, true);
  }
}

}  // namespace lathe::delta
