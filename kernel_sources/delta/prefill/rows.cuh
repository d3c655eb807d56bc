// 64 rows of a matrix with K columns, in a group's registers, as the left operand of products.
//
// Each row is kept times a power of two that brings it, and what is added to it, near 16. So fp16
// operands serve data of any size.
#pragma once

#include "delta/prefill/pipeline.cuh"

namespace lathe::delta {

// A number for each of a lane's two rows.
struct RowPair {
  float rows[2];

  LATHE_INLINE static RowPair of(const TokenVector& vector, int warp) {
    return {{vector[warp * kTileSide + Sums::row(0)], vector[warp * kTileSide + Sums::row(2)]}};
  }

  LATHE_INLINE float for_sum(int i) const { return rows[Sums::half(i)]; }
  LATHE_INLINE float most() const { return ptx::max(rows[0], rows[1]); }
  LATHE_INLINE RowPair operator*(const RowPair& other) const {
    return {{rows[0] * other.rows[0], rows[1] * other.rows[1]}};
  }
  LATHE_INLINE RowPair operator*(float factor) const { return *this * RowPair{{factor, factor}}; }
  LATHE_INLINE RowPair operator+(const RowPair& other) const {
    return {{rows[0] + other.rows[0], rows[1] + other.rows[1]}};
  }
  // Adds up the four lanes that have a row.
  LATHE_INLINE RowPair over_row() const {
    return {{sum_over_lanes<4>(rows[0]), sum_over_lanes<4>(rows[1])}};
  }
};

// Of a tile of sums. One lane of each row has it, and the others get zeros.
LATHE_INLINE RowPair diagonal_of(const float (&sums)[8]) {
  const u32 row = Sums::row(0);
  if (row / 2 != lane_index() % 4) return {};
  return {{row % 2 == 0 ? sums[0] : sums[1], row % 2 == 0 ? sums[6] : sums[7]}};
}

// For each of a lane's rows, the sum of the squares of every kStep-th column. With 2, the rows take
// turns, so that no column is left out.
template <int kStep, int kCount = 32, class Value>
LATHE_INLINE RowPair squares_of(const Value& value) {
  RowPair sums{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    float& sum = sums.rows[Sums::half(i)];
    if ((i + Sums::half(i)) % kStep == 0) sum = ptx::fma(value(i), value(i), sum);
  }
  return sums;
}

// The largest size among a lane's elements of some tiles.
template <DType T>
class Largest {
 public:
  LATHE_INLINE void add(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs_[i % 2] = ptx::max_size_pairs<T>(pairs_[i % 2], tile.quarters[i]);
  }

  LATHE_INLINE RowPair sizes() const {
    return {{ptx::max_size(unpack<T>(pairs_, 0), unpack<T>(pairs_, 1)),
             ptx::max_size(unpack<T>(pairs_, 2), unpack<T>(pairs_, 3))}};
  }

 private:
  u32 pairs_[2] = {};
};

// A panel of V, or of the outputs' gradient, as the group's rows.
template <DType T>
struct ValueTiles {
  Tile tiles[kTiles];
  RowPair sizes;  // the lane's largest

  LATHE_INLINE static ValueTiles load(Panel panel) {
    ValueTiles v;
    Largest<T> largest;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      v.tiles[t] = panel.load<Turn::transposed>(t, warp_in_group());
      largest.add(v.tiles[t]);
    }
    v.sizes = largest.sizes();
    return v;
  }

  LATHE_INLINE float operator[](int i) const { return unpack<T>(tiles[i / 8].quarters, i % 8); }
};

template <DType T = DType::f16, class Value>
LATHE_INLINE void round_tiles(Tile (&tiles)[kTiles], const Value& value) {
#pragma unroll
  for (int i = 0; i < 32; i += 2)
    pack_pair<T>(tiles[i / 8].quarters, i % 8, value(i), value(i + 1));
}

// A triangular product takes later tokens times zero, so it would spread their inf or NaN to the
// earlier ones. This tells whether the warp has any.
class FiniteCheck {
 public:
  LATHE_INLINE void add(const u32 (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) zeros_ = ptx::multiply_add_pairs(pairs[i], 0, zeros_);
  }

