// The start of each sequence: the tokens that reach into the old window, and all work on states. A
// thread reads its channels' window before it writes it, so nothing races.
#pragma once

#include "common/sequences.cuh"
#include "conv/filters.cuh"

namespace lathe::conv {

// One channel at a sequence's start.
template <ConvConfig C>
class Channel {
  static constexpr ConvShape kShape = C.shape;
  static constexpr int kWindow = kShape.window();
  using Element = Packed<kShape.dtype, 1>;
  using Stored = Packed<kShape.state, 1>;

 public:
  LATHE_INLINE void choose(int channel) { channel_ = channel; }
  LATHE_INLINE void load_filter(const ConvParams& p) { filter_.load(p, channel_); }

  // Loading and taking are two steps, so that other work fits between them.
  LATHE_INLINE void load_window(const StateView& states, int slot, int column,
                                bool is_wanted = true) {
    const char* address = place(states, slot, column);
#pragma unroll
    for (int j = 0; j < kWindow; ++j, address += states.column_stride)
      stored_[j] = Stored::load(address, slot == kNoSlot || !is_wanted ? 0 : count());
  }

  LATHE_INLINE void take_window() {
#pragma unroll
    for (int j = 0; j < kWindow; ++j) inputs_[j] = stored_[j][0];
  }

  LATHE_INLINE void store_window(const StateView& states, int slot) const {
    char* address = place(states, slot, 0);
#pragma unroll
    for (int j = 0; j < kWindow; ++j, address += states.column_stride)
      Stored::round(inputs_ + j).store(address, count());
  }

  LATHE_INLINE void load_input(const TokenView& x, u32 sequence, u32 token) {
    newest_ = Element::load(x.at(sequence, token) + channel_offset<C>(x, channel_), count());
  }

  LATHE_INLINE float output() const {
    return filter_.apply(0, [&](int j) { return input(j); });
  }

  LATHE_INLINE void store_output(const TokenView& out, u32 sequence, u32 token,
                                 bool padding) const {
    const float value = output();
    const float result = padding ? 0 : value;
    Element::round(&result).store(out.at(sequence, token) + channel_offset<C>(out, channel_),
                                  count());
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
  LATHE_INLINE char* place(const StateView& states, u32 slot, u32 column) const {
    return states.data + slot * states.slot_stride + column * states.column_stride +
           static_cast<u32>(channel_) * states.channel_stride;
  }

  int channel_;
  Filters<C, 1> filter_;
  Stored stored_[kWindow];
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
    channels[i].choose(static_cast<int>(run * C.threads + ptx::thread_index()));
    channels[i].load_filter(p);
  }
  const SlotIndices indices(all, n);
  const Span sequence = span_of(all, n);
  const auto load_inputs = [&](int t) {
    each([&](Channel<C>& c) { c.load_input(p.x, n, sequence.first + t); });
  };
  if (sequence.length > 0) load_inputs(0);
  const Slots slots = indices.resolve(all);
  each([&](Channel<C>& c) { c.load_window(all.source, slots.source, p.rolls * slots.draft); });
  each([](Channel<C>& c) { c.take_window(); });

  const int own = all.per_token != 0 ? sequence.length : smaller(sequence.length, kWindow);
#pragma unroll 1
  for (int t = 0; t < own; ++t) {
    if (t > 0) load_inputs(t);
    each([&](Channel<C>& c) {
      c.store_output(p.out, n, sequence.first + t, slots.padding);
      c.advance();
    });
    const int slot = all.per_token != 0 && !slots.padding ? slot_after(all, n, t) : kNoSlot;
    if (slot != kNoSlot) {
      const StateView drafts = all.destination.moved_by(t * all.draft_stride);
      each([&](Channel<C>& c) { c.store_window(drafts, slot); });
    }
  }
  const auto load_window_before = [&](int token) {
#pragma unroll
    for (int j = 0; j < kWindow; ++j) {
      load_inputs(token - kWindow + j);
      each([&](Channel<C>& c) { c.advance(); });
    }
  };
  const bool is_long = sequence.length >= kCheckpointGrain && is_prompt(p.prompts, n, sequence);
  const int offset = is_long && !slots.padding ? checkpoint_offset(p.checkpoints, n) : 0;
  if (offset > 0 && offset <= sequence.length) {
    const int slot = checkpoint_after(p.checkpoints, all, n, offset);
    if (slot != kNoSlot) {
      load_window_before(offset);
      each([&](Channel<C>& c) { c.store_window(p.checkpoints.states, slot); });
    }
  }
  if (slots.destination == kNoSlot || !is_prompt(p.prompts, n, sequence)) return;
  if (sequence.length > own) load_window_before(sequence.length);
  each([&](Channel<C>& c) { c.store_window(all.destination, slots.destination); });
}

}  // namespace lathe::conv
