// RMSNorm and LayerNorm, forward:
//
//   s = R(x + residual)    u = (s - mean) * rsqrt(variance + eps)    y = R((u * w + b) * gate)
//
// Each thread keeps its slice of the row (row_layout.h) in registers from the one read to the one
// write. Only a row of several tiles is read again, once for each pass over it. The barriers are
// those of RowReducer: one round for RMSNorm, two for LayerNorm, and one for a token's scale.
#pragma once

#include "common/row_reducer.cuh"
#include "common/row_slice.cuh"
#include "norm/forward.h"
#include "norm/quantised_row.cuh"

namespace lathe::norm {

template <ForwardConfig C>
struct Forward {
  static constexpr RowLayout L = C.layout;
  static constexpr ForwardOptions O = C.options;
  static constexpr int kVector = L.vector();
  static constexpr int kTiles = L.tiles();
  static constexpr bool kGated = O.gate != Gate::none;
  static constexpr bool kWeighted = O.weight != DType::none;
  static constexpr bool kBiased = O.bias != DType::none;
  using T = Real<L.dtype>;
  using At = Place<L>;

  struct Scaling {
    T pivot;
    T rstd;
    T offset;

    LATHE_INLINE T unit(T x) const {
      return O.centred ? ptx::fma(x - pivot, rstd, offset) : x * rstd;
    }
  };

  const ForwardParams& p;
  RowIndex index;
  RowSlice<L, O.sum> row;
  RowSlice<L> gate;
  ParameterSlice<L, O.weight> weight;
  ParameterSlice<L, O.bias> bias;

  LATHE_INLINE char* address(const RowView& view) const { return row_address(view, index); }

  LATHE_INLINE void prefetch(const At& at, RowIndex wanted) const {
    at.prefetch(row_address(p.x, wanted));
    if constexpr (O.residual) at.template prefetch<O.sum>(row_address(p.residual, wanted));
    if constexpr (kGated) at.prefetch(row_address(p.gate, wanted));
  }

  // While the kernel before drains, the first blocks ask for their own rows and the parameters.
  // Later ones find that another block has asked for theirs, so that a load waits for L2 alone.
  LATHE_INLINE void prefetch_ahead(const At& at, u32 number) const {
    if (!at.live || !at.prefetches()) return;
    if (index.batch == 0 && index.token < p.tokens_ahead) prefetch(at, index);
    if (index.batch == 0 && index.token == 0) {
      if constexpr (kWeighted) at.template prefetch<O.weight>(address(p.weight));
      if constexpr (kBiased) at.template prefetch<O.bias>(address(p.bias));
    }
    const u32 rows_ahead = p.tokens_ahead * p.axes.heads;
    if (rows_ahead < p.rows - number) {
      prefetch(at, L.batched ? split_row<L>(number + rows_ahead, p.axes)
                             : RowIndex{index.token + p.tokens_ahead, index.head});
    }
  }

  LATHE_INLINE void load_parameters(const At& at, int item) {
    if constexpr (kWeighted) weight.load_item(address(p.weight), at, item);
    if constexpr (kBiased) bias.load_item(address(p.bias), at, item);
  }

  struct Addends {
    RowSlice<L> x;
    RowSlice<L, O.sum> residual;
  };

  // Loading and adding are two steps, so that other work fits between them.
  LATHE_INLINE Addends load(const At& at, bool last) {
    Addends addends;
    if constexpr (O.residual) {
      addends.x.load(address(p.x), at);
      addends.residual.load(address(p.residual), at);
    } else {
      row.load(address(p.x), at);
    }
    if constexpr (kGated) gate.load(address(p.gate), at);
    if (C.early && last) {
      if constexpr (kWeighted) weight.load(address(p.weight), at);
      if constexpr (kBiased) bias.load(address(p.bias), at);
    }
    return addends;
  }

  // The sum goes out only with the last read, since it may overwrite the residual.
  LATHE_INLINE void add(const Addends& addends, const At& at, bool last) {
    if constexpr (O.residual) {
#pragma unroll
      for (int i = 0; i < At::kSlots; ++i) {
        T sum[kVector] = {};
#pragma unroll
        for (int e = 0; e < At::width(i); ++e)
          sum[e] = addends.x.get(i, e) + addends.residual.get(i, e);
        row.set(i, sum);
      }
      if (last && p.residual_out.data != nullptr) row.store(address(p.residual_out), at);
    }
  }

  // The thread's place in a tile, with that tile in registers.
  LATHE_INLINE At enter(const At& place, int tile, bool last) {
    const At at = place.in_tile(tile);
    if constexpr (kTiles > 1) add(load(at, last), at, last);
    return at;
  }

  LATHE_INLINE T activation(int item, int element) const {
    const T z = gate.get(item, element);
    return O.gate == Gate::sigmoid ? sigmoid(z) : z * sigmoid(z);
  }

  LATHE_INLINE T input(int item, int element) const {
    if constexpr (O.gate == Gate::silu_before) {
      return row.get(item, element) * activation(item, element);
    }
    return row.get(item, element);
  }

  LATHE_INLINE T output(T unit, int item, int element) const {
    T y = O.round_twice ? rounded<L.dtype>(unit) : unit;
    if constexpr (kWeighted) {
      const T w = O.weight_offset ? T{1} + weight.get(item, element) : weight.get(item, element);
      y = kBiased ? ptx::fma(y, w, bias.get(item, element)) : y * w;
    } else if constexpr (kBiased) {
      y += bias.get(item, element);
    }
    if constexpr (O.gate == Gate::silu || O.gate == Gate::sigmoid) {
      y = (O.round_twice ? rounded<L.dtype>(y) : y) * activation(item, element);
    }
    return y;
  }

