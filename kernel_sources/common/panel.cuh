// Matrix products for a group of four warps, by wgmma or, for any card, by mma.sync.
//
// A panel is 64x64 16-bit elements in shared memory, at a multiple of 1024 bytes. Word w of row r
// lies at word w ^ (r % 8), which spreads a tile over all banks. Each warp holds 16 rows of a sum.
#pragma once

#include "common/numbers.cuh"

namespace lathe {

inline constexpr int kGroupThreads = 4 * kWarpSize;
constexpr int kPanelSide = 64;
constexpr int kPanelRowBytes = 2 * kPanelSide;
constexpr int kPanelBytes = kPanelSide * kPanelRowBytes;
constexpr int kTileSide = 16;
constexpr int kTiles = kPanelSide / kTileSide;  // along a panel's side

LATHE_INLINE u32 lane_index() { return ptx::thread_index() % kWarpSize; }
LATHE_INLINE u32 warp_in_group() { return ptx::thread_index() / kWarpSize % 4; }

// 16x16 elements over one warp, as ptx.cuh lays them out.
struct Tile {
  u32 quarters[4];

  template <DType T = DType::f16>
  LATHE_INLINE static Tile round(const float* values) {
    Tile tile;
#pragma unroll
    for (int i = 0; i < 8; i += 2) pack_pair<T>(tile.quarters, i, values[i], values[i + 1]);
    return tile;
  }

  LATHE_INLINE Word word() const { return {{quarters[0], quarters[1], quarters[2], quarters[3]}}; }

  // Element by element, in fp16.
  LATHE_INLINE Tile operator*(const Tile& other) const {
    Tile tile;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      tile.quarters[i] = ptx::multiply_pairs(quarters[i], other.quarters[i]);
    return tile;
  }
};

// A warp's 16x64 sums: four tiles of eight values.
struct Sums {
  float values[32];

  // Value i is in the lane's upper or lower row, and in this column.
  static constexpr int half(int i) { return i / 2 % 2; }
  LATHE_INLINE static u32 row(int i) { return lane_index() / 4 + 8 * half(i); }
  LATHE_INLINE static u32 column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

  LATHE_INLINE float for_sum(int i) const { return values[i]; }
  LATHE_INLINE Tile tile(int index) const { return Tile::round(values + 8 * index); }
};

// Adds up the values of the eight lanes that have a column. Each step halves what a lane keeps, so
// the lane of row r ends with the r-th eighth of the sums, in its first values.
template <int kCount>
LATHE_INLINE void add_across_rows(float (&values)[kCount]) {
#pragma unroll
  for (int step = 0; step < 3; ++step) {
    const int kept = kCount / 2 >> step;
    const bool keeps_later = (lane_index() & 16 >> step) != 0;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (i >= kept) continue;
      const float earlier = values[i];
      const float later = values[kept + i];
      values[i] = (keeps_later ? later : earlier) +
                  ptx::shuffle_xor(keeps_later ? earlier : later, 16 >> step);
    }
  }
}

// The same with the quarters in reading order, as the right operand of mma.sync wants them.
struct RightTile {
  u32 quarters[4];
};

// sum += a b^T
template <DType T = DType::f16>
LATHE_INLINE void multiply_add(float* sum, const Tile& a, const RightTile& b) {
  ptx::multiply_add<T>(sum, a.quarters, b.quarters[0], b.quarters[1]);
  ptx::multiply_add<T>(sum + 4, a.quarters, b.quarters[2], b.quarters[3]);
}

enum class Turn { plain, transposed };

// A panel by words has the 64 rows of each word together, which suits one that is stored from tiles
// to global memory. It can only be a product's right operand.
template <bool kByWords>
struct PanelOf {
  u32 offset;  // in shared memory

  LATHE_INLINE char* start() const { return ptx::shared_memory() + offset; }

  LATHE_INLINE PanelOf operator+(u32 panels) const { return {offset + panels * kPanelBytes}; }

  LATHE_INLINE char* at(u32 row, u32 byte) const {
    static_assert(!kByWords);
    return start() + row * kPanelRowBytes + (byte ^ (row % 8 * kWordBytes));
  }

  // The row and column count in tiles.
  template <Turn kTurn>
  LATHE_INLINE Tile load(u32 row, u32 column) const {
    Tile tile;
    ptx::load_quarters<kTurn == Turn::transposed>(tile.quarters, row_of_lane<kTurn>(row, column));
    return tile;
  }

  template <Turn kTurn>
  LATHE_INLINE RightTile load_right(u32 row, u32 column) const {
    constexpr Turn kOther = kTurn == Turn::plain ? Turn::transposed : Turn::plain;
    RightTile tile;
    ptx::load_quarters<kTurn == Turn::transposed>(tile.quarters, row_of_lane<kOther>(row, column));
    return tile;
  }

