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
    scale_rows(change);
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
  // `values` holds the chunk's V, and gets its O. `meanwhile` runs while S is updated.
  template <class Meanwhile>
  LATHE_INLINE void step(Stage<C> stage, Panel values, float scale, const Meanwhile& meanwhile) {
    const ChunkVectors& decays = stage.vectors();
    Sums work;
    Sums out;
    // V is read twice, since there are no registers to keep it in. The first read precedes the
    // products, which would hold it up.
    const auto value_tile = [&](int t) {
      return values.load<Turn::transposed>(t, warp_in_group());
    };
    Largest<C.shape.dtype> largest;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) largest.add(value_tile(t));
    Sizes sizes = multiply_by_state(stage, work, out);
#pragma unroll
    for (int h = 0; h < 2; ++h) sizes.rows[h] = ptx::max_size(sizes.rows[h], largest.in_row(h));
    float change[2];
    choose_exponents(sizes, change);

    if constexpr (kOutputs != 0) {
      Multiplier::template wait<0>(work, out);
    } else {
      Multiplier::template wait<0>(work);
    }
    if (ptx::ballot(change[0] != 1 || change[1] != 1) != 0) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        work.values[i] *= change[Sums::half(i)];
        if (kOutputs != 0) out.values[i] *= change[Sums::half(i)];
      }
    }
    const Sums gamma = decays.from_start.for_sums();
    Tile residual[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const Tile v = value_tile(t);
      float left[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float scaled =
            unpack<C.shape.dtype>(v.quarters, e) * power_of_two(exponents_[Sums::half(e)]);
        left[e] = ptx::fma(-gamma.values[8 * t + e], work.values[8 * t + e], scaled);
      }
      residual[t] = Tile::round(left);
    }
    Multiplier::begin(residual);
    Multiplier::template start<Turn::plain>(work, residual, stage.inverse(), false);
    Multiplier::commit();
    const float kept = decays.from_start[kChunk - 1];
    scale_rows({kept * change[0], kept * change[1]});
    if constexpr (kOutputs != 0) {
#pragma unroll
      for (int i = 0; i < 32; ++i) out.values[i] *= gamma.values[i];
    }

    Multiplier::template wait<0>(work);
    Tile u[kTiles];
    Tile decayed[kTiles];
    if constexpr (kOutputs != 0) {
      round_tiles(u, [&](int i) { return work.values[i]; });
      Multiplier::begin(u, out);
      Multiplier::template start<Turn::plain>(out, u, stage.scores(), true);
      Multiplier::commit();
    }
    round_tiles(decayed, [&](int i) { return work.values[i] * decays.to_end.for_sum(i); });
    Multiplier::begin(decayed, state_);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Multiplier::template start<Turn::transposed>(state_[panel], decayed, stage.k() + panel, true);
    }
    Multiplier::commit();
    if constexpr (kOutputs != 0) {
      Multiplier::template wait<1>(out);
      put_output(out, values, scale);
    }
    meanwhile();
    Multiplier::template wait<0>(state_);
  }

 private:
  static constexpr int kOutputs = 1 - C.summarises;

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

  LATHE_INLINE void scale_rows(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < 32 * kPanels; ++i) state_[i / 32].values[i % 32] *= factors[Sums::half(i)];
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

  // Leaves S K^T and then S Q^T under way, as a batch each.
  LATHE_INLINE Sizes multiply_by_state(Stage<C> stage, Sums& keys, Sums& queries) const {
    // A wide state is rounded a part at a time, for want of registers.
    constexpr int kAtOnce = kSm90 && kPanels <= 2 ? kPanels : 1;
    Largest<DType::f16> largest;
#pragma unroll
    for (int first = 0; first < kPanels; first += kAtOnce) {
      if (first > 0) Multiplier::template wait<0>();
      Tile rounded[kAtOnce][kTiles];
#pragma unroll
      for (int i = 0; i < kAtOnce * kTiles; ++i)
        rounded[i / kTiles][i % kTiles] = state_[first + i / kTiles].tile(i % kTiles);
      Multiplier::begin(rounded);
      const auto start = [&](Sums& sums, Panel panels) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          Multiplier::template start<Turn::plain>(sums, rounded[i], panels + (first + i),
                                                  first + i > 0);
        }
        Multiplier::commit();
      };
      start(keys, stage.k());
      if constexpr (kOutputs != 0) start(queries, stage.q());
#pragma unroll
      for (int i = 0; i < kAtOnce * kTiles; ++i) largest.add(rounded[i / kTiles][i % kTiles]);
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
