// Moves a warp's 16 rows of a state between memory and its sums, 128 bytes of each at a time.
//
// Straight from the sums, each 32 bytes would be a request of their own, at a third of the speed.
// So they pass through the rows of a panel that the warp's own PanelWords lie in.
#pragma once

#include "common/packed.cuh"
#include "delta/prefill_pipeline.cuh"

namespace lathe::delta {

template <DType T, int kColumns>
class StateTransfer {
  static constexpr int kRowBytes = kColumns * size_of(T);
  static constexpr int kRounds = ceil_div(kRowBytes, kPanelRowBytes);
  static constexpr int kValues = kPanelRowBytes / size_of(T) / 2;  // of a lane, in one round
  using Two = Packed<T, 2>;

 public:
  LATHE_INLINE explicit StateTransfer(Panel scratch) : scratch_(scratch) {}

  // `rows` counts from `first_row`, the group's first. What lies past the ends becomes zero.
  template <int kPanels>
  LATHE_INLINE void load(const char* first_row, int rows, Sums (&sums)[kPanels]) const {
    const char* own = first_row + own_offset();
    Word words[kRounds][PanelWords::kCount] = {};
#pragma unroll
    for (int i = 0; i < kRounds * PanelWords::kCount; ++i) {
      const int round = i % kRounds;
      if (exists(round, i / kRounds, rows))
        words[round][i / kRounds] = ptx::load_word(own + offset(round, i / kRounds));
    }
#pragma unroll
    for (int i = kRounds * kValues; i < 32 * kPanels; ++i) sums[i / 32].values[i % 32] = 0;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      ptx::sync_warp();
#pragma unroll
      for (int i = 0; i < PanelWords::kCount; ++i) *PanelWords::in(scratch_, i) = words[round][i];
      ptx::sync_warp();
#pragma unroll
      for (int e = 0; e < kValues; e += 2) {
        const Two pair = pair_at(e).value;
        const int i = round * kValues + e;
        sums[i / 32].values[i % 32] = pair[0];
        sums[i / 32].values[i % 32 + 1] = pair[1];
      }
    }
    ptx::sync_warp();
  }

  // value(i) is the lane's i-th sum, counted through the panels.
  template <class Value>
  LATHE_INLINE void store(char* first_row, int rows, const Value& value) const {
    char* own = first_row + own_offset();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      ptx::sync_warp();
#pragma unroll
      for (int e = 0; e < kValues; e += 2) {
        const float pair[2] = {value(round * kValues + e), value(round * kValues + e + 1)};
        pair_at(e) = {Two::round(pair)};
      }
      ptx::sync_warp();
      Word words[PanelWords::kCount];
#pragma unroll
      for (int i = 0; i < PanelWords::kCount; ++i) words[i] = *PanelWords::in(scratch_, i);
#pragma unroll
      for (int i = 0; i < PanelWords::kCount; ++i) {
        if (exists(round, i, rows)) ptx::store_word(own + offset(round, i), words[i]);
      }
    }
  }

 private:
  struct alignas(sizeof(Two)) AlignedPair {
    Two value;
  };

  // A lane's i-th word is in the warp's row 4 i + lane / 8.
  LATHE_INLINE static int row(int i) {
    return static_cast<int>(warp_in_group() * kTileSide + lane_index() / 8) + 4 * i;
  }
  LATHE_INLINE static u32 byte(int round) {
    return round * kPanelRowBytes + 2 * PanelWords::column();
  }
  // In two parts, so that all of a lane's words share one address register.
  LATHE_INLINE static u32 own_offset() { return ptx::hidden(row(0)) * kRowBytes + byte(0); }
  static constexpr int offset(int round, int i) {
    return 4 * i * kRowBytes + round * kPanelRowBytes;
  }
  LATHE_INLINE static bool exists(int round, int i, int rows) {
    return row(i) < rows && ((round + 1) * kPanelRowBytes <= kRowBytes || byte(round) < kRowBytes);
  }

  LATHE_INLINE AlignedPair& pair_at(int e) const {
    const u32 own = Sums::row(e);
    const u32 panel_row = 4 * warp_in_group() + own % 4 + own / 4 * PanelWords::kRowStep;
    return *reinterpret_cast<AlignedPair*>(scratch_.at(panel_row, Sums::column(e) * size_of(T)));
  }

  Panel scratch_;
};

}  // namespace lathe::delta
