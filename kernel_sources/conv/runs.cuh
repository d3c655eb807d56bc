// In place of tiles, for memory that is [sequences, channels, length]. Neighbouring threads take
// neighbouring runs of tokens. Runs begin where the output's address is aligned, so any length
// moves in whole words, but for a row's two ends.
#pragma once

#include "conv/tiles.cuh"

namespace lathe::conv {

// One run of tokens in each of a thread's channels. Those lie kRun apart, so that their rows share
// an alignment at any stride, and one test serves them all.
template <ConvConfig C>
class Runs {
  static constexpr DType kType = C.shape.dtype;
  static constexpr int kSize = size_of(kType);
  static constexpr int kRun = C.kRun;
  static constexpr int kWindow = C.shape.window();
  using Run = Packed<kType, kRun>;

 public:
  LATHE_INLINE Runs(const ConvParams& p, int row, int channel, int number)
      : p_(p),
        row_(row),
        channel_(channel),
        first_(number * kRun - lead(p.out.at(row, 0, channel))) {}

  LATHE_INLINE void load() {
    const i64 stride = p_.x.token_stride;
    const char* start = p_.x.at(row_, 0, channel_) + first_ * stride;
    if (first_ >= kRun && first_ + kRun <= p_.sequences.tokens && is_whole(start, stride)) {
      each([&](int i) {
        const char* own = start + step(i) * p_.x.head_stride;
        inputs_[i][0] = Run::load(own - kRun * kSize);
        inputs_[i][1] = Run::load(own);
      });
    } else {
#pragma unroll
      for (int t = -kWindow; t < kRun; ++t) {
        if (first_ + t < 0 || first_ + t >= p_.sequences.tokens) continue;
        each([&](int i) {
          load_element<kType>(inputs_[i][t >= 0].part, (t + kRun) % kRun,
                              start + t * stride + step(i) * p_.x.head_stride);
        });
      }
    }
    each([&](int i) { filters_[i].load(p_, channel_ + step(i)); });
  }

  LATHE_INLINE void store() const {
    const TileMasks masks = masks_of<C, kRun>(p_.sequences, row_, first_);
    const i64 stride = p_.out.token_stride;
    char* start = p_.out.at(row_, 0, channel_) + first_ * stride;
    Run results[C.vector];
    each([&](int i) { results[i] = convolve(i); });
    if ((masks.written & ~masks.zeroed) == (1U << kRun) - 1 && is_whole(start, stride))
      return each([&](int i) { results[i].store(start + step(i) * p_.out.head_stride); });
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      if ((masks.written >> t & 1) == 0) continue;
      each([&](int i) {
        const Run result = (masks.zeroed >> t & 1) != 0 ? Run{} : results[i];
        store_element<kType>(result.part, t, start + t * stride + step(i) * p_.out.head_stride);
      });
    }
  }

 private:
  template <class Work>
  LATHE_INLINE static void each(const Work& work) {
#pragma unroll
    for (int i = 0; i < C.vector; ++i) work(i);
  }

  // How many tokens an address lies past an aligned one.
  LATHE_INLINE static int lead(const char* address) {
    return static_cast<int>(reinterpret_cast<u64>(address) % kWordBytes) / kSize;
  }

  LATHE_INLINE static bool is_whole(const char* address, i64 stride) {
    return stride == kSize && lead(address) == 0;
  }

  // From the thread's first channel to its i-th. Past the last one, it does its first again.
  LATHE_INLINE int step(int i) const {
    const bool exists =
        C.shape.channels % (C.vector * kRun) == 0 || channel_ + i * kRun < C.shape.channels;
    return exists ? i * kRun : 0;
  }

  LATHE_INLINE Run convolve(int i) const {
    float values[kRun];
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      values[t] = filters_[i].apply(0, [&](int j) {
        const int at = kRun + t - kWindow + j;
        return inputs_[i][at / kRun][at % kRun];
      });
    }
    return Run::round(values);
  }

  const ConvParams& p_;
  int row_;
  int channel_;
  int first_;                // token
  Run inputs_[C.vector][2];  // the run before, and its own
  Filters<C, 1> filters_[C.vector];
};

// A thread's row and first channel.
template <ConvConfig C>
struct ChannelGroup {
  LATHE_INLINE explicit ChannelGroup(u64 number)
      : row(static_cast<int>(number / C.channel_groups())) {
    const int in_row = static_cast<int>(number % C.channel_groups());
    channel = in_row / C.kRun * C.kRun * C.vector + in_row % C.kRun;
  }

  LATHE_INLINE bool exists(const Sequences& all) const {
    return row < (all.cu_seqlens.columns != 0 ? 1 : all.count) && channel < C.shape.channels;
  }

  int row;
  int channel;
};

// Asks L2 for a warp's runs, from this one on, in a group that comes later.
template <ConvConfig C>
LATHE_INLINE void prefetch_runs(const ConvParams& p, u64 group, int run) {
  constexpr int kSize = size_of(C.shape.dtype);
  const int tokens = p.sequences.tokens;
  const ChannelGroup<C> later(group +
                              ceil_div<u32>((C.prefetch << 20) / (C.vector * kSize), tokens));
  if (!later.exists(p.sequences) || p.x.token_stride != kSize) return;
  const int first = run * C.kRun;
  const int count = larger(smaller(tokens - first, kWarpSize * C.kRun), 0);
#pragma unroll 1
  for (int i = 0; i < C.vector && later.channel + i * C.kRun < C.shape.channels; ++i)
    prefetch_within(p.x.at(later.row, first, later.channel + i * C.kRun), count * kSize);
}

template <ConvConfig C>
LATHE_INLINE void convolve_runs(const ConvParams& p, u32 block) {
  const u64 thread = u64{block} * C.threads + ptx::thread_index();
  const u64 number = thread / C.runs(p.sequences.tokens);
  const int run = static_cast<int>(thread - number * C.runs(p.sequences.tokens));
  const ChannelGroup<C> group(number);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (!group.exists(p.sequences)) return;
  Runs<C> runs(p, group.row, group.channel, run);
  runs.load();
  if (C.prefetch > 0 && run % kWarpSize == 0) prefetch_runs<C>(p, number, run);
  runs.store();
}

}  // namespace lathe::conv
