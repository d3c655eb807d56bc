// The convolution of one block's channels: all of its key head's q and k, and its own rows of v.
#pragma once

#include "conv/start.cuh"
#include "delta/layer/place.cuh"

namespace lathe::delta {

template <LayerConfig C>
class LayerWindows {
  static constexpr RuleShape kShape = C.rule.shape;
  static constexpr int kShared = 2 * kShape.key_dim;
  static constexpr int kColumns = kShared + C.rule.block_rows();
  static constexpr int kItems = ceil_div(kColumns, C.rule.threads);
  using Channel = conv::Channel<C.convolution()>;

 public:
  // The convolved row of one of a round's tokens, in shared memory.
  LATHE_INLINE static u16* row(int token) {
    return reinterpret_cast<u16*>(ptx::shared_memory() + C.rows_at()) + token * C.row_elements();
  }

  // These loads need no index, so they go first.
  LATHE_INLINE LayerWindows(const conv::ConvParams& p, u32 key_head,
                            const DecodeBlock<C.rule>& block, Span span)
      : p_(p), block_(block), span_(span) {
    each(true, [&](int i, int column) {
      const int of_keys = column / kShape.key_dim * C.key_channels() +
                          static_cast<int>(key_head) * kShape.key_dim + column % kShape.key_dim;
      const int of_values = 2 * C.key_channels() + column - kShared +
                            static_cast<int>(block.head * kShape.value_dim + block.first_row);
      first_[i].start(p, column < kShared ? of_keys : of_values);
      if (span.length > 0) first_[i].load_input(p.x, block.sequence, span.first);
    });
  }

  LATHE_INLINE void load(const Slots& slots) {
    each(true, [&](int i, int /*column*/) {
      first_[i].load_window(p_.sequences.source, slots.source, p_.rolls * slots.draft);
      current_[i] = first_[i];
    });
  }

  LATHE_INLINE void convolve(Round round, bool padding) {
#pragma unroll 1
    for (int t = 0; t < round.count; ++t) {
      each(true, [&](int i, int /*column*/) { load_input(current_[i], round.first + t); });
      each(true, [&](int i, int column) {
        const float value = padding ? 0 : current_[i].output();
        row(t)[column] = static_cast<u16>(Packed<kShape.dtype, 1>::round(&value).part[0]);
        current_[i].advance();
      });
    }
  }

  // It goes over the tokens again, since the shared windows may not move before all have read them.
  LATHE_INLINE void store(const Slots& slots, bool with_shared) {
    const Sequences& all = p_.sequences;
    if (slots.padding) return;
#pragma unroll 1
    for (int t = 0; t < span_.length; ++t) {
      const int slot = all.per_token != 0 ? slot_after(all, block_.sequence, t) : kNoSlot;
      each(with_shared, [&](int i, int /*column*/) { load_input(first_[i], t); });
      each(with_shared, [&](int i, int /*column*/) {
        first_[i].advance();
        if (slot != kNoSlot)
          first_[i].store_window(all.destination.moved_by(t * all.draft_stride), slot);
      });
    }
    if (slots.destination == kNoSlot) return;
    each(with_shared, [&](int i, int /*column*/) {
      first_[i].store_window(all.destination, slots.destination);
    });
  }

 private:
  template <class Work>
  LATHE_INLINE void each(bool with_shared, const Work& work) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int column = i * C.rule.threads + static_cast<int>(ptx::thread_index());
      if (column < kShared ? with_shared : column < kColumns && block_.has_row(column - kShared))
        work(i, column);
    }
  }

  LATHE_INLINE void load_input(Channel& channel, int token) const {
    if (token > 0) channel.load_input(p_.x, block_.sequence, span_.first + token);
  }

  const conv::ConvParams& p_;
  DecodeBlock<C.rule> block_;
  Span span_;
  Channel first_[kItems];  // as at the sequence's start
  Channel current_[kItems];
};

}  // namespace lathe::delta
