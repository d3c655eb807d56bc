// 64 rows of a state in a group's registers, and a chunk's work on them.
//
// Each row is kept times a power of two, which is checked for each chunk so that the row and
// its values come to between 1/4 and 32. So fp16 operands serve data of any size.
#pragma once

#include "delta/prefill_transfer.cuh"

namespace lathe::delta {

// The largest size among a lane's elements of some tiles, in each of its two rows.
template <DType T>
class Largest {
 public:
  LATHE_INLINE void add(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs_[i % 2] = ptx::max_size_pairs<T>(pairs_[i % 2], tile.quarters[i]);
  }

  LATHE_INLINE float in_row(int half) const {
    return ptx::max_size(unpack<T>(pairs_, 2 * half), unpack<T>(pairs_, 2 * half + 1));
  }

 private:
  u32 pairs_[2] = {};
};

template <PrefillConfig C>
class StatePanel {
  static constexpr int kPanels = C.key_panels();
  static constexpr bool kSm90 = C.wgmma != 0;
  using Multiplier = Products<kSm90>;

 public:
  // With registers to spare, V is read once, and S Q^T runs while U is rounded.
  static constexpr bool kRoomy = kSm90 && kPanels <= 2 && C.groups + C.helpers < 3 + C.summarises;

  // Takes `rows` rows of kColumns from `first_row` on. The rest is zero.
  template <DType T, int kColumns>
  LATHE_INLINE void load(const char* first_row, int rows, Panel scratch) {
    StateTransfer<T, kColumns>(scratch).load(first_row, rows, state_);
    Sizes sizes{};
#pragma unroll
    for (int i = 0; i < 32 * kPanels; ++i) {
      sizes.rows[Sums::half(i)] =
          ptx::max_size(sizes.rows[Sums::half(i)], state_[i / 32].values[i % 32]);
    }
    exponents_[0] = exponents_[1] = 0;
    float change[2];
    choose_exponents(sizes, change);
    scale_state(change);
  }

  // The identity's rows from this one on. Those before its first are zero.
  LATHE_INLINE void set_identity(int first_row) {
    const int diagonal = first_row + static_cast<int>(row(0) - Sums::column(0));
#pragma unroll
    for (int i = 0; i < 32 * kPanels; ++i) {
      const int offset = i / 4 * 8 + i % 2 - 8 * Sums::half(i);
      state_[i / 32].values[i % 32] = offset == diagonal ? 1 : 0;
    }
    exponents_[0] = exponents_[1] = 0;
  }

  template <DType T, int kColumns>
  LATHE_INLINE void store(char* first_row, int rows, Panel scratch) const {
    StateTransfer<T, kColumns>(scratch).store(first_row, rows, [&](int i) {
      return state_[i / 32].values[i % 32] * power_of_two(-exponents_[Sums::half(i)]);
    });
  }

  // With rows for columns throughout, so that the state is the operand in registers:
  //
  //   U = (V - gamma S K^T) (T B)^T,   O = gamma S Q^T + U scores^T,   S = gamma_C S + (U to_end) K
  //
  // `values` holds the chunk's V, and gets its O. `meanwhile` runs during the first product.
  template <class Meanwhile>
  LATHE_INLINE void step(Stage<C> stage, Panel values, float scale, const Meanwhile& meanwhile) {
    const ChunkVectors& decays = stage.vectors();
    Tile v[kTiles];
    const auto load_values = [&](int t) {
      v[t] = values.load<Turn::transposed>(t, warp_in_group());
    };
    Largest<C.shape.dtype> largest;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      load_values(t);
      largest.add(v[t]);
    }
    Sums work;
    Sums out;
    Rounded rounded;
    Sizes sizes = multiply_by_keys(stage, rounded, work, out);
#pragma unroll
    for (int h = 0; h < 2; ++h) sizes.rows[h] = ptx::max_size(sizes.rows[h], largest.in_row(h));
    float change[2];
    choose_exponents(sizes, change);
    const bool changes = ptx::ballot(change[0] != 1 || change[1] != 1) != 0;
    meanwhile();
    Sums gamma;
    if constexpr (kRoomy) gamma = decays.from_start.for_sums();

    Multiplier::template wait<0>(work);
    if constexpr (kOutputs && !kRoomy) Multiplier::finish(out);
    if (changes) {
      scale_rows(work, change);
      scale_state(change);
      if constexpr (kOutputs && !kRoomy) scale_rows(out, change);
    }
    if constexpr (!kRoomy) gamma = decays.from_start.for_sums();
    Tile residual[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if constexpr (!kRoomy) load_values(t);
      float left[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float scaled =
            unpack<C.shape.dtype>(v[t].quarters, e) * power_of_two(exponents_[Sums::half(e)]);
        left[e] = ptx::fma(-gamma.values[8 * t + e], work.values[8 * t + e], scaled);
      }
      residual[t] = Tile::round(left);
    }
    Multiplier::begin(residual);
    Multiplier::template start<Turn::plain>(work, residual, stage.inverse(), false);
    Multiplier::commit();
    if constexpr (kOutputs && kRoomy) multiply(out, rounded, stage.q(), 0);
    const float kept = decays.from_start[kChunk - 1];
    scale_state({kept, kept});
    if constexpr (kOutputs && !kRoomy) scale_columns(out, gamma);

