// Draws a block's work, and brings each chunk's Q, K and gates into shared memory.
#pragma once

#include "delta/prefill/gates.cuh"
#include "delta/prefill/move.cuh"

namespace lathe::delta {

template <PrefillConfig C>
class Loader {
 public:
  LATHE_INLINE Loader(const PrefillParams& p, GroupPlace place)
      : p_(p),
        gates_(p.rule.gates, place.warp),
        boxes_(p, place),
        count_(uniform(Work<C>::chunked_count(p))) {
    begin(ptx::block_index());
    fetch_gates();
  }

  LATHE_INLINE Chunk newest() const { return newest_; }

  // Starts loading the next chunk's gates. Call it after a round's last fence, which would wait.
  LATHE_INLINE void fetch_gates() {
    if (C.prepared == 0) gates_.fetch(newest_);
  }

  // Starts copying the chunk's Q and K, and its record if it has one.
  LATHE_INLINE void fetch_keys(Stage<C> stage) {
    constexpr int kOthers = C.fetched_panels() - C.key_panels();
    const Columns keys = keys_of<C>(p_, newest_.head());
    const Columns others = C.sums_values() ? values_of<C>(p_, newest_.head(), first_summed_)
                                           : queries_of<C>(p_, newest_.head());
    constexpr int kLasting = C.prepared * C.shape.channel_decay * C.key_panels();
    const Columns lasting = lasting_keys_of<C>(p_, newest_.head());
    if (boxes_.takes(newest_)) {
      boxes_.start_loads(C.fetched_panels() + kLasting, [&] {
        boxes_.template load<C.key_panels()>(stage.k(), keys, newest_);
        boxes_.template load<kOthers>(stage.q(), others, newest_);
        boxes_.template load<kLasting>(stage.lasting_k(), lasting, newest_);
      });
    } else if (chunks_ > 0) [[unlikely]] {
      keys.fetch<C.key_panels()>(stage.k(), newest_);
      others.fetch<kOthers>(stage.q(), newest_);
      lasting.fetch<kLasting>(stage.lasting_k(), newest_);
    }
    if (C.prepared != 0 && newest_.left > 0) {
      for_each_recorded(newest_.record<C>(p_), stage,
                        [](const Word* from, Word* to, bool recorded) {
                          ptx::copy_async_past_l1(to, from, recorded);
                        });
    }
    ptx::commit_copies();
    existing_ = 2 * existing_ + (chunks_ > 0 ? 1 : 0);
  }

  // Whether a fetch found a chunk: 0 is the latest fetch, 1 the one before, and so on.
  LATHE_INLINE bool fetched(int earlier) const { return (existing_ >> earlier & 1) != 0; }

  // Works out its gates, which only the first two warps take part in, and finds the next chunk.
  LATHE_INLINE void finish_chunk(Stage<C> stage) {
    if (chunks_ == 0) return;
    if (C.prepared == 0) gates_.finish(stage.vectors());
    const bool ends = --chunks_ == 0 || (C.sums_values() && has_forgotten(stage));
    u32& next_work = stage.vectors().next_work;
    if (leads()) next_work = ends ? Work<C>::draw(p_) : kSameWork;
    if (ends) {
      sync_group(kGroup);
      begin(uniform(next_work));
    } else {
      newest_ = newest_.moved_by(C.gives_output() ? kChunk : step_);
    }
  }

  LATHE_INLINE void wait_for_keys() const {
    ptx::wait_for_copies<0>();
    boxes_.wait_for_loads();
  }

 private:
  static constexpr u32 kGroup = C.groups + C.helpers - 1;

  LATHE_INLINE static bool leads() {
    return ptx::thread_index() % kGroupThreads == kGroupThreads - 1;
  }

  LATHE_INLINE void begin(u32 number) {
    chunks_ = newest_.left = 0;
    if (number >= count_) return;
    const Work<C> work(p_, number);
    const Chunk first = Chunk::first_of(work);
    newest_ = {uniform(first.stream), uniform(first.first), uniform(first.left)};
    chunks_ = uniform(ceil_div<u32>(larger(work.segment.length, 1), kChunk));
    step_ = work.goes_backwards() ? -kChunk : kChunk;
    first_summed_ = work.first_summed();
    remembered_ = -1;
  }

  // Whether a summary may leave out the chunks before this one. No write makes a state larger, so
  // their share in the result has shrunk by the alphas since. A result is only accepted if all
  // states are below 2^63, and it is itself above 2^-60 (noise.cuh). So with a decay of 2^-156,
  // what is left out lies below the result's last bit in fp32.
  //
  // The group must have met at a barrier since the last chunk's decays arrived.
  LATHE_INLINE bool has_forgotten(Stage<C> stage) {
    if (remembered_ < 0) {
      remembered_ = 0x1p30F;
      return false;
    }
    // With a single stage, the newest chunk's decays are arriving in their place, and serve too.
    if (C.loaded_stages() == 1) sync_group(kGroup);
    remembered_ = ptx::float_from_bits(
        uniform(ptx::bits_of(remembered_ * stage.template after<-1>().vectors().kept())));
    return remembered_ < 0x1p-126F;
  }

  const PrefillParams& p_;
  ChunkGates<C> gates_;
  BoxMover<C> boxes_;
  u32 count_;
  Chunk newest_{};
  u32 chunks_ = 0;  // that the work has left, with the newest
  int step_ = kChunk;
  u32 first_summed_ = 0;
  float remembered_ = 0;  // negative at a work's first chunk
  u32 existing_ = 0;
};

}  // namespace lathe::delta
