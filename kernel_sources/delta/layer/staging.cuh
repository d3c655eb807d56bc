// How a round of tokens gets from the packed rows to shared memory, ready for the state.
#pragma once

#include "delta/layer/windows.cuh"

namespace lathe::delta {

// In steps, so that the caller can put its own loads between them.
template <LayerConfig C>
class Staging {
  static constexpr DecodeConfig R = C.rule;
  // Until the state has been asked for. Records leave no registers for that.
  static constexpr bool kGatesWait = C.early == 0 && !R.replays();

 public:
  LATHE_INLINE static StagedToken<R>& token(int number) {
    return reinterpret_cast<StagedToken<R>*>(ptx::shared_memory())[number];
  }

  LATHE_INLINE Staging(const LayerParams& p, u32 key_head, const DecodeBlock<R>& block, Span span,
                       Round round, const Slots& window_slots)
      : p_(p.decode.rule),
        block_(block),
        round_(round),
        span_(span),
        windows_(p.convolution, key_head, block, span, window_slots, true) {
    if (!windows_.takes_part()) return;
    windows_.load_filters();
    // A later round fills its windows from the tokens before it.
    windows_.load(larger(round.first - (C.options.width - 1), 0));
  }

  LATHE_INLINE void convolve() {
    if (gated() < round_.count) {
      gates_.start(p_, block_, span_, round_.first + gated());
      if constexpr (!kGatesWait) gates_.finish(p_, token(gated()));
    }
    if (windows_.takes_part()) windows_.convolve(round_);
  }

  // All threads call it, and a barrier must follow.
  LATHE_INLINE void normalise() const {
    ptx::sync_block();
    if (kGatesWait && gated() < round_.count) gates_.finish(p_, token(gated()));
    if (warp() >= round_.count) return;
    VectorFetch<R> vectors;
    vectors.take_row(windows_.row(warp()), block_);
    vectors.finish(p_, token(warp()));
  }

 private:
  LATHE_INLINE static int warp() { return static_cast<int>(ptx::thread_index() / kWarpSize); }
  // The token whose gates the warp takes. The last warp has no columns, so they begin there.
  LATHE_INLINE static int gated() { return R.warps() - 1 - warp(); }

  const RuleParams& p_;
  DecodeBlock<R> block_;
  Round round_;
  Span span_;
  LayerWindows<C> windows_;
  GateFetch<R> gates_;
};

}  // namespace lathe::delta
