// The chunked kernel's barriers. Groups hand each other chunks through mbarriers, at which every
// thread arrives: racecheck can follow neither bar.arrive nor one lane that arrives for its warp.
#pragma once

#include "common/panel.cuh"
#include "delta/prefill/prefill.h"

namespace lathe::delta {

template <PrefillConfig C>
struct Barriers {
  u64 free[2];      // all groups arrive when done with a stage; even and odd chunks alternate
  u64 ready[2];     // the helpers arrive once they have prepared a stage
  u64 first;        // the fetching helper arrives once the first chunk is there
  u64 loads[4][2];  // two for each group, on which the copy engine counts its bytes
  u32 drawn[2];     // where the groups of state tell each other their next brief work, in turn

  LATHE_INLINE static Barriers& get() {
    return *reinterpret_cast<Barriers*>(ptx::shared_memory() + C.barriers_offset());
  }

  // The whole block calls this, and waits in it until the barriers can be used.
  LATHE_INLINE static void init() {
    static_assert(sizeof(Barriers) == C.kBarrierBytes);
    const u32 i = ptx::thread_index();
    if (i < 2) {
      ptx::init_barrier(get().free + i, C.threads());
      ptx::init_barrier(get().ready + i, C.helpers * kGroupThreads);
    }
    if (i == 0) ptx::init_barrier(&get().first, kGroupThreads);
    if (i < 8) ptx::init_barrier(get().loads[i / 2] + i % 2);
    ptx::sync_block();
  }
};

LATHE_INLINE void sync_group(u32 group) { ptx::sync_on(1 + group, kGroupThreads); }

constexpr u32 kHoldersBarrier = 5;

template <PrefillConfig C>
LATHE_INLINE void sync_holders() {
  ptx::sync_on(kHoldersBarrier, C.groups * kGroupThreads);
}

// Waits like sync_group, and returns whether any thread of the group votes yes.
LATHE_INLINE bool any_in_group(u32 group, bool vote) {
  // The ballot shows the compiler that all lanes branch alike, which spares it many registers.
  return ptx::ballot(ptx::any_on(1 + group, kGroupThreads, vote)) != 0;
}

template <PrefillConfig C>
LATHE_INLINE bool any_of_holders(bool vote) {
  return ptx::ballot(ptx::any_on(kHoldersBarrier, C.holding_threads(), vote)) != 0;
}

}  // namespace lathe::delta
