// Turns panels of q or k into fp16, in place, and normalises them on the way.
#pragma once

#include "delta/prefill/pipeline.cuh"

namespace lathe::delta {

// Two lanes have a row, since each shuffle waits behind the tensor cores. A warp has the rows that
// it fetches.
LATHE_INLINE u32 converted_row() {
  const u32 lane = ptx::hidden(lane_index());
  return 4 * warp_in_group() + lane / 2 % 4 + lane / 8 * PanelWords::kRowStep;
}

// Returns the factor that it has scaled the lane's row by.
template <PrefillConfig C>
LATHE_INLINE float convert(Panel keys, bool normalises) {
  constexpr int kWords = 4 * C.key_panels();
  // How many at a time the registers allow.
  constexpr int kBatch = C.key_panels() == 2 && (C.groups < 2 || C.summarises + C.shape.channel_decay == 0) ? 8 : 4;
  if (!normalises && C.shape.keys == DType::f16) return 1;
  // Neighbouring rows begin at different words, and so in different banks.
  const u32 first = keys.offset + converted_row() * kPanelRowBytes + lane_index() % 2 * 4 * kWordBytes +
                    lane_index() / 2 % 4 * kWordBytes;
  const auto place = [&](int i) -> Word& {
    return *reinterpret_cast<Word*>((Panel{first ^ i % 4 * kWordBytes} + i / 4).start());
  };
  // Calls use(i, its values) for each of the lane's words.
  const auto for_each_word = [&](const auto& use) {
#pragma unroll
    for (int start = 0; start < kWords; start += kBatch) {
      Word words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) words[i] = place(start + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float values[8];
#pragma unroll
        for (int e = 0; e < 8; ++e) values[e] = unpack<C.shape.keys>(words[i].part, e);
        use(start + i, values);
      }
    }
  };
  if (!normalises) {
    for_each_word([&](int i, const float* values) { place(i) = pack<DType::f16>(values); });
    return 1;
  }
  float squares[4] = {};
  for_each_word([&](int /*i*/, const float* values) {
#pragma unroll
    for (int e = 0; e < 8; ++e) squares[e % 4] = ptx::fma(values[e], values[e], squares[e % 4]);
  });
  ptx::sync_warp();  // or the compiler would keep the values, and spill
  const float sum = sum_over_lanes<2>((squares[0] + squares[1]) + (squares[2] + squares[3]));
  const float norm = ptx::rsqrt(sum + kL2NormEps);
  for_each_word([&](int i, float* values) {
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] *= norm;
    place(i) = pack<DType::f16>(values);
  });
  return norm;
}

template <PrefillConfig C>
LATHE_INLINE void convert_keys(Stage<C> stage, bool normalises) {
  ptx::sync_warp();
#pragma unroll 1
  for (int i = 0; i < (C.sums_values() ? 1 : 2); ++i)
    convert<C>(stage.k() + i * C.key_panels(), normalises);
  Products<C.wgmma != 0>::publish();
}

}  // namespace lathe::delta
