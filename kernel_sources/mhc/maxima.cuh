// Finds the largest size under each scale of a quantised tile, where a scale spans several warps.
//
// A warp posts its own, and reads those of its span after a barrier. If spans cross blocks, that is
// the next round's, and one warp then relays those of the block's first and last span to all
// blocks. No block can relay a round before it has every block's last one, so two sets of slots are
// enough.
#pragma once

#include "common/quantiser.cuh"
#include "mhc/projector.cuh"

namespace lathe::mhc {

template <ProjectConfig C>
class Maxima {
  static constexpr u32 kWarps = C.warps();
  static constexpr u32 kSpan = C.scale_warps();
  static constexpr bool kCrosses = C.scales_cross_blocks();
  static constexpr bool kSpansAll = kSpan == C.splits * kWarps;

 public:
  // Before Exchange::begin, whose arrival publishes it to the cluster.
  LATHE_INLINE static void begin() {
    if (kCrosses && ptx::thread_index() < 2) ptx::init_barrier(&set(ptx::thread_index()).barrier);
  }

  LATHE_INLINE static void post(const Place<C>& place, u32 round, u32 size) {
    size = largest_over_lanes<4>(size);
    if (place.q == 0) set(round).by_warp[place.warp][place.g] = static_cast<u16>(size);
  }

  // In place of the next round's barrier, where spans stay within the block.
  LATHE_INLINE static void meet_span(const Place<C>& place) {
    ptx::sync_on(1 + place.warp / kSpan, kSpan * kWarpSize);
  }

  LATHE_INLINE static void relay(const Place<C>& place, u32 round) {
    if constexpr (kCrosses) {
      if (place.warp != 0) return;
      Set& own = set(round);
      if (place.thread == 0) ptx::expect_bytes(&own.barrier, sizeof(own.by_block));
      const auto share_at = [&](u32 warp) {
        return largest_over_lanes<4>(own_share(place, round, span_start(place, warp)));
      };
      const u32 both = share_at(0) | (kSpansAll ? 0 : share_at(kWarps - 1) << 16);
#pragma unroll
      for (u32 rank = place.q; rank < C.splits; rank += 4) {
        ptx::send_to_block(rank, &own.by_block[place.split][place.g], ptx::float_from_bits(both),
                           &own.barrier);
      }
    }
  }

  LATHE_INLINE static u32 of_span(const Place<C>& place, u32 round) {
    const u32 start = span_start(place, place.warp);
    // A span of all warps has this block's share among those that are relayed.
    u32 size = kCrosses && kSpansAll ? 0 : own_share(place, round, start);
    if constexpr (kCrosses) {
      ptx::wait_for_messages(&set(round).barrier, round / 2 % 2);
#pragma unroll
      for (u32 i = 0; i < smaller<u32>(kSpan, C.splits); i += 4) {
        const u32 split = start / kWarps + i + place.q;
        const bool is_own = !kSpansAll && split == place.split;
        if (is_own || split >= C.splits || split * kWarps >= start + kSpan) continue;
        const u32 both = ptx::bits_of(set(round).by_block[split][place.g]);
        size = larger(size, split * kWarps < start ? both >> 16 : both & 0xffff);
      }
    }
    return largest_over_lanes<4>(size);
  }

 private:
  struct alignas(kWordBytes) Set {
    u16 by_warp[kWarps][kTile];
    float by_block[C.splits][kTile];  // only for its bits
    u64 barrier;
  };
  static_assert(2 * sizeof(Set) == C.maxima_words() * kWordBytes || kSpan == 1);

  LATHE_INLINE static Set& set(u32 round) {
    return reinterpret_cast<Set*>(shared_words(C.maxima_at()))[round % 2];
  }

  // Among all warps of the cluster.
  LATHE_INLINE static u32 span_start(const Place<C>& place, u32 warp) {
    return kSpansAll ? 0 : (place.split * kWarps + warp) / kSpan * kSpan;
  }

  // Over a quarter of the span's warps in this block.
  LATHE_INLINE static u32 own_share(const Place<C>& place, u32 round, u32 start) {
    const u32 before = place.split * kWarps;
    const u32 end = smaller(start + kSpan - before, kWarps);
    u32 size = 0;
#pragma unroll
    for (u32 i = 0; i < smaller(kSpan, kWarps); i += 4) {
      const u32 warp = larger(start, before) - before + i + place.q;
      if (warp < end) size = larger<u32>(size, set(round).by_warp[warp][place.g]);
    }
    return size;
  }
};

}  // namespace lathe::mhc
