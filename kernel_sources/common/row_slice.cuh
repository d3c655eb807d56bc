// One thread's share of a row, in registers. Elements outside the row read as zero, and no byte
// outside it is ever touched.
#pragma once

#include "common/numbers.cuh"
#include "common/row_place.cuh"

namespace lathe {

// T is L's dtype for x. Other tensors may have their own, and then move in other pieces than words.
template <RowLayout L, DType T = L.dtype, bool kParameter = false>
struct RowSlice {
  using At = Place<L>;
  static constexpr int kSize = size_of(T);
  static constexpr int kParts = At::kVector * kSize / 4;
  static constexpr int kPieceParts = smaller(kParts, 4);
  static constexpr int kPieceBytes = 4 * kPieceParts;
  static constexpr int kBlock = L.block_threads();

  u32 part[At::kSlots][kParts];

  LATHE_INLINE Real<L.dtype> get(int item, int element) const {
    return static_cast<Real<L.dtype>>(unpack<T>(part[item], element));
  }

  LATHE_INLINE Word word(int item, int first = 0) const {
    const u32* parts = part[item] + first;
    return {{parts[0], parts[1], parts[2], parts[3]}};
  }

  LATHE_INLINE void set(int item, const Real<T>* values) {
#pragma unroll
    for (int e = 0; e < At::kVector; e += 2) pack_pair<T>(part[item], e, values[e], values[e + 1]);
  }

  LATHE_INLINE void load(const char* row, const At& at) {
    load_vectors(row, at);
    load_ends(row, at);
  }

  LATHE_INLINE void load_item(const char* row, const At& at, int item) {
    if constexpr (!At::kPeeled) {
      load_aligned(row, at, item);
      load_rest(row, at, item);
    } else if (item < L.items) {
      load_shifted(row, at, item);
    } else {
      load_ends(row, at);
    }
  }

  LATHE_INLINE void load_ends(const char* row, const At& at) {
    if constexpr (At::kPeeled) load_elements(row, at, L.items);
  }

  LATHE_INLINE void take_ends(const RowSlice& other) {
    if constexpr (At::kPeeled) put(L.items, other.word(L.items));
  }

  // Starts to copy the aligned vectors to this thread's slots of shared memory, a block apart.
  static LATHE_INLINE void stage(Word* slots, const char* row, const At& at) {
    if (misalignment(row, at) != 0) return;
#pragma unroll
    for (int i = 0; i < L.items; ++i) {
      ptx::copy_async(slots + i * kBlock, row + at.column(i) * kSize, at.holds_whole(i));
    }
  }

  // Takes the vectors once their copies have landed, and loads those that could not be staged.
  LATHE_INLINE void collect(const Word* slots, const char* row, const At& at) {
    if (misalignment(row, at) != 0) return load_vectors(row, at);
#pragma unroll
    for (int i = 0; i < L.items; ++i) {
      put(i, slots[i * kBlock]);
      load_rest(row, at, i);
    }
  }

  LATHE_INLINE void store(char* row, const At& at) const {
    const bool aligned = misalignment(row, at) == 0;
#pragma unroll
    for (int i = 0; i < At::kSlots; ++i) {
      if (i < L.items && aligned && at.holds_whole(i)) {
        store_pieces(row + at.column(i) * kSize, i);
      } else if constexpr (L.cut != Cut::aligned) {
        store_elements(row, at, i);
      }
    }
  }

 private:
  struct alignas(kPieceBytes) Piece {
    u32 part[kPieceParts];
  };

  LATHE_INLINE void store_pieces(char* address, int item) const {
    if constexpr (kPieceBytes == kWordBytes) {
#pragma unroll
      for (int first = 0; first < kParts; first += kPieceParts)
        ptx::store_word(address + 4 * first, word(item, first));
    } else {
      static_assert(kParts == 2);
      store_element<DType::f64>(part[item], 0, address);
    }
  }

