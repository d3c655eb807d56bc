// Tiles of tokens, whichever sequences those belong to. Neighbouring threads take neighbouring
// channels.
#pragma once

#include "common/sequences.cuh"
#include "conv/filters.cuh"

namespace lathe::conv {

// A bit for each token of a tile.
struct TileMasks {
  u32 written = 0;
  u32 zeroed = 0;
};

template <ConvConfig C, int kTokens = C.tile>
LATHE_INLINE TileMasks masks_of(const Sequences& all, int row, int first) {
  const bool packed = all.cu_seqlens.columns != 0;
  int n = last_that(row, packed ? all.count : 0,
                    [&](int middle) { return start_of(all, middle) <= first; });
  const auto below = [&](int token) {
    return static_cast<u32>((u64{1} << smaller(larger(token - first, 0), kTokens)) - 1);
  };
  TileMasks masks;
  while (true) {
    const SlotIndices indices(all, n);
    const Span sequence = span_of(all, n);
    const int end = sequence.first + sequence.length;
    const u32 bits = below(end) & ~below(sequence.first + C.shape.window());
    masks.written |= bits;
    masks.zeroed |= indices.resolve(all).padding ? bits : 0;
    if (!packed || ++n == all.count || end >= first + kTokens) return masks;
  }
}

template <ConvConfig C>
LATHE_INLINE void prefetch_tile(const ConvParams& p, int row, int first, int part) {
  const int end = smaller(first + C.tile, p.sequences.tokens);
#pragma unroll 1
  for (int token = first + part; token < end; token += C.blocks_per_tile()) {
    ptx::prefetch_to_l2(p.x.at(row, token), C.shape.channels * size_of(C.shape.dtype));
  }
}

template <ConvConfig C>
LATHE_INLINE void convolve_tile(const ConvParams& p, u32 block) {
  constexpr ConvShape kShape = C.shape;
  constexpr int kWindow = kShape.window();
  constexpr int kTileBytes = C.tile * kShape.channels * size_of(kShape.dtype);
  constexpr int kAhead = C.aligned * ceil_div(C.prefetch << 20, kTileBytes) * C.tile;
  using Vector = Packed<kShape.dtype, C.vector, C.aligned != 0>;
  const Sequences& all = p.sequences;
  const u32 tiles = ceil_div<u32>(all.tokens, C.tile);
  const int part = static_cast<int>(block % C.blocks_per_tile());
  const int row = static_cast<int>(block / C.blocks_per_tile() / tiles);
  const int first = static_cast<int>(block / C.blocks_per_tile() % tiles * C.tile);
  if (kAhead > 0 && ptx::thread_index() == 0) {
    if (first < kAhead) prefetch_tile<C>(p, row, first, part);
    prefetch_tile<C>(p, row, first + kAhead, part);
  }
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  const int channel = (part * C.threads + static_cast<int>(ptx::thread_index())) * C.vector;
  const int count = kShape.channels - channel;
  if (count <= 0) return;
  Vector inputs[kWindow + C.tile];
  const char* x = p.x.at(row, first) - kWindow * p.x.token_stride + channel * size_of(kShape.dtype);
#pragma unroll
  for (int t = -kWindow; t < C.tile; ++t) {
    const bool exists = t < 0 ? first + t >= 0 : first + t < all.tokens;
    inputs[kWindow + t] = Vector::load(x, exists ? count : 0);
    x += p.x.token_stride;
  }
  Filters<C, C.vector> filters;
  filters.load(p, channel);
  const TileMasks masks = masks_of<C>(all, row, first);

  char* out = p.out.at(row, first) + channel * size_of(kShape.dtype);
#pragma unroll
  for (int t = 0; t < C.tile; ++t) {
    float values[C.vector];
#pragma unroll
    for (int i = 0; i < C.vector; ++i) {
      values[i] = filters.apply(i, [&](int j) { return inputs[t + j][i]; });
    }
    Vector result = Vector::round(values);
    for (u32& bits : result.part) bits &= (masks.zeroed >> t & 1) - 1;
    result.store(out, (masks.written >> t & 1) != 0 ? count : 0);
    out += p.out.token_stride;
  }
}

}  // namespace lathe::conv
