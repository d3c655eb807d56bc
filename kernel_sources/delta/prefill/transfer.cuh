// Moves a warp's 16 rows of a state between memory and its sums, 128 bytes of 8 rows at a time.
//
// Straight from the sums, each 32 bytes would be a request of their own, at a third of the speed.
// So they pass through the rows of a panel's upper half that the warp's own PanelWords lie in.
#pragma once

#include "common/packed.cuh"
#include "delta/prefill/pipeline.cuh"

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
    for (int pass = 0; pass < 2 * kRounds; ++pass) {
      ptx::sync_warp();
#pragma unroll
      for (int i = 0; i < 2; ++i) word_at(i) = words[pass / 2][pass % 2 * 2 + i];
      ptx::sync_warp();
#pragma unroll
      for (int e = pass % 2 * 2; e < kValues; e += 4) {
        const Two pair = pair_at(e).value;
        const int i = pass / 2 * kValues + e;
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
    for (int pass = 0; pass < 2 * kRounds; ++pass) {
      const int round = pass / 2;
      ptx::sync_warp();
#pragma unroll
      for (int e = pass % 2 * 2; e < kValues; e += 4) {
        const float pair[2] = {value(round * kValues + e), value(round * kValues + e + 1)};
        pair_at(e) = {Two::round(pair)};
      }
      ptx::sync_warp();
      const Word words[2] = {word_at(0), word_at(1)};
#pragma unroll
      for (int i = pass % 2 * 2; i < pass % 2 * 2 + 2; ++i) {
        if (exists(round, i, rows)) ptx::store_word_for_later(own + offset(round, i), words[i % 2]);
      }
    }
  }

 private:
  struct alignas(sizeof(Two)) AlignedPair {
    Two value;
  };

  // A lane's i-th word is in the warp's row 4 i + lane / 8.
  LATHE_INLINE int row(int i) const {
    return static_cast<int>(thread_ / kWarpSize * kTileSide + thread_ % kWarpSize / 8) + 4 * i;
  }
  LATHE_INLINE u32 byte(int round) const {
    return round * kPanelRowBytes + thread_ % 8 * kWordBytes;
  }
  // A word's address is this plus a constant, so all of a lane's words share one register.
  LATHE_INLINE u32 own_offset() const { return row(0) * kRowBytes + byte(0); }
  static constexpr int offset(int round, int i) {
    return 4 * i * kRowBytes + round * kPanelRowBytes;
  }
  LATHE_INLINE bool exists(int round, int i, int rows) const {
    return row(i) < rows && ((round + 1) * kPanelRowBytes <= kRowBytes || byte(round) < kRowBytes);
  }

  LATHE_INLINE Word& word_at(int i) const {
    return *reinterpret_cast<Word*>(scratch_.at(thread_ / 8, byte(0)) +
                                    i * PanelWords::kRowStep * kPanelRowBytes);
  }

  // Where the lane's sums e and e + 1 lie in those words.
  LATHE_INLINE AlignedPair& pair_at(int e) const {
    const u32 own = thread_ % kWarpSize / 4;
    const u32 panel_row = thread_ / kWarpSize * 4 + own % 4 + own / 4 * PanelWords::kRowStep;
    const u32 column = e / 4 * 8 + thread_ % 4 * 2;
    return *reinterpret_cast<AlignedPair*>(scratch_.at(panel_row, column * size_of(T)));
  }

  Panel scratch_;
  // Hidden from the compiler, which would keep addresses made from it in registers for every chunk.
  u32 thread_ = ptx::hidden(ptx::thread_index()) % kGroupThreads;
};

}  // namespace lathe::delta
