// B (I + L)^-1 for a strictly lower 64x64 L, by one group. Warp w has the w-th 16 rows.
//
// Each warp inverts its diagonal tile D_w by forward substitution in fp32, a column to a lane.
// After one barrier it finds the rest of its rows alone, from right to left:
//
//   X_w = B_w D_w,   X_j = -(sum over m > j of X_m L_mj) D_j
//
// Each step uses the rounded X_m that will be stored, so their errors do not pile up.
#pragma once

#include "delta/prefill_pipeline.cuh"

namespace lathe::delta {

template <bool kSm90>
class Inverter {
 public:
  // It uses both panels, until the group's next barrier after `solve`.
  LATHE_INLINE Inverter(Panel lower, Panel scratch)
      : lower_(lower), scratch_(scratch), warp_(uniform(warp_in_group())) {}

  LATHE_INLINE int warp() const { return static_cast<int>(warp_); }

  // Takes the warp's tile in this column of tiles, up to the diagonal. It reads nothing from there
  // on.
  LATHE_INLINE void put(int column, const float* values) const {
    if (column != warp()) {
      lower_.store<Turn::plain, kSm90>(warp_, column, Tile::round(values));
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      *reinterpret_cast<Pair*>(diagonal() + Sums::row(i) * kTileSide +
                               Sums::column(i)) = {{values[i], values[i + 1]}};
    }
  }

  // `scales` are those of the lane's two rows.
  LATHE_INLINE void solve(u32 group, const float (&scales)[2], Tile (&result)[kTiles]) const {
    ptx::sync_warp();
    invert_diagonal();
    sync_group(group);

    const Tile own = scratch_.load<Turn::transposed>(kInverseRow, warp_);
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scaled[i] = scales[Sums::half(i)] * unpack<DType::f16>(own.quarters, i);
    const Tile start = Tile::round(scaled);
#pragma unroll
    for (int j = kTiles - 1; j >= 0; --j) {
      result[j] = j == warp() ? start : Tile{};
      if (j >= warp() || j == kTiles - 1) continue;
      float sum[8] = {};
#pragma unroll
      for (int m = kTiles - 1; m > j; --m)
        multiply_add(sum, result[m], lower_.load<Turn::transposed>(m, j));
#pragma unroll
      for (float& value : sum) value = -value;
      float solved[8] = {};
      multiply_add(solved, Tile::round(sum), scratch_.load<Turn::plain>(kInverseRow, j));
      result[j] = Tile::round(solved);
    }
  }

 private:
  // The scratch holds the four diagonal tiles in fp32, and in this row their transposed inverses.
  static constexpr int kInverseRow = 2;

  LATHE_INLINE float* diagonal() const {
    return reinterpret_cast<float*>(scratch_.start) + warp_ * kTileSide * kTileSide;
  }

  LATHE_INLINE void invert_diagonal() const {
    struct alignas(kWordBytes) Four {
      float values[4];
    };
    const auto* rows = reinterpret_cast<const Four*>(diagonal());
    const int column = static_cast<int>(lane_index() % kTileSide);
    float x[kTileSide];
#pragma unroll
    for (int i = 0; i < kTileSide; ++i) {
      x[i] = i == column ? 1 : 0;
#pragma unroll
      for (int j = 0; j < i; j += 4) {
        const Four four = rows[(i * kTileSide + j) / 4];
#pragma unroll
        for (int k = j; k < smaller(j + 4, i); ++k)
          x[i] = ptx::fma(-four.values[k - j], x[k], x[i]);
      }
    }
    if (lane_index() >= kTileSide) return;
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      char* place = scratch_.at(kInverseRow * kTileSide + column, (2 * warp_ + word) * kWordBytes);
      *reinterpret_cast<Word*>(place) = pack<DType::f16>(x + 8 * word);
    }
  }

  Panel lower_;
  Panel scratch_;
  u32 warp_;
};

}  // namespace lathe::delta