  LATHE_INLINE void put(int item, const Word& value) {
#pragma unroll
    for (int i = 0; i < 4; ++i) part[item][i] = value.part[i];
  }

  static LATHE_INLINE int misalignment(const char* row, const At& at) {
    if (L.cut == Cut::aligned) return 0;
    return static_cast<int>(reinterpret_cast<u64>(row) + at.start * kSize) & (kPieceBytes - 1) &
           -kSize;
  }

  // Bytes from an item's first element to another: a constant, but for the ends.
  static LATHE_INLINE int step(const At& at, int item, int element) {
    return (item < L.items ? element : at.column(item, element) - at.column(item)) * kSize;
  }

  template <int kCount>
  static LATHE_INLINE void load_parts(u32 (&parts)[kCount], const char* address, bool wanted) {
#pragma unroll
    for (int first = 0; first < kCount; first += kPieceParts) {
      Piece piece{};
      if (wanted) piece = ptx::load(reinterpret_cast<const Piece*>(address + 4 * first));
#pragma unroll
      for (int i = 0; i < kPieceParts; ++i) parts[first + i] = piece.part[i];
    }
  }

  LATHE_INLINE void load_aligned(const char* row, const At& at, int item) {
    load_parts(part[item], row + at.column(item) * kSize,
               at.holds_whole(item) && misalignment(row, at) == 0);
  }

  // Chooses between values, not between indices, which would move the array to the stack.
  template <int kCount>
  static LATHE_INLINE void drop_parts_if(u32* parts, bool wanted) {
#pragma unroll
    for (int i = 0; i < kParts + kCount; ++i) {
      const u32 kept = parts[i];
      const u32 moved = parts[i + kCount];
      parts[i] = wanted ? moved : kept;
    }
  }

  // Loads the aligned pieces around a vector, and shifts it into place.
  LATHE_INLINE void load_shifted(const char* row, const At& at, int item) {
    const int shift = misalignment(row, at);
    u32 wide[kParts + kPieceParts];
    load_parts(wide, row + (at.column(item) * kSize - shift), at.holds_whole(item));
    if constexpr (kPieceParts > 2) drop_parts_if<2>(wide, (shift & 8) != 0);
    if constexpr (kPieceParts > 1) drop_parts_if<1>(wide, (shift & 4) != 0);
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      part[item][i] = ptx::funnel_right(wide[i], wide[i + 1], shift % 4 * 8);
    }
  }

  LATHE_INLINE void load_elements(const char* row, const At& at, int item) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) part[item][i] = 0;
#pragma unroll
    for (int e = 0; e < At::width(item); ++e) {
      if (at.live && at.holds(item, e)) {
        load_element<T>(part[item], e, row + at.column(item) * kSize + step(at, item, e));
      }
    }
  }

  LATHE_INLINE void store_elements(char* row, const At& at, int item) const {
    if (!at.live || !at.holds(item)) return;
#pragma unroll
    for (int e = 0; e < At::width(item); ++e) {
      if (at.holds(item, e)) {
        store_element<T>(part[item], e, row + at.column(item) * kSize + step(at, item, e));
      }
    }
  }

  // What a fixed cut cannot load as a whole.
  LATHE_INLINE void load_rest(const char* row, const At& at, int item) {
    if constexpr (L.cut == Cut::fixed) {
      if (misalignment(row, at) != 0 || !at.holds_whole(item)) load_elements(row, at, item);
    }
  }

  LATHE_INLINE void load_vectors(const char* row, const At& at) {
    if constexpr (At::kPeeled) {
      if (kParameter || misalignment(row, at) != 0) {
#pragma unroll
        for (int i = 0; i < L.items; ++i) load_shifted(row, at, i);
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < L.items; ++i) load_aligned(row, at, i);
#pragma unroll
    for (int i = 0; i < L.items; ++i) load_rest(row, at, i);
  }
};

template <RowLayout L, DType T>
using ParameterSlice = RowSlice<L, T, true>;

}  // namespace lathe
