// Turns panels of q or k into fp16, in place, and normalises them on the way.
#pragma once

#include "delta/prefill/rows.cuh"

namespace lathe::delta {

// Two lanes have a row, since each shuffle waits behind the tensor cores. A warp has the rows that
// it fetches.
LATHE_INLINE u32 converted_row() {
  const u32 lane = ptx::hidden(lane_index());
  return 4 * warp_in_group() + lane / 2 % 4 + lane / 8 * PanelWords::kRowStep;
}

// The lane's half of that row. Neighbouring rows begin at different words, and so in different
// banks.
class RowWords {
 public:
  LATHE_INLINE RowWords in(Panel keys) const {
    RowWords moved = *this;
    moved.first_ += keys.offset;
    return moved;
  }

  LATHE_INLINE Word& operator()(int i) const {
    return *reinterpret_cast<Word*>((Panel{first_ ^ i % 4 * kWordBytes} + i / 4).start());
  }

 private:
  u32 first_ = ptx::hidden(converted_row() * kPanelRowBytes +
                           (lane_index() % 2 * 4 + lane_index() / 2 % 4) * kWordBytes);
};

// The largest size in the lane's half, before it is converted.
template <PrefillConfig C>
LATHE_INLINE float largest_in_row(Panel keys) {
  const RowWords place = RowWords().in(keys);
  Largest<C.shape.keys> largest;
#pragma unroll
  for (int i = 0; i < 4 * C.key_panels(); ++i) {
    const auto [a, b, c, d] = place(i).part;
    largest.add({{a, b, c, d}});
  }
  return largest.sizes().most();
}

// Returns the factor that it has scaled the lane's row by.
template <PrefillConfig C>
LATHE_INLINE float convert(Panel keys, bool normalises, RowWords row = {}) {
  // The sums of squares that fp16 holds precisely enough.
  constexpr float kLeastSquares = 0x1p-9F;
  constexpr float kMostSquares = 0x1p20F;
  constexpr int kWords = 4 * C.key_panels();
  if (!normalises && C.shape.keys == DType::f16) return 1;
  const RowWords place = row.in(keys);
  const auto values_of = [](const Word& word, float factor, float(&values)[8]) {
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] = factor * unpack<C.shape.keys>(word.part, e);
  };
  Word words[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = place(i);
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    float values[8];
    values_of(words[i], 1, values);
    if (C.shape.keys != DType::f16) words[i] = pack<DType::f16>(values);
  }
  float norm = 1;
  if (normalises) {
    // Rows of ordinary size are normalised in fp16, which takes a third of the instructions.
    u32 pairs[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kWords; ++i)
      pairs[i % 4] =
          ptx::multiply_add_pairs(words[i / 4].part[i % 4], words[i / 4].part[i % 4], pairs[i % 4]);
    float squares = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e) squares += unpack<DType::f16>(pairs, e);
    squares = sum_over_lanes<2>(squares);
    norm = ptx::rsqrt(squares + kL2NormEps);
    const u32 factors = ptx::round_to_f16_pair(norm, norm);
#pragma unroll
    for (int i = 0; i < 4 * kWords; ++i)
      words[i / 4].part[i % 4] = ptx::multiply_pairs(words[i / 4].part[i % 4], factors);
    const bool is_ordinary = squares > kLeastSquares && squares < kMostSquares;
    if (ptx::ballot(!is_ordinary) != 0) [[unlikely]] {
      float values[8];
      squares = 0;
#pragma unroll 2
      for (int i = 0; i < kWords; ++i) {
        values_of(place(i), 1, values);
        for (const float value : values) squares = ptx::fma(value, value, squares);
      }
      squares = sum_over_lanes<2>(squares);
      if (!is_ordinary) {
        norm = ptx::rsqrt(squares + kL2NormEps);
#pragma unroll 2
        for (int i = 0; i < kWords; ++i) {
          values_of(place(i), norm, values);
          place(i) = pack<DType::f16>(values);
        }
        return norm;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kWords; ++i) place(i) = words[i];
  return norm;
}

template <PrefillConfig C>
LATHE_INLINE void convert_keys(Stage<C> stage, bool normalises, RowWords row = {}) {
  ptx::sync_warp();
#pragma unroll 1
  for (int i = 0; i < (C.sums_values() ? 1 : 2); ++i)
    convert<C>(stage.k() + i * C.key_panels(), normalises, row);
  Products<C.wgmma != 0>::publish();
}

}  // namespace lathe::delta
