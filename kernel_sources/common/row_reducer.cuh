// Sums or maxima over a row, whether a few lanes, a block or a cluster hold it. Every thread of the
// row gets the same bits, and the order of addition depends on the layout alone.
//
// Teams leave their sums in one of two sets of slots, used in turn. One barrier a round is then
// enough: nobody can write round n + 2 before everybody has joined round n + 1, and so has read
// round n. In a cluster every team sends its sums to every block, and an mbarrier counts them in.
#pragma once

#include "common/numbers.cuh"
#include "common/row_place.cuh"

namespace lathe {

// Uses L.reducer_bytes() of shared memory from kOffset on. All threads must make the same calls.
template <RowLayout L, int kOffset = 0>
struct RowReducer {
  using T = Real<L.dtype>;
  static constexpr int kTeams = L.teams();

  u32 round = 0;

  LATHE_INLINE RowReducer() {
    if constexpr (L.cluster > 1) {
      if (ptx::thread_index() == 0) {
        ptx::init_barrier(barrier(0));
        ptx::init_barrier(barrier(1));
      }
      ptx::cluster_arrive();
    }
  }

  // Call once before the first sum: a block takes no message until it has set up its barriers.
  LATHE_INLINE void wait_for_peers() const {
    if constexpr (L.cluster > 1) ptx::cluster_wait();
  }

  template <int kCount>
  LATHE_INLINE void sum(T (&values)[kCount], const Place<L>& at) {
    reduce<false>(values, at);
  }

  // The bits of floats with no sign order as the floats do, so such bits pass for them.
  LATHE_INLINE u32 largest(u32 bits, const Place<L>& at) {
    T values[1] = {ptx::float_from_bits(bits)};
    reduce<true>(values, at);
    return ptx::bits_of(values[0]);
  }

 private:
  template <bool kLargest>
  static LATHE_INLINE T combine(T a, T b) {
    return kLargest ? larger(a, b) : a + b;
  }

  template <bool kLargest, int kLanes>
  static LATHE_INLINE T over_lanes(T value) {
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2)
      value = combine<kLargest>(value, ptx::shuffle_xor(value, mask));
    return value;
  }

  template <bool kLargest, int kCount>
  LATHE_INLINE void reduce(T (&values)[kCount], const Place<L>& at) {
    static_assert(kCount <= 2);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = over_lanes<kLargest, L.team()>(values[i]);
    if constexpr (kTeams > 1) {
      const u32 set = round % 2;
      const u32 team = static_cast<u32>(at.thread) / kWarpSize;
      const u32 lane = ptx::thread_index() % kWarpSize;
      T* slots = reinterpret_cast<T*>(barrier(2)) + (set * L.rows + at.row_in_block) * 2 * kTeams;
      if constexpr (L.cluster > 1) {
        if (ptx::thread_index() == 0) {
          ptx::expect_bytes(barrier(set), L.rows * kTeams * kCount * sizeof(T));
        }
        if (lane < L.cluster) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            ptx::send_to_block(lane, slots + i * kTeams + team, values[i], barrier(set));
          }
        }
        ptx::wait_for_messages(barrier(set), round / 2 % 2);
      } else {
        if (lane == 0) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) slots[i * kTeams + team] = values[i];
        }
        ptx::sync_block();
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = over_slots<kLargest>(slots + i * kTeams, lane);
      ++round;
    }
  }

  static LATHE_INLINE u64* barrier(u32 index) {
    return reinterpret_cast<u64*>(ptx::shared_memory() + kOffset) + index;
  }

  // A shuffle costs as much as several broadcast reads, so few lanes share the slots.
  template <bool kLargest>
  static LATHE_INLINE T over_slots(const T* slots, u32 lane) {
    constexpr int kLanes = kTeams <= 16 ? 1 : kTeams <= 32 ? 4 : kTeams <= 64 ? 8 : kWarpSize;
    const u32 first = lane % kLanes;
    T total = slots[first];
#pragma unroll
    for (int i = kLanes; i < kTeams; i += kLanes) {
      if (kTeams % kLanes == 0 || first + i < kTeams)
        total = combine<kLargest>(total, slots[first + i]);
    }
    return over_lanes<kLargest, kLanes>(total);
  }
};

}  // namespace lathe