  LATHE_INLINE bool fails() const { return ptx::ballot(zeros_ != 0) != 0; }

  // Puts zeros in their place, and returns whether there were any.
  LATHE_INLINE static bool clear(u32 (&pairs)[4]) {
    u32 found = 0;
#pragma unroll
    for (u32& pair : pairs) {
      // Only an exponent of all ones carries into the sign's place.
      const u32 signs = ((pair & 0x7c007c00U) + 0x04000400U) & 0x80008000U;
      pair &= ~((signs >> 15) * 0xffffU);
      found |= signs;
    }
    return found != 0;
  }

 private:
  u32 zeros_ = 0;
};

// The factors may be one for each row or one for each column.
template <class Factors>
LATHE_INLINE void scale_sums(Sums& sums, const Factors& factors) {
#pragma unroll
  for (int i = 0; i < 32; ++i) sums.values[i] *= factors.for_sum(i);
}

// What a chunk's sums are to be scaled by, for each token. A decay for each channel is already in
// Q and K.
template <PrefillConfig C>
LATHE_INLINE Sums token_factors(const TokenVector& decays) {
  Sums factors;
#pragma unroll
  for (int i = 0; i < 32; ++i)
    factors.values[i] = C.shape.channel_decay != 0 ? 1 : decays.for_sum(i);
  return factors;
}

LATHE_INLINE float power_of_two(int exponent) {
  return ptx::float_from_bits((127 + exponent) << 23);
}

// With kScales of 1, a lane's two rows share theirs.
template <PrefillConfig C, int kScales = 2>
struct ScaledRows {
  static constexpr int kPanels = C.key_panels();
  // Wide rows are rounded a panel at a time, for want of registers.
  static constexpr int kRounded = C.wgmma != 0 && kPanels <= 2 ? kPanels : 1;
  static constexpr int kWidest = 60;  // exponent
  using Rounded = Tile[kRounded][kTiles];
  using Multiplier = Products<C.wgmma != 0>;

  Sums panels[kPanels];
  int exponents[kScales] = {};

  LATHE_INLINE int exponent(int row) const { return exponents[row % kScales]; }
  LATHE_INLINE RowPair up() const {
    return {{power_of_two(exponent(0)), power_of_two(exponent(1))}};
  }
  LATHE_INLINE RowPair down() const {
    return {{power_of_two(-exponent(0)), power_of_two(-exponent(1))}};
  }

  LATHE_INLINE static int exponent_for(float size) {
    return smaller(larger(131 - static_cast<int>(ptx::bits_of(size) >> 23), -kWidest), kWidest);
  }

  // The unscaled sum of squares of scaled values, estimated from one in kStep, which is 1 or 2.
  template <int kStep, int kCount = 32, class Value>
  LATHE_INLINE float energy_of(const Value& value) const {
    const RowPair squares = squares_of<kStep, kCount>(value);
    const auto weight = [&](int row) { return power_of_two(kStep - 1 - 2 * exponent(row)); };
    return ptx::fma(squares.rows[0], weight(0), squares.rows[1] * weight(1));
  }

  // The energy of the lane's first kCount elements.
  template <int kCount = 32 * kPanels>
  LATHE_INLINE float energy() const {
    return energy_of<1, kCount>([&](int i) { return panels[i / 32].values[i % 32]; });
  }

  // Estimates the energy of all the lane's elements from its two in the first eight columns.
  LATHE_INLINE float rough_energy() const {
    return C.shape.key_dim / 8.0F * energy_of<2, 4>([&](int i) { return panels[0].values[i]; });
  }

  // The largest unscaled size in each row, among the lane's own elements.
  LATHE_INLINE RowPair largest() const {
    RowPair sizes{};
#pragma unroll
    for (int i = 0; i < 32 * kPanels; ++i) {
      float& size = sizes.rows[Sums::half(i)];
      size = ptx::max_size(size, panels[i / 32].values[i % 32]);
    }
    return sizes * down();
  }

