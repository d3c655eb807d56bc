// One thread's share of a row, in registers. See row_layout.h for who owns what.
//
// Memory is always moved in aligned 16-byte words. Where a row starts inside a word, lanes pass
// words to their neighbours and shift them, and only the ragged ends move element by element. So
// no byte outside the row is touched, and ownership, which fixes the order of every sum, does not
// depend on the row's address.
#pragma once

#include "common/numbers.cuh"
#include "common/row_layout.h"

namespace lathe {

struct RowIndex {
  u32 token;
  u32 head;
};

LATHE_INLINE RowIndex split_row(u32 row, u32 heads) {
  if (heads == 1) return {row, 0};
  return {row / heads, row % heads};
}

LATHE_INLINE char* row_address(const RowView& view, RowIndex index) {
  return view.data + index.token * view.token_stride + index.head * view.head_stride;
}

// Where a thread stands in its row.
template <RowLayout L>
struct Place {
  static constexpr int kTeam = L.team();
  static constexpr int kTeamVectors = L.team_vectors();
  static constexpr int kRowBytes = L.row_bytes();
  static constexpr bool kExact = kRowBytes % (L.tile_vectors() * kWordBytes) == 0;

  int row_in_block;
  int team;   // among the row's teams, over the whole cluster
  int lane;   // in the team
  int first;  // the team's first vector
  bool live;  // false past the last row: such a thread moves no data but still meets its peers

  static LATHE_INLINE Place of_this_thread() {
    const u32 thread = ptx::thread_index();
    const u32 in_block = L.rows == 1 ? thread : thread % L.threads;
    const u32 in_row = ptx::block_index() % L.cluster * L.threads + in_block;
    const int team = L.teams() == 1 ? 0 : static_cast<int>(in_row / kTeam);
    return {L.rows == 1 ? 0 : static_cast<int>(thread / L.threads), team,
            static_cast<int>(thread % kTeam), team * kTeamVectors, true};
  }

  LATHE_INLINE Place in_tile(int tile) const {
    return {row_in_block, team, lane, first + tile * L.tile_vectors(), live};
  }

  LATHE_INLINE int vector(int item) const { return first + item * kTeam + lane; }
  LATHE_INLINE bool leads_row() const { return live && team == 0 && lane == 0; }

  // Whether this element of the item lies inside the row.
  LATHE_INLINE bool holds(int item, int element = 0) const {
    constexpr int kVector = L.vector();
    return kExact || vector(item) < L.hidden / kVector + (element < L.hidden % kVector ? 1 : 0);
  }

  // Asks L2 for the whole words of the team's run, in a row of T.
  template <DType T = L.dtype>
  LATHE_INLINE void prefetch(const char* row) const {
    constexpr int kVectorBytes = L.vector() * size_of(T);
    const char* run = row + first * kVectorBytes;
    const int skip = static_cast<int>(-reinterpret_cast<u64>(run) % kWordBytes);
    const int bytes =
        smaller(kTeamVectors * kVectorBytes, L.hidden * size_of(T) - first * kVectorBytes) - skip;
    if (live && lane == 0 && bytes >= kWordBytes) {
      ptx::prefetch_to_l2(run + skip, bytes & -kWordBytes);
    }
  }
};

// Bytes [shift, shift + 16) of low:high.
LATHE_INLINE Word shift_down(const Word& low, const Word& high, int shift) {
  u32 part[8] = {low.part[0],  low.part[1],  low.part[2],  low.part[3],
                 high.part[0], high.part[1], high.part[2], high.part[3]};
#pragma unroll
  for (int i = 0; i < 6; ++i) part[i] = (shift & 8) != 0 ? part[i + 2] : part[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) part[i] = (shift & 4) != 0 ? part[i + 1] : part[i];
  Word word;
#pragma unroll
  for (int i = 0; i < 4; ++i) word.part[i] = ptx::funnel_right(part[i], part[i + 1], shift % 4 * 8);
  return word;
}

// Bytes [16 - shift, 32 - shift) of low:high.
LATHE_INLINE Word shift_up(const Word& low, const Word& high, int shift) {
  u32 part[8] = {low.part[0],  low.part[1],  low.part[2],  low.part[3],
                 high.part[0], high.part[1], high.part[2], high.part[3]};
#pragma unroll
  for (int i = 7; i >= 2; --i) part[i] = (shift & 8) != 0 ? part[i - 2] : part[i];
#pragma unroll
  for (int i = 7; i >= 3; --i) part[i] = (shift & 4) != 0 ? part[i - 1] : part[i];
  Word word;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    word.part[i] = ptx::funnel_left(part[i + 3], part[i + 4], shift % 4 * 8);
  }
  return word;
}

