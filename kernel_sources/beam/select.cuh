// A block finds the k best of many keys, exactly and in order.
//
// Keys at or above a floor are gathered in shared memory, and each is ranked by counting the better
// ones. A good floor is the k-th best of some groups' best keys. If too many pass it, the k-th best
// of those that fitted is a higher one. Keys are unique, so the order of arrival leaves no trace.
#pragma once

#include "beam/state.cuh"

namespace lathe::beam {

// Bits that compare as the numbers do.
LATHE_INLINE u32 ordered(float value) {
  const u32 bits = ptx::bits_of(value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

LATHE_INLINE float unordered(u32 bits) {
  return ptx::float_from_bits(bits >> 31 != 0 ? bits & ~(1U << 31) : ~bits);
}

// The higher score is better, then the lower parent, the higher logit and the lower token.
template <Packing P>
struct alignas(kWordBytes) RankedKey {
  using Key = RankedKey;
  static constexpr int kTokenBits = P.token_bits;
  static constexpr u32 kTokenMask = P.token_mask();
  static constexpr int kParentShift = 32 + kTokenBits;

  u64 rest = 0;
  u32 score = 0;  // 0 for none
  u32 unused = 0;

  LATHE_INLINE static Key of(float score, u32 parent, float value, u32 token) {
    return {
        u64{~parent} << kParentShift | u64{ordered(value)} << kTokenBits | (~token & kTokenMask),
        ordered(score)};
  }

  LATHE_INLINE u32 parent() const { return ~rest >> kParentShift; }
  LATHE_INLINE float value() const { return unordered(static_cast<u32>(rest >> kTokenBits)); }
  LATHE_INLINE u32 token() const { return ~rest & kTokenMask; }

  LATHE_INLINE bool beats(const Key& other) const {
    return u64{score} + (rest > other.rest ? 1 : 0) > other.score;
  }

  LATHE_INLINE void keep_better(const Key& other) {
    if (other.beats(*this)) *this = other;
  }

  // Whether a key with this score may be as good. Neither -inf nor a NaN is.
  LATHE_INLINE bool admits(float other) const {
    return other > lowest() && ordered(other) >= score;
  }
};

template <SearchConfig C>
using KeyOf = RankedKey<C.packing()>;

// `items(floor, visit)` calls visit(key) for the thread's keys until that returns false, and may
// pass over those below `floor`. Every thread of the block makes each call, which ends with a
// barrier.
template <SearchConfig C>
class KeySelector {
  using Key = KeyOf<C>;
  static_assert(sizeof(Key) == C.kKeyBytes);

 public:
  // A barrier must follow.
  LATHE_INLINE KeySelector() {
    if (thread_ < 2) counters()[thread_] = 0;
  }

  // Room for two results.
  LATHE_INLINE static Key* list(int which) { return gathered() + C.capacity() + which * C.k; }

  // Returns how many there are. None that matters may lie below `floor`.
  template <class Items>
  LATHE_INLINE u32 select(const Items& items, Key floor, bool floor_is_close, Key* best) {
#pragma unroll 1
    for (bool raises = !floor_is_close;; raises = false) {
      Key top;
      items(floor, [&](const Key& key) {
        top.keep_better(key);
        return raises || floor.beats(key) || offer(key);
      });
      if (raises) offer_best_of_group(top, floor);
      const u32 count = rank(best);
      if (!raises && count <= C.capacity()) return smaller<u32>(count, C.k);
      if (count >= C.k) floor = best[C.k - 1];
    }
  }

  // Returns whether there was room.
  LATHE_INLINE bool offer(const Key& key) const {
    const u32 place = ptx::add_shared(counters() + turn_, 1);
    if (place < C.capacity()) gathered()[place] = key;
    return place < C.capacity();
  }

  // Sorts the best of what was offered, and returns how many offers there were.
  LATHE_INLINE u32 rank(Key* best) {
    constexpr u32 kLanes = 8;  // for each key
    ptx::sync_block();         // the offers are in, and `best` has been read
    const u32 offers = counters()[turn_];
    const u32 count = smaller<u32>(offers, C.capacity());
    turn_ ^= 1;
    if (thread_ == 0) counters()[turn_] = 0;
#pragma unroll 1
    for (u32 i = thread_ / kLanes; i < round_up(count, kWarpSize / kLanes);
         i += C.threads / kLanes) {
      const Key key = gathered()[smaller(i, count - 1)];
      u32 better = 0;
#pragma unroll 4
      for (u32 j = thread_ % kLanes; j < count; j += kLanes)
        better += gathered()[j].beats(key) ? 1 : 0;
#pragma unroll
      for (int mask = 1; mask < int{kLanes}; mask *= 2) better += ptx::shuffle_xor(better, mask);
      if (thread_ % kLanes == 0 && i < count && better < C.k) best[better] = key;
    }
    ptx::sync_block();  // `best` is written, and the offers read
    return offers;
  }

 private:
  LATHE_INLINE static u32* counters() { return reinterpret_cast<u32*>(ptx::shared_memory()); }
  LATHE_INLINE static Key* gathered() { return reinterpret_cast<Key*>(ptx::shared_memory()) + 1; }

  // Groups are as large as leaves twice k of them.
  LATHE_INLINE void offer_best_of_group(Key top, const Key& floor) const {
    bool leads = true;
#pragma unroll
    for (int mask = 1; mask < kWarpSize && C.threads / mask >= larger(4 * C.k, 64); mask *= 2) {
      top.keep_better({ptx::shuffle_xor(top.rest, mask), ptx::shuffle_xor(top.score, mask)});
      leads = leads && (thread_ & mask) == 0;
    }
    if (leads && top.score != 0 && !floor.beats(top)) offer(top);
  }

  const u32 thread_ = ptx::thread_index();
  u32 turn_ = 0;  // one counter is cleared while the other counts
};

}  // namespace lathe::beam
