// Brings each chunk's Q, K and gates into shared memory.
#pragma once

#include "delta/prefill_gates.cuh"

namespace lathe::delta {

// Walks the chunks of all of a block's work.
template <PrefillConfig C>
class Loader {
 public:
  LATHE_INLINE explicit Loader(const PrefillParams& p)
      : p_(p), gates_(p.rule.gates), count_(Work<C>::count(p)) {
    advance();
  }

  // Starts copying the chunk's Q and K, and its record if it has one.
  LATHE_INLINE void fetch_keys(Stage<C> stage) {
    const auto fetch = [&](Panel to, char*& from, const TokenView& view) {
      PanelWords::fetch<C.key_panels()>(to, from, view.token_stride, newest_.left, C.shape.key_dim);
    };
    if (newest_.left > 0) {
      fetch(stage.k(), k_, p_.rule.k);
      if (C.summarises == 0) fetch(stage.q(), q_, p_.rule.q);
      if constexpr (C.prepared != 0) {
        for_each_recorded(newest_.record<C>(p_), stage, [](const Word* from, Word* to) {
          ptx::copy_async_past_l1(to, from, true);
        });
      }
    }
    ptx::commit_copies();
    if (ptx::thread_index() % kGroupThreads == 0) stage.vectors().exists = newest_.left > 0;
  }

  // Works out its gates, which is all that takes time here, and only for the first two warps.
  LATHE_INLINE void finish_chunk(Stage<C> stage) {
    if (C.prepared == 0) gates_.finish(stage.vectors());
    advance();
  }

 private:
  LATHE_INLINE void advance() {
    newest_.first += kChunk;
    newest_.left = larger(newest_.left - kChunk, 0);
#pragma unroll 1
    for (; newest_.left == 0 && number_ < count_; number_ += p_.blocks) begin({p_, number_});
    if (C.prepared == 0) gates_.fetch(newest_);
  }

  LATHE_INLINE void begin(const Work<C>& work) {
    const Segment& segment = work.segment;
    newest_ = {uniform(segment.sequence * Chunk::kHeads + work.head), uniform(segment.first),
               uniform(work.runs() ? segment.length : 0)};
    const auto own = [&](const TokenView& view, u32 heads) {
      const u32 head = p_.rule.head_in(heads, work.head, C.shape.heads());
      return PanelWords::own(view, segment.sequence, segment.first, head);
    };
    k_ = own(p_.rule.k, C.shape.key_heads);
    q_ = own(p_.rule.q, C.shape.query_heads);
  }

  const PrefillParams& p_;
  ChunkGates gates_;
  u32 count_;
  u32 number_ = ptx::block_index();
  Chunk newest_{};
  char* k_ = nullptr;
  char* q_ = nullptr;
};

}  // namespace lathe::delta