// Reading takes two steps, so that the loads of several slices are in flight together: `fetch`
// (or `stage` and `collect`), then `settle`. Elements outside the row read as zero.
template <RowLayout L>
struct RowSlice {
  using At = Place<L>;
  static constexpr int kWords = L.words();
  static constexpr int kSize = size_of(L.dtype);
  static constexpr int kVector = L.vector();
  static constexpr int kBlock = L.block_threads();

  Word word[kWords];

  LATHE_INLINE Real<L.dtype> get(int item, int element) const {
    return unpack<L.dtype>(word[item].part, element);
  }

  LATHE_INLINE void set(int item, const Real<L.dtype>* values) {
    word[item] = pack<L.dtype>(values);
  }

  LATHE_INLINE void fetch(const char* row, const At& at) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      word[i] = Word{};
      if (reads_whole(row, at, i)) word[i] = ptx::load_once(row + offset(row, at, i));
    }
  }

  // As fetch, but into this thread's own slots of shared memory, a block's width apart.
  static LATHE_INLINE void stage(Word* slots, const char* row, const At& at) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (i < L.items || at.lane == 0) {
        ptx::copy_async(slot(slots, i), row + offset(row, at, i), reads_whole(row, at, i));
      }
    }
  }

  LATHE_INLINE void collect(Word* slots, const At& at) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      word[i] = Word{};
      if (i < L.items || at.lane == 0) word[i] = *slot(slots, i);
    }
  }

  // Turns the words of memory into the row's vectors.
  LATHE_INLINE void settle(const char* row, const At& at) {
    if constexpr (!L.aligned) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const int start = offset(row, at, i);
        const bool ragged =
            start < 0 || (start < At::kRowBytes && start > At::kRowBytes - kWordBytes);
        if ((i == 0 || may_end_row(i)) && takes_part(at, i) && ragged) {
#pragma unroll
          for (int e = 0; e < kVector; ++e) {
            const int byte = start + e * kSize;
            if (byte >= 0 && byte < At::kRowBytes) {
              load_element<L.dtype>(word[i].part, e, row + byte);
            }
          }
        }
      }
