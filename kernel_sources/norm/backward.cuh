// RMSNorm and LayerNorm, backward. With u = (x - mean) * rstd and g = dy * w:
//
//   dx = rstd * (g - avg(g) - u * avg(g * u)) + dresidual    dw = sum of dy * u    db = sum of dy
//
// A gate f(z) on the output makes dy into dy f(z), and has dz = dy (u w + b) f'(z). One on the
// input makes x into x f(z), whose gradient then splits into dx and dz.
//
// RMSNorm has no mean and no avg(g). Blocks are persistent. A thread keeps its columns from row to
// row, so its shares of dw and db stay in registers, and leave once, as a partial row that
// sum_partials.cuh finishes. Coming rows stream into shared memory meanwhile. A thread reads only
// the slots that it filled itself, so that needs no barrier; the one a row is RowReducer's.
//
// A row of several tiles is read twice instead, and its sums are kept in the partial row itself.
#pragma once

#include "common/row_reducer.cuh"
#include "common/row_slice.cuh"
#include "norm/backward.h"
#include "norm/column_sums.cuh"

namespace lathe::norm {

template <BackwardConfig C>
struct Backward {
  static constexpr RowLayout L = C.layout;
  static constexpr BackwardOptions O = C.options;
  static constexpr int kVector = L.vector();
  static constexpr int kSliceWords = L.items * L.block_threads();
  static constexpr int kGateWords = (O.inputs() - 1) * kSliceWords;  // before a stage's gate
  using T = Real<L.dtype>;
  using At = Place<L>;
  using Slice = RowSlice<L>;

  struct Row {
    u32 number;
    RowIndex index;
    At at;
  };

  // What is too small to stage, and so is loaded into registers one step ahead.
  struct Scalars {
    T mean;
    T spread;
    Slice x_ends;
    Slice dy_ends;
    Slice dresidual_ends;
    Slice gate_ends;
  };

  const BackwardParams& p;
  At place = At::of_this_thread();
  const u32 unit = ptx::block_index() / L.cluster;
  const u32 weight_head = unit % p.weight_heads;
  const u32 first_group = unit / p.weight_heads;
  const u32 steps = ceil_div(C.groups(p.rows_per_weight) - first_group, p.parts);
  RowReducer<L> reducer{};
  Slice x{};
  Slice dy{};
  Slice dresidual{};
  ParameterSlice<L, O.weight> weight{};
  ColumnSums<L> dweight{};
  ColumnSums<L> dbias{};
  T mean = 0;
  T rstd = 0;
  Slice gate{};
  ParameterSlice<L, O.bias> bias{};

  LATHE_INLINE Row row_at(u32 step, u32 row_in_block) const {
    constexpr u32 kPeriod = C.period();
    const u32 group = first_group + step * p.parts;
    const u32 ordinal = (group / kPeriod * L.rows + row_in_block) * kPeriod + group % kPeriod;
    const u32 number = ordinal * p.weight_heads + weight_head;
    At at = place;
    at.live = ordinal < p.rows_per_weight;
    return {number, split_row<L>(number, p.axes), at};
  }

  LATHE_INLINE Row row_at(u32 step) const { return row_at(step, place.row_in_block); }

  LATHE_INLINE T* partial(void* partials) const {
    return static_cast<T*>(partials) + u64{unit} * L.padded_hidden();
  }

  LATHE_INLINE void load_weight(const At& at) {
    if constexpr (O.weight != DType::none) weight.load(row_address(p.weight, {0, weight_head}), at);
    if constexpr (O.bias != DType::none) bias.load(row_address(p.bias, {0, weight_head}), at);
  }

  LATHE_INLINE Scalars load_scalars(const Row& row) const {
    Scalars scalars{0, 1, {}, {}, {}, {}};
    if (row.at.live) {
      if constexpr (O.centred) scalars.mean = ptx::load(static_cast<const T*>(p.mean) + row.number);
      scalars.spread = ptx::load(static_cast<const T*>(p.spread) + row.number);
    }
    scalars.x_ends.load_ends(row_address(p.x, row.index), row.at);
    scalars.dy_ends.load_ends(row_address(p.dy, row.index), row.at);
    if constexpr (O.residual) {
      scalars.dresidual_ends.load_ends(row_address(p.dresidual, row.index), row.at);
    }
    if constexpr (O.is_gated()) scalars.gate_ends.load_ends(row_address(p.gate, row.index), row.at);
    return scalars;
  }

