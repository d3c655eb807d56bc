// The causal depthwise convolution:
//
//   out[t, c] = act(bias[c] + sum_j weight[c, j] x[t - (width - 1) + j, c])
//
// The first blocks take the start of each sequence: the tokens that reach into the old window, and
// all work on states. A thread reads its channels' window before it writes it, so nothing races.
// The other blocks take tiles of tokens, whichever sequences those belong to, and need only x.
// Both add in the same order, so a token's bits do not depend on which of them takes it.
#pragma once

#include "common/packed.cuh"
#include "common/sequences.cuh"
#include "conv/conv.h"

namespace lathe::conv {

// The filters of N neighbouring channels.
template <ConvConfig C, int N>
class Filters {
  static constexpr ConvShape kShape = C.shape;
  // NVRTC 12.4 to 12.6 reject a conditional between an enumerator and a template argument's member.
  static constexpr DType kGivenBias = kShape.bias;
  static constexpr DType kBias = kGivenBias == DType::none ? DType::f32 : kGivenBias;

 public:
  LATHE_INLINE void load(const ConvParams& p, int channel) {
    const int count = kShape.channels - channel;
    weights_ = weights_.load(p.weight + channel * (kShape.width * size_of(kShape.weight)),
                             count * kShape.width);
    if (kShape.bias != DType::none) bias_ = bias_.load(p.bias + channel * size_of(kBias), count);
  }

  // input(j) is the j-th oldest input of channel i.
  template <class Input>
  LATHE_INLINE float apply(int i, const Input& input) const {
    float sum = bias_[i];
#pragma unroll
    for (int j = 0; j < kShape.width; ++j) {
      sum = ptx::fma(weights_[i * kShape.width + j], input(j), sum);
    }
    return kShape.silu != 0 ? sum * sigmoid(sum) : sum;
  }

 private:
  Packed<kShape.weight, N * kShape.width, C.aligned != 0> weights_;
  Packed<kBias, N, C.aligned != 0> bias_;
};

// One channel at a sequence's start.
template <ConvConfig C>
class Channel {
  static constexpr ConvShape kShape = C.shape;
  static constexpr int kWindow = kShape.window();
  using Element = Packed<kShape.dtype, 1>;
  using Stored = Packed<kShape.state, 1>;

 public:
  LATHE_INLINE void start(const ConvParams& p, int channel) {
    channel_ = channel;
    filter_.load(p, channel);
  }

  LATHE_INLINE void load_window(const StateView& states, int slot, int column) {
#pragma unroll
    for (int j = 0; j < kWindow; ++j) {
      inputs_[j] = Stored::load(place(states, slot, column + j), slot == kNoSlot ? 0 : count())[0];
    }
  }

  LATHE_INLINE void store_window(const StateView& states, int slot, int column) const {
#pragma unroll
    for (int j = 0; j < kWindow; ++j) {
      Stored::round(inputs_ + j).store(place(states, slot, column + j), count());
    }
  }

  LATHE_INLINE void load_input(const char* row) {
    newest_ = Element::load(row + channel_ * size_of(kShape.dtype), count());
  }

  LATHE_INLINE void store_output(char* row, bool padding) const {
    const float value = filter_.apply(0, [&](int j) { return input(j); });
    const float result = padding ? 0 : value;
    Element::round(&result).store(row + channel_ * size_of(kShape.dtype), count());
  }

  LATHE_INLINE void advance() {
#pragma unroll
    for (int j = 0; j < kWindow; ++j) inputs_[j] = input(j + 1);
  }

 private:
  LATHE_INLINE int count() const {
    return kShape.channels % (C.threads * C.items) == 0 ? 1 : kShape.channels - channel_;
  }
  LATHE_INLINE float input(int j) const { return j < kWindow ? inputs_[j] : newest_[0]; }
  LATHE_INLINE char* place(const StateView& states, int slot, int column) const {
    return states.data + slot * states.slot_stride + column * states.column_stride +
           channel_ * states.channel_stride;
  }

  int channel_;
  Filters<C, 1> filter_;
  float inputs_[kWindow];
  Element newest_;
};

template <ConvConfig C>
LATHE_INLINE void convolve_start(const ConvParams& p, u32 block) {
  constexpr int kWindow = C.shape.window();
  const Sequences& all = p.sequences;
  const int n = static_cast<int>(block / C.blocks_per_start());
  Channel<C> channels[C.items];
  const auto each = [&](const auto& work) {
#pragma unroll
    for (int i = 0; i < C.items; ++i) work(channels[i]);
  };
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  // A warp's channels are neighbours, so that any layout of the windows coalesces.
#pragma unroll
  for (int i = 0; i < C.items; ++i) {
    const u32 run = block % C.blocks_per_start() * C.items + i;
    channels[i].start(p, static_cast<int>(run * C.threads + ptx::thread_index()));
  }
  const SlotIndices indices(all, n);
  const Span sequence = span_of(all, n);
  const auto load_inputs = [&](int t) {
    each([&](Channel<C>& c) { c.load_input(p.x.at(n, sequence.first + t)); });
  };
  if (sequence.length > 0) load_inputs(0);
  const Slots slots = indices.resolve(all);
  each([&](Channel<C>& c) { c.load_window(all.source, slots.source, p.rolls * slots.draft); });

  const int own = all.per_token != 0 ? sequence.length : smaller(sequence.length, kWindow);
#pragma unroll 1
  for (int t = 0; t < own; ++t) {
    if (t > 0) load_inputs(t);
    each([&](Channel<C>& c) {
      c.store_output(p.out.at(n, sequence.first + t), slots.padding);
      c.advance();
    });
    const int slot = all.per_token != 0 && !slots.padding ? slot_after(all, n, t) : kNoSlot;
    if (slot != kNoSlot) {
      each([&](Channel<C>& c) { c.store_window(all.destination, slot, p.rolls * t); });
    }
  }
  if (slots.destination == kNoSlot) return;
  if (sequence.length > own) {
#pragma unroll
    for (int j = 0; j < kWindow; ++j) {
      load_inputs(sequence.length - kWindow + j);
      each([&](Channel<C>& c) { c.advance(); });
    }
  }
  each([&](Channel<C>& c) { c.store_window(all.destination, slots.destination, 0); });
}

// A bit for each token of a tile.
struct TileMasks {
  u32 written = 0;
  u32 zeroed = 0;
};

template <ConvConfig C>
LATHE_INLINE TileMasks masks_of(const Sequences& all, int row, int first) {
  const bool packed = all.cu_seqlens.columns != 0;
  int n = last_that(row, packed ? all.count : 0,
                    [&](int middle) { return start_of(all, middle) <= first; });
  const auto below = [&](int token) {
    return static_cast<u32>((u64{1} << smaller(larger(token - first, 0), C.tile)) - 1);
  };
  TileMasks masks;
  while (true) {
    const SlotIndices indices(all, n);
    const Span sequence = span_of(all, n);
    const int end = sequence.first + sequence.length;
    const u32 bits = below(end) & ~below(sequence.first + C.shape.window());
    masks.written |= bits;
    masks.zeroed |= indices.resolve(all).padding ? bits : 0;
    if (!packed || ++n == all.count || end >= first + C.tile) return masks;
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

template <ConvConfig C>
LATHE_INLINE void convolve(const ConvParams& p) {
  const u32 start_blocks = p.sequences.count * C.blocks_per_start();
  if (ptx::block_index() < start_blocks) {
    convolve_start<C>(p, ptx::block_index());
  } else {
    convolve_tile<C>(p, ptx::block_index() - start_blocks);
  }
}

}  // namespace lathe::conv