    Multiplier::template wait<kOutputs && kRoomy ? 1 : 0>(work);
    Tile u[kTiles];
    Tile decayed[kTiles];
    const auto decay = [&] {
      round_tiles(decayed, [&](int i) { return work.values[i] * decays.to_end.for_sum(i); });
    };
    if constexpr (kOutputs) round_tiles(u, [&](int i) { return work.values[i]; });
    if constexpr (kOutputs && kRoomy) {
      decay();
      gamma = decays.from_start.for_sums();
      Multiplier::finish(u, decayed, state_);
      // As a branch, this also keeps the wait from being moved ahead of the work above.
      if (changes) scale_rows(gamma, change);
      Multiplier::template wait<0>(out);
      scale_columns(out, gamma);
    }
    if constexpr (kOutputs) {
      Multiplier::begin(u, out);
      Multiplier::template start<Turn::plain>(out, u, stage.scores(), true);
      Multiplier::commit();
    }
    if constexpr (!kOutputs || !kRoomy) decay();
    Multiplier::begin(decayed, state_);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Multiplier::template start<Turn::transposed>(state_[panel], decayed, stage.k() + panel, true);
    }
    Multiplier::commit();
    if constexpr (kOutputs) {
      Multiplier::template wait<1>(out);
      put_output(out, values, scale);
    }
    Multiplier::template wait<0>(state_);
  }

 private:
  static constexpr bool kOutputs = C.summarises == 0;
  // A wide state is rounded a panel at a time, for want of registers.
  static constexpr int kRounded = kSm90 && kPanels <= 2 ? kPanels : 1;
  using Rounded = Tile[kRounded][kTiles];

  LATHE_INLINE static u32 row(int i) { return warp_in_group() * kTileSide + Sums::row(i); }
  LATHE_INLINE static float power_of_two(int exponent) {
    return ptx::float_from_bits((127 + exponent) << 23);
  }

  template <DType T = DType::f16, class Value>
  LATHE_INLINE static void round_tiles(Tile (&tiles)[kTiles], const Value& value) {
#pragma unroll
    for (int i = 0; i < 32; i += 2)
      pack_pair<T>(tiles[i / 8].quarters, i % 8, value(i), value(i + 1));
  }

  LATHE_INLINE static void scale_rows(Sums& sums, const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < 32; ++i) sums.values[i] *= factors[Sums::half(i)];
  }

  LATHE_INLINE static void scale_columns(Sums& sums, const Sums& factors) {
#pragma unroll
    for (int i = 0; i < 32; ++i) sums.values[i] *= factors.values[i];
  }

  LATHE_INLINE void scale_state(const float (&factors)[2]) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) scale_rows(state_[panel], factors);
  }

  // The largest of the lane's elements in each of its rows.
  struct Sizes {
    float rows[2];
  };

  // `change` is the new power of two over the old, which the state still has.
  LATHE_INLINE void choose_exponents(const Sizes& sizes, float (&change)[2]) {
    constexpr int kWidest = 60;
    constexpr int kSlack = 3;  // so that it seldom changes
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float size = sizes.rows[h];
      size = ptx::max_size(size, ptx::shuffle_xor(size, 1));
      size = ptx::max_size(size, ptx::shuffle_xor(size, 2));
      const int wanted =
          smaller(larger(128 - static_cast<int>(ptx::bits_of(size) >> 23), -kWidest), kWidest);
      const bool stays = wanted >= exponents_[h] - kSlack && wanted <= exponents_[h] + kSlack;
      const int exponent = stays ? exponents_[h] : wanted;
      change[h] = power_of_two(exponent - exponents_[h]);
      exponents_[h] = exponent;
    }
  }

  // One batch. `first` is the first of the panels that are rounded.
  LATHE_INLINE static void multiply(Sums& sums, Rounded& rounded, Panel panels, int first) {
#pragma unroll
    for (int i = 0; i < kRounded; ++i) {
      Multiplier::template start<Turn::plain>(sums, rounded[i], panels + (first + i),
                                              first + i > 0);
    }
    Multiplier::commit();
  }

  // Leaves S K^T under way, and also S Q^T unless that comes later.
  LATHE_INLINE Sizes multiply_by_keys(Stage<C> stage, Rounded& rounded, Sums& keys,
                                      Sums& queries) const {
    Largest<DType::f16> largest;
#pragma unroll
    for (int first = 0; first < kPanels; first += kRounded) {
      if (first > 0) Multiplier::template wait<0>();
#pragma unroll
      for (int i = 0; i < kRounded * kTiles; ++i)
        rounded[i / kTiles][i % kTiles] = state_[first + i / kTiles].tile(i % kTiles);
      Multiplier::begin(rounded);
      multiply(keys, rounded, stage.k(), first);
      if constexpr (kOutputs && !kRoomy) multiply(queries, rounded, stage.q(), first);
#pragma unroll
      for (int i = 0; i < kRounded * kTiles; ++i) largest.add(rounded[i / kTiles][i % kTiles]);
    }
    // What rounds to zero may be nearly this large.
    const auto size = [&](int h) {
      return ptx::max_size(largest.in_row(h), 0x1p-24F) * power_of_two(-exponents_[h]);
    };
    return {{size(0), size(1)}};
  }

  LATHE_INLINE void put_output(const Sums& out, Panel values, float scale) const {
    const float factors[2] = {scale * power_of_two(-exponents_[0]),
                              scale * power_of_two(-exponents_[1])};
    Tile tiles[kTiles];
    round_tiles<C.shape.dtype>(tiles,
                               [&](int i) { return out.values[i] * factors[Sums::half(i)]; });
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
      values.store<Turn::transposed, kSm90>(t, warp_in_group(), tiles[t]);
  }

  Sums state_[kPanels];
  int exponents_[2];  // of the lane's two rows
};

}  // namespace lathe::delta
