// A thread's share of dw or db: one sum for each column that it owns.
#pragma once

#include "common/numbers.cuh"
#include "common/row_place.cuh"

namespace lathe::norm {

template <RowLayout L>
struct ColumnSums {
  using T = Real<L.dtype>;
  using At = Place<L>;
  static constexpr int kVector = At::kVector;
  static constexpr int kBlock = L.block_threads();

  T sum[At::kSlots][kVector];

  // Adds up the block's rows in a fixed order and writes them to the partial row, in whole lines.
  // `scratch` has a vector of sums for each thread.
  LATHE_INLINE void write(T* partial, T* scratch, const At& at) {
    constexpr int kRowStep = larger(L.threads, kWarpSize);
    const int thread = static_cast<int>(ptx::thread_index());
#pragma unroll
    for (int i = 0; i < At::kSlots; ++i) {
      ptx::sync_block();  // the scratch memory's earlier contents have been read
#pragma unroll
      for (int e = 0; e < At::width(i); ++e) {
#pragma unroll
        for (int mask = L.threads; mask < kWarpSize; mask *= 2) {
          sum[i][e] += ptx::shuffle_xor(sum[i][e], mask);
        }
        scratch[thread * kVector + e] = sum[i][e];
      }
      ptx::sync_block();  // and the new ones are there
#pragma unroll 1
      for (int cell = thread; cell < L.threads * kVector; cell += kBlock) {
        const At owner = at.of_row_mate(cell / kVector);
        const int element = cell % kVector;
        if (element >= At::width(i) || !owner.holds(i, element)) continue;
        T total = 0;
#pragma unroll
        for (int row = 0; row < kBlock; row += kRowStep) total += scratch[row * kVector + cell];
        ptx::store(partial + owner.column(i, element), total);
      }
    }
  }

  // For a row of several tiles, whose sums live in the partial row: adds these to it, and clears.
  LATHE_INLINE void add_to(T* partial, const At& at, bool started) {
    constexpr int kRun = At::kPeeled ? 1 : kWordBytes / sizeof(T);
    struct alignas(kRun * sizeof(T)) Run {
      T value[kRun];
    };
#pragma unroll
    for (int i = 0; i < At::kSlots; ++i) {
      Run runs[kVector / kRun] = {};
#pragma unroll
      for (int e = 0; e < At::width(i); e += kRun) {
        const auto* address = reinterpret_cast<const Run*>(partial + at.column(i, e));
        if (started && at.holds(i, e)) runs[e / kRun] = ptx::load(address);
      }
#pragma unroll
      for (int e = 0; e < At::width(i); ++e) {
        runs[e / kRun].value[e % kRun] += sum[i][e];
        sum[i][e] = 0;
      }
#pragma unroll
      for (int e = 0; e < At::width(i); e += kRun) {
        if (at.holds(i, e))
          ptx::store(reinterpret_cast<Run*>(partial + at.column(i, e)), runs[e / kRun]);
      }
    }
  }
};

}  // namespace lathe::norm