#pragma unroll
      for (int i = 0; i < L.items; ++i) {
        const Word next = pass(at.lane == 0, word[i + 1], word[i], at.lane + 1);
        word[i] = shift_down(word[i], next, misalignment(row));
      }
    }
  }

  LATHE_INLINE void store(char* row, const At& at) const {
    if constexpr (L.aligned) {
#pragma unroll
      for (int i = 0; i < L.items; ++i) {
        if (at.live && at.holds(i)) ptx::store_word(row + offset(row, at, i), word[i]);
      }
    } else {
      const int begin = at.first * kWordBytes;
      const int end = smaller(begin + At::kTeamVectors * kWordBytes, At::kRowBytes);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const Word& own = word[smaller(i, L.items - 1)];
        const Word before = pass(at.lane == At::kTeam - 1, word[larger(i - 1, 0)], own, at.lane - 1);
        const Word shifted = shift_up(before, own, misalignment(row));
        const int start = offset(row, at, i);
        if (!takes_part(at, i) || start >= end) continue;
        if (i < L.items && start >= begin && start + kWordBytes <= end) {
          ptx::store_word(row + start, shifted);
        } else if (i == 0 || i == L.items || may_end_row(i)) {
#pragma unroll
          for (int e = 0; e < kVector; ++e) {
            const int byte = start + e * kSize;
            if (byte >= begin && byte < end) store_element<L.dtype>(shifted.part, e, row + byte);
          }
        }
      }
    }
  }

 private:
  static LATHE_INLINE Word* slot(Word* slots, int i) { return slots + i * kBlock; }

  static LATHE_INLINE int misalignment(const char* row) {
    return L.aligned ? 0 : static_cast<int>(reinterpret_cast<u64>(row) & (kWordBytes - kSize));
  }

  // Of word i, in bytes from the row's first element.
  static LATHE_INLINE int offset(const char* row, const At& at, int i) {
    return at.vector(i) * kWordBytes - misalignment(row);
  }

  // The word after a team's run belongs to its first lane alone.
  static LATHE_INLINE bool takes_part(const At& at, int i) {
    return at.live && (i < L.items || at.lane == 0);
  }

  static LATHE_INLINE bool reads_whole(const char* row, const At& at, int i) {
    if constexpr (L.aligned) return at.live && at.holds(i);
    const int start = offset(row, at, i);
    return takes_part(at, i) && start >= 0 && start + kWordBytes <= At::kRowBytes;
  }

  // Only two words can hold a row's end, so the others need no code for it.
  static LATHE_INLINE bool may_end_row(int i) {
    constexpr int kLast = At::kRowBytes / kWordBytes;
    constexpr int kEarly = kLast % At::kTeamVectors;
    constexpr int kLate = (kLast + 1) % At::kTeamVectors;
    if (i == L.items) return kEarly == 0 || kLate == 0;
    return i == kEarly / At::kTeam || i == kLate / At::kTeam;
  }

  // Every lane offers a word and receives the one that `lane` of its team offered.
  static LATHE_INLINE Word pass(bool wraps, const Word& wrapped, const Word& plain, int lane) {
    constexpr int kMask = At::kTeam - 1;
    const int source = (static_cast<int>(ptx::thread_index() % kWarpSize) & ~kMask) | (lane & kMask);
    Word received;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      received.part[i] = ptx::shuffle(wraps ? wrapped.part[i] : plain.part[i], source);
    }
    return received;
  }
};

// A thread's share of a weight or bias, whose dtype T is its own. These stay in cache, so a
// misaligned one is simply read element by element.
template <RowLayout L, DType T>
struct ParameterSlice {
  static constexpr int kVector = L.vector();
  static constexpr int kBytes = kVector * size_of(T);
  static constexpr int kAccess = smaller(kBytes, kWordBytes);

  struct alignas(kAccess) Piece {
    u32 part[kAccess / 4];
  };

  u32 part[L.items][kBytes / 4];

  LATHE_INLINE Real<L.dtype> get(int item, int element) const {
    return static_cast<Real<L.dtype>>(unpack<T>(part[item], element));
  }

  LATHE_INLINE void load(const char* row, const Place<L>& at, int item) {
    const char* address = row + at.vector(item) * kBytes;
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) part[item][i] = 0;
    if (!at.live || !at.holds(item)) return;
    if (L.aligned || (reinterpret_cast<u64>(row) % kAccess == 0 && at.holds(item, kVector - 1))) {
#pragma unroll
      for (int p = 0; p < kBytes / kAccess; ++p) {
        const Piece piece = ptx::load(reinterpret_cast<const Piece*>(address) + p);
#pragma unroll
        for (int i = 0; i < kAccess / 4; ++i) part[item][p * 4 + i] = piece.part[i];
      }
    } else {
#pragma unroll
      for (int e = 0; e < kVector; ++e) {
        if (at.holds(item, e)) load_element<T>(part[item], e, address + e * size_of(T));
      }
    }
  }
};

}  // namespace lathe