  template <Turn kTurn, bool kSm90>
  LATHE_INLINE void store(u32 row, u32 column, const Tile& tile) const {
    if constexpr (kSm90) {
      ptx::store_quarters<kTurn == Turn::transposed>(row_of_lane<kTurn>(row, column),
                                                     tile.quarters);
    } else {
      ptx::sync_warp();  // as stmatrix does: other lanes may have loaded these very elements
      const u32 rows = offset + row * kTileSide * kPanelRowBytes;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const u32 down = kTurn == Turn::plain ? Sums::row(i) : Sums::column(i);
        const u32 across = kTurn == Turn::plain ? Sums::column(i) : Sums::row(i);
        char* place = PanelOf{rows}.at(down, 2 * (column * kTileSide + across));
        if (kTurn == Turn::transposed) {
          *reinterpret_cast<u16*>(place) = static_cast<u16>(tile.quarters[i / 2] >> (i % 2 * 16));
        } else if (i % 2 == 0) {
          *reinterpret_cast<u32*>(place) = tile.quarters[i / 2];
        }
      }
    }
  }

 private:
  template <Turn kTurn>
  LATHE_INLINE char* row_of_lane(u32 row, u32 column) const {
    const u32 low = lane_index() / 8 % 2;
    const u32 high = lane_index() / 16;
    const u32 down = lane_index() % 8 + 8 * (kTurn == Turn::plain ? low : high);
    if constexpr (kByWords) {
      const u32 word = 2 * column + (kTurn == Turn::plain ? high : low);
      return start() + (word * kPanelSide + row * kTileSide + down) * kWordBytes;
    }
    const u32 word = (kTurn == Turn::plain ? high : low) ^ down % 8;
    // The column goes in last, or the compiler would keep an offset for each in a register.
    const u32 first = offset + down * kPanelRowBytes + word * kWordBytes;
    return ptx::shared_memory() + (first ^ 2 * column * kWordBytes) +
           row * kTileSide * kPanelRowBytes;
  }
};

using Panel = PanelOf<false>;
using PanelByWords = PanelOf<true>;

// With kWgmma, sums and operands must be left alone from a product's start to its wait.
template <bool kWgmma>
struct Products {
  // sums = a b^T, or a b for a transposed b, plus what they held if `adds`.
  template <Turn kTurn, DType T = DType::f16, bool kByWords>
  LATHE_INLINE static void start(Sums& sums, Tile (&a)[kTiles], PanelOf<kByWords> b, bool adds) {
    if constexpr (kWgmma) {
      static_assert(!kByWords);
      const u32 address = ptx::operand_address(b.start());
#pragma unroll
      for (int k = 0; k < kTiles; ++k) {
        ptx::start_product<kTurn == Turn::transposed, T>(
            sums.values, a[k].quarters, address + k * step_of(kTurn), adds || k > 0);
      }
    } else {
      if (!adds) sums = {};
#pragma unroll
      for (int k = 0; k < kTiles; ++k) {
#pragma unroll
        for (int n = 0; n < kTiles; ++n) {
          multiply_add<T>(sums.values + 8 * n, a[k],
                          kTurn == Turn::plain ? b.template load_right<kTurn>(n, k)
                                               : b.template load_right<kTurn>(k, n));
        }
      }
    }
  }

  template <Turn kTurn = Turn::plain, bool kByWords>
  LATHE_INLINE static void start(Sums& sums, Panel a, PanelOf<kByWords> b, bool adds) {
    if constexpr (kWgmma) {
      const u32 left = ptx::operand_address(a.start());
      const u32 right = ptx::operand_address(b.start());
#pragma unroll
      for (int k = 0; k < kTiles; ++k)
        ptx::start_product<kTurn == Turn::transposed, kByWords>(
            sums.values, left + 2 * k, right + k * step_of(kTurn, kByWords), adds || k > 0);
    } else {
      Tile tiles[kTiles];
#pragma unroll
      for (int k = 0; k < kTiles; ++k) tiles[k] = a.load<Turn::plain>(warp_in_group(), k);
      start<kTurn>(sums, tiles, b, adds);
    }
  }

  // Before a batch of products, with every sum and tile that the thread has written for it.
  template <class... Written>
  LATHE_INLINE static void begin(Written&... written) {
    if constexpr (kWgmma) {
      (pin(written), ...);
      ptx::fence_registers();
    }
  }

  // Has these worked out by now, while a product is under way, rather than where they are used.
  template <class... Written>
  LATHE_INLINE static void finish(Written&... written) {
    if constexpr (kWgmma) (pin(written), ...);
  }

  LATHE_INLINE static void commit() {
    if constexpr (kWgmma) ptx::commit_products();
  }

  // Waits for all but the last kPending batches, which gives these sums.
  template <int kPending, class... Results>
  LATHE_INLINE static void wait(Results&... results) {
    if constexpr (kWgmma) {
      ptx::wait_for_products<kPending>();
      (pin(results), ...);
    }
  }

  // After writing to panels, before the barrier that publishes them.
  LATHE_INLINE static void publish() {
    if constexpr (kWgmma) ptx::fence_operands();
  }

 private:
  // From one tile of a product's depth to the next, in words.
  static constexpr u32 step_of(Turn turn, bool by_words = false) {
    if (by_words) return turn == Turn::plain ? 2 * kPanelSide : kTileSide;
    return kTileSide * (turn == Turn::plain ? 2 : kPanelRowBytes) / kWordBytes;
  }

  LATHE_INLINE static void pin(Sums& sums) { ptx::pin(sums.values); }
  LATHE_INLINE static void pin(Tile& tile) { ptx::pin(tile.quarters); }

  template <class T, int N>
  LATHE_INLINE static void pin(T (&several)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) pin(several[i]);
  }
};

}  // namespace lathe
