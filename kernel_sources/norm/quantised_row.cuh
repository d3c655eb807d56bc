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

  // A group lies in neighbouring lanes, and wholly inside the row or outside it.
  LATHE_INLINE void store(const Place<L>& at, const RowSlice<L>& y, u32 largest) const {
#pragma unroll
    for (int i = 0; i < L.items; ++i) {
      if constexpr (Q.group != 0)
        largest = largest_over_lanes<Q.group_lanes()>(largest_size_in<L.dtype>(y.word(i)));
      if (at.holds_whole(i))
        quantiser_.store(y.word(i), largest, token_, first_column_ + at.column(i));
    }
  }

 private:
  Quantiser<Q, L.dtype> quantiser_;
  RowReducer<L>& reducer_;
  u32 token_;
  u32 first_column_;
};

}  // namespace lathe::norm
