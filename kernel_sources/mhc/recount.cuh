// A second sum over the cluster, of one number for each token of a tile. It is for the rare tiles
// whose streams cancel, so it hides no latency, and all blocks wait for it together.
#pragma once

#include "mhc/projector.cuh"

namespace lathe::mhc {

template <ProjectConfig C>
class Recount {
 public:
  // Before Exchange::begin, whose arrival publishes it to the cluster.
  LATHE_INLINE static void begin() {
    if (C.splits == 1 || ptx::thread_index() != 0) return;
    shared().phase = 0;
    ptx::init_barrier(&shared().barrier);
  }

  // All threads of the cluster call it. Each gives its part of its token's sum, and gets the whole.
  LATHE_INLINE static float sum(float part) {
    const Place<C> place{ptx::hidden(ptx::thread_index())};
    Shared& all = shared();
    part = sum_over_lanes<4>(part);
    if (place.q == 0) all.by_warp[place.warp][place.g] = part;
    const u32 phase = C.splits > 1 ? all.phase : 0;
    ptx::sync_block();
    const float in_block = total(all.by_warp, place.g);
    if constexpr (C.splits == 1) {
      return in_block;
    } else {
      ptx::cluster_arrive();  // the last recount's inbox is read
      ptx::cluster_wait();
      if (place.thread == 0) {
        ptx::expect_bytes(&all.barrier, sizeof(all.by_block));
        all.phase = phase ^ 1;
      }
      if (place.warp == 0) {
#pragma unroll 1
        for (u32 rank = place.q; rank < C.splits; rank += 4)
          ptx::send_to_block(rank, &all.by_block[place.split][place.g], in_block, &all.barrier);
      }
      ptx::wait_for_messages(&all.barrier, phase);
      return total(all.by_block, place.g);
    }
  }

 private:
  struct alignas(kWordBytes) Shared {
    u64 barrier;
    u64 phase;
    float by_warp[C.warps()][kTile];
    float by_block[C.splits][kTile];
  };
  static_assert(sizeof(Shared) == C.recount_words() * kWordBytes);

  LATHE_INLINE static Shared& shared() {
    return *reinterpret_cast<Shared*>(shared_words(C.recount_at()));
  }

  template <int kCount>
  LATHE_INLINE static float total(const float (&parts)[kCount][kTile], u32 token) {
    float sum = 0;
#pragma unroll 1
    for (const auto& part : parts) sum += part[token];
    return sum;
  }
};

}  // namespace lathe::mhc
