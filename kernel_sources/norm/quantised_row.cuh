// Where a norm's row goes among the codes, and which threads share each of its scales.
#pragma once

#include "common/quantiser.cuh"
#include "common/row_reducer.cuh"
#include "common/row_slice.cuh"
#include "norm/forward.h"

namespace lathe::norm {

template <ForwardConfig C>
class QuantisedRow {
  static constexpr RowLayout L = C.layout;
  static constexpr QuantConfig Q = C.options.quant;

 public:
  // With nothing to quantise, it does nothing.
  LATHE_INLINE QuantisedRow(const ForwardParams& p, u32 row, RowReducer<L>& reducer)
      : quantiser_(p.quant),
        reducer_(reducer),
        token_(p.token_rows == 1 ? row : row / p.token_rows),
        first_column_((row - token_ * p.token_rows) * L.hidden) {
    quantiser_.write_padding(L.block_threads());
  }

  LATHE_INLINE static u32 largest_in(const Place<L>& at, const RowSlice<L>& y) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < L.items; ++i) {
      if (at.holds_whole(i)) largest = larger(largest, largest_size_in<L.dtype>(y.word(i)));
    }
    return largest;
  }

  LATHE_INLINE u32 largest_of_token(u32 own, const Place<L>& at) {
    if constexpr (C.options.joined != 0) {
      constexpr RowLayout kBlock = C.whole_block();
      return RowReducer<kBlock, L.reducer_bytes()>().largest(own, Place<kBlock>::of_this_thread());
    } else {
      return reducer_.largest(own, at);
    }
  }

  LATHE_INLINE void store(const Place<L>& at, const RowSlice<L>& y, u32 largest) const {
    if constexpr (C.row_is_group()) {
      largest = largest_over_lanes<L.team()>(largest_in(at, y));
    } else if constexpr (Q.group != 0) {
      return store_groups(at, y);
    }
    u32 scale = 0;
#pragma unroll
    for (int i = 0; i < L.items; ++i) {
      if (at.holds_whole(i))
        scale = quantiser_.store_codes(y.word(i), largest, token_, column(at, i));
    }
    const bool has_first_column =
        C.row_is_group() ? at.column(0) == 0 : Q.is_per_token() && column(at, 0) == 0;
    if (at.live && has_first_column) quantiser_.store_scale(scale, token_, first_column_);
  }

 private:
  LATHE_INLINE u32 column(const Place<L>& at, int item) const {
    return first_column_ + at.column(item);
  }

  // A group lies in neighbouring lanes, and wholly inside the row or outside it. Each of those
  // lanes keeps the scale of another item, so that one store serves several.
  LATHE_INLINE void store_groups(const Place<L>& at, const RowSlice<L>& y) const {
    constexpr int kLanes = larger(Q.group_lanes(), 1);
    const int lane = static_cast<int>(ptx::thread_index() % kLanes);
    u32 kept = 0;
#pragma unroll
    for (int i = 0; i < L.items; ++i) {
      const u32 largest = largest_over_lanes<kLanes>(largest_size_in<L.dtype>(y.word(i)));
      if (at.holds_whole(i)) {
        const u32 scale = quantiser_.store_codes(y.word(i), largest, token_, column(at, i));
        kept = lane == i % kLanes ? scale : kept;
      }
      if (i % kLanes != kLanes - 1 && i != L.items - 1) continue;
      const int item = smaller(i / kLanes * kLanes + lane, L.items - 1);
      if (lane <= i % kLanes && at.holds_whole(item))
        quantiser_.store_scale(kept, token_, column(at, item));
    }
  }

  Quantiser<Q, L.dtype> quantiser_;
  RowReducer<L>& reducer_;
  u32 token_;
  u32 first_column_;
};

}  // namespace lathe::norm
