// In place of tiles, for memory that is [sequences, channels, length]. Neighbouring threads take
// neighbouring runs of tokens. Each channel's runs begin where its output's address is aligned, so
// any length moves in whole words, but for a row's two ends.
#pragma once

#include "conv/tiles.cuh"

namespace lathe::conv {

template <ConvConfig C>
struct Run {
  static constexpr int kSize = size_of(C.shape.dtype);
  static constexpr u32 kAll = (1U << C.kRun) - 1;
  using Elements = Packed<C.shape.dtype, C.kRun>;

  // How many tokens a row begins past an aligned address.
  static LATHE_INLINE int lead(const char* row) {
    return static_cast<int>(reinterpret_cast<u64>(row) % kWordBytes) / kSize;
  }

  static LATHE_INLINE bool is_whole(const char* address, i64 stride) {
    return stride == kSize && lead(address) == 0;
  }

  // Only the tokens from `needed` on must be there. Those outside the row are zero.
  static LATHE_INLINE Elements load(const char* row, i64 stride, int first, int needed,
                                    int tokens) {
    const char* address = row + first * stride;
    if (first >= 0 && first + C.kRun <= tokens && is_whole(address, stride))
      return Elements::load(address);
    Elements run;
#pragma unroll
    for (int t = needed; t < C.kRun; ++t) {
      if (first + t >= 0 && first + t < tokens)
        load_element<C.shape.dtype>(run.part, t, address + t * stride);
    }
    return run;
  }

  static LATHE_INLINE void store(const Elements& run, char* address, i64 stride, u32 written) {
    if (written == kAll && is_whole(address, stride)) return run.store(address);
#pragma unroll
    for (int t = 0; t < C.kRun; ++t) {
      if ((written >> t & 1) != 0) store_element<C.shape.dtype>(run.part, t, address + t * stride);
    }
  }
};

template <ConvConfig C>
LATHE_INLINE void convolve_runs(const ConvParams& p, u32 block) {
  constexpr int kRun = C.kRun;
  constexpr int kWindow = C.shape.window();
  const Sequences& all = p.sequences;
  const u64 thread = u64{block} * C.threads + ptx::thread_index();
  const u64 group = thread / C.runs(all.tokens);
  const int aligned_first = static_cast<int>(thread - group * C.runs(all.tokens)) * kRun;
  const int row = static_cast<int>(group / C.channel_groups());
  const int first_channel = static_cast<int>(group % C.channel_groups()) * C.vector;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (row >= (all.cu_seqlens.columns != 0 ? 1 : all.count)) return;

  // A group past the last channel repeats that one, and stores nothing.
  const auto channel = [&](int i) { return smaller(first_channel + i, C.shape.channels - 1); };
  const auto out_row = [&](int i) { return p.out.at(row, 0, channel(i)); };
  typename Run<C>::Elements inputs[C.vector][2];
  Filters<C, 1> filters[C.vector];
#pragma unroll
  for (int i = 0; i < C.vector; ++i) {
    const char* x = p.x.at(row, 0, channel(i));
    const int first = aligned_first - Run<C>::lead(out_row(i));
    inputs[i][0] = Run<C>::load(x, p.x.token_stride, first - kRun, kRun - kWindow, all.tokens);
    inputs[i][1] = Run<C>::load(x, p.x.token_stride, first, 0, all.tokens);
    filters[i].load(p, channel(i));
  }
  const TileMasks masks = masks_of<C, 2 * kRun>(all, row, aligned_first - kRun);

#pragma unroll
  for (int i = 0; i < C.vector; ++i) {
    if (first_channel + i >= C.shape.channels) return;
    const int lead = Run<C>::lead(out_row(i));
    const u32 zeroed = masks.zeroed >> (kRun - lead);
    float values[kRun];
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      const float value = filters[i].apply(0, [&](int j) {
        const int at = kRun + t - kWindow + j;
        return inputs[i][at / kRun][at % kRun];
      });
      values[t] = (zeroed >> t & 1) != 0 ? 0 : value;
    }
    Run<C>::store(Run<C>::Elements::round(values),
                  out_row(i) + (aligned_first - lead) * p.out.token_stride, p.out.token_stride,
                  masks.written >> (kRun - lead) & Run<C>::kAll);
  }
}

}  // namespace lathe::conv
