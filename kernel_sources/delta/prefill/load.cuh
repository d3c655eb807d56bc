// Brings each chunk's Q, K and gates into shared memory. A summary has V in place of Q, and takes
// a segment's chunks, which are all whole, from the last to the first.
#pragma once

#include "delta/prefill/gates.cuh"
#include "delta/prefill/move.cuh"

namespace lathe::delta {

// Walks the chunks of all of a block's work.
template <PrefillConfig C>
class Loader {
 public:
  LATHE_INLINE Loader(const PrefillParams& p, GroupPlace place)
      : p_(p),
        gates_(p.rule.gates, place.warp),
        boxes_(p, place),
        count_(uniform(Work<C>::count(p))) {
    advance();
    fetch_gates();
  }

  // Starts loading the next chunk's gates. Call it after a round's last fence, which would wait.
  LATHE_INLINE void fetch_gates() {
    if (C.prepared == 0) gates_.fetch(newest_);
  }

  // Starts copying the chunk's Q and K, and its record if it has one.
  LATHE_INLINE void fetch_keys(Stage<C> stage) {
    constexpr int kOthers = C.loaded_panels() - C.key_panels();
    const Columns keys = keys_of<C>(p_, newest_.head());
    const Columns others = C.summarises != 0 ? values_of<C>(p_, newest_.head(), first_summed_)
                                             : queries_of<C>(p_, newest_.head());
    if (boxes_.takes(newest_)) {
      boxes_.start_loads(C.loaded_panels(), [&] {
        boxes_.template load<C.key_panels()>(stage.k(), keys, newest_);
        boxes_.template load<kOthers>(stage.q(), others, newest_);
      });
    } else if (newest_.left > 0) [[unlikely]] {
      keys.fetch<C.key_panels()>(stage.k(), newest_);
      others.fetch<kOthers>(stage.q(), newest_);
    }
    if (C.prepared != 0 && newest_.left > 0) {
      for_each_recorded(newest_.record<C>(p_), stage,
                        [](const Word* from, Word* to, bool recorded) {
                          ptx::copy_async_past_l1(to, from, recorded);
                        });
    }
    ptx::commit_copies();
    existing_ = 2 * existing_ + (newest_.left > 0 ? 1 : 0);
    if (C.helpers == 2 && ptx::thread_index() % kGroupThreads == 0)
      stage.vectors().exists = newest_.left > 0;
  }

  // Whether a fetch found a chunk: 0 is the latest fetch, 1 the one before, and so on.
  LATHE_INLINE bool fetched(int earlier) const { return (existing_ >> earlier & 1) != 0; }

  // Works out its gates, which is all that takes time here, and only for the first two warps.
  LATHE_INLINE void finish_chunk(Stage<C> stage) {
    if (C.prepared == 0) gates_.finish(stage.vectors(), C.shape.key_dim);
    advance();
  }

  LATHE_INLINE void wait_for_keys() const {
    ptx::wait_for_copies<0>();
    boxes_.wait_for_loads();
  }

 private:
  LATHE_INLINE void advance() {
    newest_.first += C.summarises != 0 ? -kChunk : kChunk;
    newest_.left = larger(newest_.left - kChunk, 0);
#pragma unroll 1
    for (; newest_.left == 0 && number_ < count_; number_ += ptx::block_count())
      begin({p_, number_});
  }

  LATHE_INLINE void begin(const Work<C>& work) {
    const Segment& segment = work.segment;
    newest_ = {uniform(segment.sequence * Chunk::kHeads + work.head),
               uniform(segment.first + C.summarises * (segment.length - kChunk)),
               uniform(work.runs() ? segment.length : 0)};
    first_summed_ = work.first_summed;
  }

  const PrefillParams& p_;
  ChunkGates gates_;
  BoxMover<C> boxes_;
  u32 count_;
  u32 number_ = ptx::block_index();
  Chunk newest_{};
  u32 first_summed_ = 0;
  u32 existing_ = 0;
};

}  // namespace lathe::delta