  // This thread's sums of d^2 and of d, for d = input - pivot. Each item has a chain of its own.
  LATHE_INLINE void add_moments(const At& place, T pivot, T& squares, T& plain) {
#pragma unroll 1
    for (int tile = 0; tile < kTiles; ++tile) {
      const At at = enter(place, tile, false);
#pragma unroll
      for (int i = 0; i < At::kSlots; ++i) {
        T item_squares = 0;
        T item_plain = 0;
#pragma unroll
        for (int e = 0; e < At::width(i); ++e) {
          const bool masked = O.centred && (L.cut == Cut::fixed || i == L.items) && !at.holds(i, e);
          const T d = masked ? T{0} : O.centred ? input(i, e) - pivot : input(i, e);
          item_squares = ptx::fma(d, d, item_squares);
          item_plain = e == 0 ? d : item_plain + d;
        }
        if (O.centred && !at.holds(i)) continue;
        squares += item_squares;
        plain += item_plain;
      }
    }
  }

  // Calls use(at, y) with the thread's slice of the result in each tile.
  template <class Use>
  LATHE_INLINE void for_results(const At& place, Scaling scaling, bool last, const Use& use) {
#pragma unroll 1
    for (int tile = 0; tile < kTiles; ++tile) {
      const At at = enter(place, tile, last);
      RowSlice<L, O.out> out;
#pragma unroll
      for (int i = 0; i < At::kSlots; ++i) {
        if (!C.early || !last) load_parameters(at, i);
        T y[kVector] = {};
#pragma unroll
        for (int e = 0; e < At::width(i); ++e) y[e] = output(scaling.unit(input(i, e)), i, e);
        out.set(i, y);
      }
      use(at, out);
    }
  }

  LATHE_INLINE void write(const At& place, Scaling scaling) {
    for_results(place, scaling, true,
                [&](const At& at, const RowSlice<L, O.out>& y) { y.store(address(p.y), at); });
  }

  // A token's scale needs all of its results, so a row of several tiles is worked out twice.
  LATHE_INLINE void write_quantised(const At& place, Scaling scaling, QuantisedRow<C>& codes) {
    u32 largest = 0;
    if constexpr (O.quant.is_per_token() && kTiles > 1) {
      for_results(place, scaling, false, [&](const At& at, const RowSlice<L>& y) {
        largest = larger(largest, codes.largest_in(at, y));
      });
      largest = codes.largest_of_token(largest, place);
    }
    for_results(place, scaling, true, [&](const At& at, const RowSlice<L>& y) {
      if (p.y.data != nullptr) y.store(address(p.y), at);
      if constexpr (O.quant.is_per_token() && kTiles == 1)
        largest = codes.largest_of_token(codes.largest_in(at, y), at);
      codes.store(at, y, largest);
    });
  }
};

template <class T>
LATHE_INLINE void save_statistic(void* statistics, u32 row, T value) {
  if (statistics != nullptr) ptx::store(static_cast<T*>(statistics) + row, value);
}

template <ForwardConfig C>
LATHE_INLINE void forward(const ForwardParams& p) {
  constexpr RowLayout L = C.layout;
  using T = Real<L.dtype>;
  constexpr T kPerElement = T{1} / L.hidden;

  Place<L> at = Place<L>::of_this_thread();
  const u32 row = ptx::block_index() / L.cluster * C.block_rows() + at.row_in_block;
  at.live =
      C.options.joined != 0 ? at.row_in_block < C.options.joined : L.rows == 1 || row < p.rows;
  Forward<C> state{p, split_row<L>(row, p.axes), {}, {}, {}, {}};
  at.peel_for(state.address(size_of(C.options.out) == size_of(L.dtype) ? p.y : p.x));
  const T eps = static_cast<T>(p.eps);

  state.prefetch_ahead(at, row);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  typename Forward<C>::Addends addends;
  if constexpr (L.tiles() == 1) addends = state.load(at, true);
  RowReducer<L> reducer;  // sets up its barriers while the row is on its way
  if constexpr (L.tiles() == 1) state.add(addends, at, true);
  QuantisedRow<C> codes(p, row, reducer);
  reducer.wait_for_peers();

  // LayerNorm centres on a first mean, and then corrects by the mean of what is left. That keeps
  // its accuracy where the spread of a row is near the rounding error of its mean.
  T pivot = 0;
  T correction = 0;
  T variance = 0;
  if constexpr (C.options.centred) {
    T total[1] = {};
    T unused = 0;
    state.add_moments(at, 0, unused, total[0]);
    reducer.sum(total, at);
    pivot = total[0] * kPerElement;
    T moments[2] = {};
    state.add_moments(at, pivot, moments[0], moments[1]);
    reducer.sum(moments, at);
    correction = moments[1] * kPerElement;
    variance = larger(ptx::fma(-correction, correction, moments[0] * kPerElement), T{0});
  } else {
    T squares[1] = {};
    T unused = 0;
    state.add_moments(at, 0, squares[0], unused);
    reducer.sum(squares, at);
    variance = squares[0] * kPerElement;
  }
  const T rstd = ptx::rsqrt(variance + eps);
  if constexpr (C.options.quant.is_on()) {
    state.write_quantised(at, {pivot, rstd, -correction * rstd}, codes);
  } else {
    state.write(at, {pivot, rstd, -correction * rstd});
  }

  if (at.live && at.thread == 0) {
    save_statistic(p.rstd, row, rstd);
    if constexpr (C.options.centred) {
      save_statistic(p.mean, row, pivot + correction);
      save_statistic(p.variance, row, variance);
    }
  }
}

}  // namespace lathe::norm