  LATHE_INLINE void adopt(const Scalars& scalars) {
    mean = scalars.mean;
    rstd = scalars.spread;
    if (O.centred && p.spread_is_variance != 0) rstd = ptx::rsqrt(rstd + static_cast<T>(p.eps));
    x.take_ends(scalars.x_ends);
    dy.take_ends(scalars.dy_ends);
    dresidual.take_ends(scalars.dresidual_ends);
    gate.take_ends(scalars.gate_ends);
  }

  LATHE_INLINE T activation(int item, int element) const {
    const T z = gate.get(item, element);
    return O.gate == Gate::sigmoid ? sigmoid(z) : z * sigmoid(z);
  }

  LATHE_INLINE T slope(int item, int element) const {
    const T z = gate.get(item, element);
    const T s = sigmoid(z);
    return O.gate == Gate::sigmoid ? s * (1 - s) : s * ptx::fma(z, 1 - s, T{1});
  }

  // Of the norm's own output, before any gate.
  LATHE_INLINE T gradient(int item, int element) const {
    if constexpr (O.gates_output()) return dy.get(item, element) * activation(item, element);
    return dy.get(item, element);
  }

  LATHE_INLINE T times_weight(T value, int item, int element) const {
    if constexpr (O.weight == DType::none) return value;
    const T w = weight.get(item, element);
    return value * (O.weight_offset ? T{1} + w : w);
  }

  LATHE_INLINE T unit_value(int item, int element) const {
    T input = x.get(item, element);
    if constexpr (O.gate == Gate::silu_before) input *= activation(item, element);
    return (O.centred ? input - mean : input) * rstd;
  }

  LATHE_INLINE T scaled_gradient(int item, int element) const {
    return times_weight(gradient(item, element), item, element);
  }

  // `of_input` is the gradient of what was normalised.
  LATHE_INLINE T gate_gradient(T of_input, int item, int element) const {
    if constexpr (!O.gates_output()) return of_input * x.get(item, element) * slope(item, element);
    T y = times_weight(unit_value(item, element), item, element);
    if constexpr (O.bias != DType::none) y += bias.get(item, element);
    return dy.get(item, element) * y * slope(item, element);
  }

  // Outside the row dy reads as zero, so none of these sums needs a mask.
  LATHE_INLINE void add_row_sums(T* sums) const {
#pragma unroll
    for (int i = 0; i < At::kSlots; ++i) {
      T projected = 0;
      T plain = 0;
#pragma unroll
      for (int e = 0; e < At::width(i); ++e) {
        projected = ptx::fma(scaled_gradient(i, e), unit_value(i, e), projected);
        plain += scaled_gradient(i, e);
      }
      sums[0] += projected;
      if constexpr (O.centred) sums[1] += plain;
    }
  }

  LATHE_INLINE void add_column_sums() {
#pragma unroll
    for (int i = 0; i < At::kSlots; ++i) {
#pragma unroll
      for (int e = 0; e < At::width(i); ++e) {
        T& sum = dweight.sum[i][e];
        if constexpr (O.dweight) sum = ptx::fma(gradient(i, e), unit_value(i, e), sum);
        if constexpr (O.dbias) dbias.sum[i][e] += gradient(i, e);
      }
    }
  }

  LATHE_INLINE void write_dx(RowIndex index, const At& at, const T* sums) const {
    constexpr T kPerElement = T{1} / L.hidden;
    Slice dx{};
    Slice dgate{};
#pragma unroll
    for (int i = 0; i < At::kSlots; ++i) {
      T values[kVector] = {};
      T of_gate[kVector] = {};
#pragma unroll
      for (int e = 0; e < At::width(i); ++e) {
        T g = ptx::fma(unit_value(i, e), -sums[0] * kPerElement, scaled_gradient(i, e));
        if constexpr (O.centred) g -= sums[1] * kPerElement;
        if constexpr (O.is_gated()) of_gate[e] = gate_gradient(g * rstd, i, e);
        if constexpr (O.gate == Gate::silu_before) g *= activation(i, e);
        values[e] = O.residual ? ptx::fma(g, rstd, dresidual.get(i, e)) : g * rstd;
      }
      dx.set(i, values);
      if constexpr (O.is_gated()) dgate.set(i, of_gate);
    }
    dx.store(row_address(p.dx, index), at);
    if constexpr (O.is_gated()) dgate.store(row_address(p.dgate, index), at);
  }

  static LATHE_INLINE Word* stage_memory() {
    return reinterpret_cast<Word*>(ptx::shared_memory() + L.reducer_bytes());
  }

