// The convolution of one block's channels: all of its key head's q and k, and its own rows of v.
#pragma once

#include "conv/start.cuh"
#include "delta/layer/place.cuh"

namespace lathe::delta {

// One walk over some of a sequence's tokens. Each walk reads the old windows again, so that they
// take no registers from the state in between.
template <LayerConfig C>
class LayerWindows {
  static constexpr RuleShape kShape = C.rule.shape;
  static constexpr int kShared = 2 * kShape.key_dim;
  // The last warp prefetches before the others' walks, and normalises after them.
  static constexpr int kThreads = larger(C.rule.threads - kWarpSize, kWarpSize);
  static constexpr int kItems = ceil_div(kShared + C.rule.block_rows(), kThreads);
  using Channel = conv::Channel<C.convolution()>;

 public:
  // The convolved row of one of a round's tokens, in shared memory.
  LATHE_INLINE static u16* row(int token) {
    return reinterpret_cast<u16*>(ptx::shared_memory() + C.rows_at()) + token * C.row_elements();
  }

  LATHE_INLINE static bool takes_part() { return ptx::thread_index() < kThreads; }

  // A thread with a column too few takes another's again, so that its loads need no branch.
  LATHE_INLINE LayerWindows(const conv::ConvParams& p, u32 key_head,
                            const DecodeBlock<C.rule>& block, Span span, const Slots& slots,
                            bool with_shared)
      : p_(p), block_(block), span_(span), slots_(slots), with_shared_(with_shared) {
    each([&](Channel& channel, int wanted) {
      const int column = exists(wanted) ? wanted : kShared;
      const int of_keys = column / kShape.key_dim * C.key_channels() +
                          static_cast<int>(key_head) * kShape.key_dim + column % kShape.key_dim;
      const int of_values = 2 * C.key_channels() + column - kShared +
                            static_cast<int>(block.head * kShape.value_dim + block.first_row);
      channel.choose(column < kShared ? of_keys : of_values);
    });
  }

  LATHE_INLINE void load_filters() {
    each([&](Channel& channel, int /*column*/) { channel.load_filter(p_); });
  }

  // The walk begins with this token.
  LATHE_INLINE void load(int token) {
    first_ = token;
    each([&](Channel& channel, int column) {
      channel.load_window(p_.sequences.source, slots_.source, p_.rolls * slots_.draft,
                          owns(column));
    });
    if (token < span_.length) load_inputs(token);
  }

  LATHE_INLINE void convolve(Round round) {
    walk(round.first + round.count, [&](int token) {
      each([&](Channel& channel, int column) {
        const float value = slots_.padding ? 0 : channel.output();
        if (token >= round.first && exists(column)) {
          row(token - round.first)[column] =
              static_cast<u16>(Packed<kShape.dtype, 1>::round(&value).part[0]);
        }
        channel.advance();
      });
    });
  }

  LATHE_INLINE void store() {
    const Sequences& all = p_.sequences;
    const auto store_to = [&](const StateView& states, int slot) {
      if (slot == kNoSlot) return;
      each([&](Channel& channel, int column) {
        if (owns(column)) channel.store_window(states, slot);
      });
    };
    if (slots_.padding) return;
    walk(span_.length, [&](int token) {
      each([](Channel& channel, int /*column*/) { channel.advance(); });
      if (all.per_token != 0) [[unlikely]] {
        store_to(all.destination.moved_by(token * all.draft_stride),
                 slot_after(all, block_.sequence, token));
      }
    });
    store_to(all.destination, slots_.destination);
  }

 private:
  template <class Work>
  LATHE_INLINE void each(const Work& work) {
#pragma unroll
    for (int i = 0; i < kItems; ++i)
      work(channels_[i], i * kThreads + static_cast<int>(ptx::thread_index()));
  }

  template <class Work>
  LATHE_INLINE void walk(int end, const Work& work) {
    each([](Channel& channel, int /*column*/) { channel.take_window(); });
#pragma unroll 1
    for (int token = first_; token < end; ++token) {
      work(token);
      if (token + 1 >= end) break;
      load_inputs(token + 1);
    }
  }

  LATHE_INLINE bool exists(int column) const {
    return column < kShared ||
           (column < kShared + C.rule.block_rows() && block_.has_row(column - kShared));
  }

  LATHE_INLINE bool owns(int column) const {
    return exists(column) && (with_shared_ || column >= kShared);
  }

  LATHE_INLINE void load_inputs(int token) {
    each([&](Channel& channel, int /*column*/) {
      channel.load_input(p_.x, block_.sequence, span_.first + token);
    });
  }

  const conv::ConvParams& p_;
  DecodeBlock<C.rule> block_;
  Span span_;
  Slots slots_;
  bool with_shared_;
  int first_ = 0;
  Channel channels_[kItems];
};

}  // namespace lathe::delta
