// Turns panels of q or k into fp16, in place, and normalises them on the way.
#pragma once

#include "delta/prefill/pipeline.cuh"

namespace lathe::delta {

// kRows of a thread's PanelWords. Eight lanes have a row.
template <PrefillConfig C, int kRows, bool kNormalises>
LATHE_INLINE void convert_rows(Panel keys, int first) {
  constexpr int kPanels = C.key_panels();
  Word words[kRows][kPanels];
#pragma unroll
  for (int i = 0; i < kRows * kPanels; ++i)
    words[i / kPanels][i % kPanels] = *PanelWords::in(keys, first + i / kPanels, i % kPanels);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const auto value = [&](int e) { return unpack<C.shape.keys>(words[row][e / 8].part, e % 8); };
    float norm = 1;
    if constexpr (kNormalises) {
      float squares = 0;
#pragma unroll
      for (int e = 0; e < 8 * kPanels; ++e) squares = ptx::fma(value(e), value(e), squares);
      norm = ptx::rsqrt(sum_over_lanes<8>(squares) + kL2NormEps);
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      float values[8];
#pragma unroll
      for (int e = 0; e < 8; ++e)
        values[e] = kNormalises ? norm * value(8 * panel + e) : value(8 * panel + e);
      *PanelWords::in(keys, first + row, panel) = pack<DType::f16>(values);
    }
  }
}

template <PrefillConfig C>
LATHE_INLINE void convert(Panel keys, bool normalises) {
  // How many rows at a time the registers allow.
  constexpr int kRows = C.key_panels() <= 2 && C.summarises == 0 ? PanelWords::kCount : 2;
  if (normalises) {
#pragma unroll
    for (int first = 0; first < PanelWords::kCount; first += 2)
      convert_rows<C, 2, true>(keys, first);
  } else if (C.shape.keys != DType::f16) {
#pragma unroll
    for (int first = 0; first < PanelWords::kCount; first += kRows)
      convert_rows<C, kRows, false>(keys, first);
  }
}

// A thread takes the same words as it fetches.
template <PrefillConfig C>
LATHE_INLINE void convert_keys(Stage<C> stage, bool normalises) {
#pragma unroll 1
  for (int i = 0; i < 2 - C.summarises; ++i) convert<C>(stage.k() + i * C.key_panels(), normalises);
  Products<C.wgmma != 0>::publish();
}

}  // namespace lathe::delta