  LATHE_INLINE void scale(const RowPair& factors) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) scale_sums(panels[panel], factors);
  }

  // `kept` is the stage's.
  LATHE_INLINE void decay(Stage<C> stage, float kept) {
    if constexpr (C.shape.channel_decay == 0) {
      scale({{kept, kept}});
    } else {
#pragma unroll
      for (int i = 0; i < kPanels; ++i) scale_sums(panels[i], stage.kept_by_channel()[i]);
    }
  }

  // The warp's rows of the identity, for a lane whose first row is this. Rows past K are zero.
  LATHE_INLINE void set_identity(int row) {
    // The shuffle keeps the elements from being worked out ahead and spilt.
    const int own = row < C.shape.key_dim ? row - static_cast<int>(Sums::column(0)) : -64;
    const int diagonal = static_cast<int>(ptx::shuffle(own, static_cast<int>(lane_index())));
#pragma unroll
    for (int i = 0; i < 32 * kPanels; ++i) {
      const int offset = i / 4 * 8 + i % 2 - 8 * Sums::half(i);
      panels[i / 32].values[i % 32] = offset == diagonal && i / 4 * 8 < C.shape.key_dim ? 1 : 0;
    }
  }

  // As this panel of rows of a carry's transposed M.
  LATHE_INLINE void store_as_factors(const Carry<C>& carry, u32 panel) {
    adapt();
    const u32 row = panel * kTiles + warp_in_group();
#pragma unroll
    for (int i = 0; i < kPanels * kTiles; ++i) {
      ptx::store_word(carry.tile(row, i), panels[i / kTiles].tile(i % kTiles).word());
    }
    const u32 half = lane_index() % 4;
    if (half < 2) {
      ptx::store(carry.scales() + row * kTileSide + Sums::row(0) + 8 * half,
                 half == 0 ? down().rows[0] : down().rows[1]);
    }
  }

  // Whether any lane's scaled sizes call for adapt(). It is cheap, and may err towards yes.
  LATHE_INLINE bool doubts(const RowPair& sizes) const {
    // With || and &&, the lanes would part ways, for a tenth of a chunk's time.
    u32 off = 0;
#pragma unroll
    for (int h = 0; h < 2; ++h)
      off |= u32{sizes.rows[h] >= 128} | (u32{sizes.rows[h] < 0.25F} & u32{exponent(h) < kWidest});
    return ptx::ballot(off != 0) != 0;
  }

  // Rescales each row to suit its largest element. Returns the factors.
  LATHE_INLINE RowPair adapt() {
    static_assert(kScales == 2);
    RowPair sizes = largest();
#pragma unroll
    for (float& size : sizes.rows) {
      size = ptx::max(size, ptx::shuffle_xor(size, 1));
      size = ptx::max(size, ptx::shuffle_xor(size, 2));
    }
    return suit(sizes);
  }

  // The same for these true sizes, on which the lanes of a row must agree.
  LATHE_INLINE RowPair suit(const RowPair& sizes) {
    const RowPair before = down();
#pragma unroll
    for (int h = 0; h < kScales; ++h) exponents[h] = exponent_for(sizes.rows[h]);
    const RowPair change = before * up();
    scale(change);
    return change;
  }

  // Calls use(first panel) with each batch of panels in `rounded`.
  template <class Use>
  LATHE_INLINE void round(Rounded& rounded, const Use& use) const {
#pragma unroll
    for (int first = 0; first < kPanels; first += kRounded) {
      if (first > 0) Multiplier::template wait<0>();
#pragma unroll
      for (int i = 0; i < kRounded * kTiles; ++i)
        rounded[i / kTiles][i % kTiles] = panels[first + i / kTiles].tile(i % kTiles);
      Multiplier::begin(rounded);
      use(first);
    }
  }

  // Starts the part of rows keys^T that such a batch gives.
  LATHE_INLINE static void multiply(Sums& sums, Rounded& rounded, Panel keys, int first) {
#pragma unroll
    for (int i = 0; i < kRounded; ++i)
      Multiplier::template start<Turn::plain>(sums, rounded[i], keys + (first + i), first + i > 0);
    Multiplier::commit();
  }

  // Starts rows += weights keys.
  LATHE_INLINE void add(Tile (&weights)[kTiles], Panel keys) {
    Multiplier::begin(weights, panels);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      Multiplier::template start<Turn::transposed>(panels[panel], weights, keys + panel, true);
    Multiplier::commit();
  }
};

}  // namespace lathe::delta