  static LATHE_INLINE Word* slots_of(u32 step) {
    return stage_memory() + step % C.stages * C.stage_words() + ptx::thread_index();
  }

  // Past the last step this commits an empty group, so that the count of groups in flight holds.
  LATHE_INLINE void stage(u32 step) const {
    if (step < steps) {
      const Row row = row_at(step);
      Word* slots = slots_of(step);
      Slice::stage(slots, row_address(p.x, row.index), row.at);
      Slice::stage(slots + kSliceWords, row_address(p.dy, row.index), row.at);
      if constexpr (O.residual) {
        Slice::stage(slots + 2 * kSliceWords, row_address(p.dresidual, row.index), row.at);
      }
      if constexpr (O.is_gated())
        Slice::stage(slots + kGateWords, row_address(p.gate, row.index), row.at);
    }
    ptx::commit_copies();
  }

  // The block's first row decides the cut. The planner sees to it that its other rows, as a rule,
  // start at the same offset in a word; one that does not is only slower.
  LATHE_INLINE void start() {
    place.peel_for(row_address(O.dx ? p.dx : p.x, row_at(0, 0).index));
    const Row row = row_at(0);
    if (!row.at.live || !row.at.prefetches()) return;
    row.at.prefetch(row_address(p.x, row.index));
    row.at.prefetch(row_address(p.dy, row.index));
  }

  LATHE_INLINE void run_on_chip() {
#pragma unroll 1
    for (u32 step = 0; step < C.stages - 1; ++step) stage(step);
    Scalars coming = load_scalars(row_at(0));
    load_weight(place);
    reducer.wait_for_peers();
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      const Row row = row_at(step);
      stage(step + C.stages - 1);
      adopt(coming);
      ptx::wait_for_copies<C.stages - 1>();
      const Word* slots = slots_of(step);
      x.collect(slots, row_address(p.x, row.index), row.at);
      dy.collect(slots + kSliceWords, row_address(p.dy, row.index), row.at);
      if constexpr (O.residual) {
        dresidual.collect(slots + 2 * kSliceWords, row_address(p.dresidual, row.index), row.at);
      }
      if constexpr (O.is_gated())
        gate.collect(slots + kGateWords, row_address(p.gate, row.index), row.at);
      add_column_sums();
      // Any earlier, and the wait for a row that could not be staged would cover these loads too.
      coming = load_scalars(row_at(step + 1));
      if constexpr (O.dx) {
        T sums[O.centred ? 2 : 1] = {};
        add_row_sums(sums);
        reducer.sum(sums, row.at);
        write_dx(row.index, row.at, sums);
      }
    }
    T* scratch = reinterpret_cast<T*>(stage_memory());
    if constexpr (O.dweight) dweight.write(partial(p.partial_dweight), scratch, place);
    if constexpr (O.dbias) dbias.write(partial(p.partial_dbias), scratch, place);
  }

  LATHE_INLINE At read_tile(const Row& row, int tile) {
    const At at = row.at.in_tile(tile);
    x.load(row_address(p.x, row.index), at);
    dy.load(row_address(p.dy, row.index), at);
    if constexpr (O.residual) dresidual.load(row_address(p.dresidual, row.index), at);
    if constexpr (O.is_gated()) gate.load(row_address(p.gate, row.index), at);
    load_weight(at);
    return at;
  }

  LATHE_INLINE void run_in_tiles() {
    reducer.wait_for_peers();
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      const Row row = row_at(step);
      adopt(load_scalars(row));
      T sums[O.centred ? 2 : 1] = {};
      if constexpr (O.dx) {
#pragma unroll 1
        for (int tile = 0; tile < L.tiles(); ++tile) {
          read_tile(row, tile);
          add_row_sums(sums);
        }
        reducer.sum(sums, row.at);
      }
#pragma unroll 1
      for (int tile = 0; tile < L.tiles(); ++tile) {
        const At at = read_tile(row, tile);
        add_column_sums();
        if constexpr (O.dweight) dweight.add_to(partial(p.partial_dweight), at, step > 0);
        if constexpr (O.dbias) dbias.add_to(partial(p.partial_dbias), at, step > 0);
        if constexpr (O.dx) write_dx(row.index, at, sums);
      }
    }
  }
};

template <BackwardConfig C>
LATHE_INLINE void backward(const BackwardParams& p) {
  Backward<C> state{p};
  state.start();
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if constexpr (C.layout.tiles() == 1) {
    state.run_on_chip();
  } else {
    state.run_in_tiles();
  }
}

}  // namespace lathe::norm
