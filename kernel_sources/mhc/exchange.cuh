// Adds up a tile's sums over a cluster. Every block sends its urgent sums to all blocks, and the
// others to the tile's owner. Blocks take turns at that.
//
// A block can be one round ahead of another, but not two: so the urgent inbox and the mbarrier
// come in pairs. The owner's inbox needs no twin, since no block owns two tiles in a row.
#pragma once

#include "mhc/worker.cuh"

namespace lathe::mhc {

template <ProjectConfig C>
class Exchange {
  static constexpr u32 kUrgent = C.urgent_tile_words();
  static constexpr u32 kLate = C.tile_words() - kUrgent;

 public:
  LATHE_INLINE static void begin() {
    if constexpr (C.splits > 1) {
      if (ptx::thread_index() < 2) ptx::init_barrier(barrier(ptx::thread_index()));
      ptx::cluster_arrive();
    }
  }

  // Call this before the first send, so that the other blocks' barriers exist.
  LATHE_INLINE static void wait_for_peers() {
    if constexpr (C.splits > 1) ptx::cluster_wait();
  }

  // The block must have passed a barrier since its warps wrote their sums.
  LATHE_INLINE static void send(const Place<C>& place, u32 round) {
    const u32 owner = round % C.splits;
    if constexpr (C.splits > 1) {
      const u32 words = C.splits * (owner == place.split ? C.tile_words() : kUrgent);
      if (place.thread == 0) ptx::expect_bytes(barrier(round), words * kWordBytes);
    }
#pragma unroll 1
    for (u32 item = turn(place, 2); item < C.tile_words(); item += C.threads()) {
      const Word sum = Worker<C>::block_sum(round, item);
      Word* slot = inbox(round, item) + place.split * stride(item);
      if constexpr (C.splits == 1) {
        *slot = sum;
      } else if (item < kUrgent) {
#pragma unroll
        for (u32 rank = 0; rank < C.splits; ++rank)
          ptx::send_to_block(rank, slot, sum, barrier(round));
      } else {
        ptx::send_to_block(owner, slot, sum, barrier(round));
      }
    }
  }

  // Adds up what arrived. The totals may be read after the block's next barrier.
  LATHE_INLINE static void receive(const Place<C>& place, u32 round) {
    const bool owns = round % C.splits == place.split;
    if constexpr (C.splits == 1) ptx::sync_block();  // the inbox is written
#pragma unroll 1
    for (u32 item = turn(place, 7); item < (owns ? C.tile_words() : kUrgent); item += C.threads()) {
      if constexpr (C.splits > 1) ptx::wait_for_messages(barrier(round), round / 2 % 2);
      const Word sum = Worker<C>::template sum_of<C.splits>(inbox(round, item), stride(item));
      if (item < kUrgent) urgent_totals(round)[item] = sum;
      if (owns) owned_totals(round)[item] = sum;
    }
  }

  // [sum words, tokens]. Both have a spare slot, to be written while the others are read.
  LATHE_INLINE static Word* urgent_totals(u32 round) {
    return shared_words(C.totals_at()) + round % 2 * kUrgent;
  }
  LATHE_INLINE static Word* owned_totals(u32 round) {
    return shared_words(C.waiting_at()) + round / C.splits % (kWaitingTiles + 1) * C.tile_words();
  }

 private:
  // Threads count from this warp on. With 14 warps, numbers 2 and 7 have the least busy schedulers.
  LATHE_INLINE static u32 turn(const Place<C>& place, int warp) {
    return (place.thread + (C.warps() - warp % C.warps()) * kWarpSize) % C.threads();
  }

  LATHE_INLINE static u64* barrier(u32 round) {
    return reinterpret_cast<u64*>(shared_words(C.barriers_at())) + round % 2;
  }

  // Where the first split's word for this item arrives. The other splits' follow at stride().
  LATHE_INLINE static Word* inbox(u32 round, u32 item) {
    const u32 part = item < kUrgent ? round % 2 : 2;
    return shared_words(C.inbox_at()) + part * C.splits * kUrgent + item -
           (item < kUrgent ? 0 : kUrgent);
  }
  LATHE_INLINE static u32 stride(u32 item) { return item < kUrgent ? kUrgent : kLate; }
};

}  // namespace lathe::mhc
