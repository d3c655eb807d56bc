// Gives each segment of a cut sequence its start, in fp32: start[j + 1] = start[j] M[j] + N[j].
//
// A block takes eight rows of one head. A thread takes one column and a slice of the sum. One
// barrier publishes the rows, and one the slices' sums.
#pragma once

#include "common/packed.cuh"
#include "delta/segments.cuh"

namespace lathe::delta {

template <ChainConfig C>
LATHE_INLINE void chain(const PrefillParams& p) {
  constexpr PrefillConfig kLayout = C.layout();
  constexpr int kColumns = kLayout.carry_columns();
  constexpr int kDepth = kColumns / C.slices();
  constexpr int kBatch = smaller(kDepth, 32);
  constexpr int kOwnRows = C.kRows / C.slices();
  const u32 first_row = ptx::block_index() % C.blocks_per_head() * C.kRows;
  const u32 head = ptx::block_index() / C.blocks_per_head() % C.shape.heads();
  u32 number = ptx::block_index() / C.blocks_per_head() / C.shape.heads();
  const u32 column = ptx::thread_index() % kColumns;
  const u32 slice = ptx::thread_index() / kColumns;
  const u32 own_row = slice * kOwnRows;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  // Finds the first segment of the cut sequence with this number.
  const int cut_segments = ptx::load(&p.schedule->cut_segments);
  int index = 0;
  for (; number > 0 && index < cut_segments; --number)
    index += ptx::load(&segments_in(p)[index].following) + 1;
  if (index >= cut_segments) return;
  const Segment first = ptx::load(segments_in(p) + index);
  if (first.padding != 0) return;

  float own[kOwnRows];
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const u32 row = first_row + own_row + r;
    const bool given =
        first.source != kNoSlot && row < C.shape.value_dim && column < C.shape.key_dim;
    const char* address = state_row<C.shape>(p.rule.sequences.source, first.source, head, row);
    own[r] = Packed<C.shape.state, 1>::load(address + column * size_of(C.shape.state), given)[0];
  }

  struct alignas(kWordBytes) Shared {
    float rows[C.kRows][kColumns];
    float sums[C.slices()][C.kRows][kColumns];
  };
  Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
  const auto carry = [&](u32 row) {
    return reinterpret_cast<float*>(carry_row<kLayout>(p, index, head, row)) + column;
  };
  for (const int last = index + first.following; index < last; ++index) {
    const float* factors = carry(kLayout.value_panels() * kChunk + slice * kDepth);
    float added[kOwnRows];
    float m[kBatch];
    const auto load_factors = [&](int first_k) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) m[k] = ptx::load(factors + (first_k + k) * kColumns);
    };
    load_factors(0);
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) added[r] = ptx::load(carry(first_row + own_row + r));
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) shared.rows[own_row + r][column] = own[r];
    ptx::sync_block();
    float sums[C.kRows] = {};
#pragma unroll 1
    for (int first_k = 0; first_k < kDepth; first_k += kBatch) {
      if (first_k > 0) load_factors(first_k);
#pragma unroll
      for (int i = 0; i < kBatch * C.kRows; ++i) {
        const int r = i / 4 % C.kRows;
        const int k = i / (4 * C.kRows) * 4 + i % 4;
        sums[r] = ptx::fma(shared.rows[r][slice * kDepth + first_k + k], m[k], sums[r]);
      }
    }
#pragma unroll
    for (int r = 0; r < C.kRows; ++r) shared.sums[slice][r][column] = sums[r];
    ptx::sync_block();
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      ptx::store(carry(first_row + own_row + r), own[r]);
      own[r] = added[r];
#pragma unroll
      for (int s = 0; s < C.slices(); ++s) own[r] += shared.sums[s][own_row + r][column];
    }
  }
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) ptx::store(carry(first_row + own_row + r), own[r]);
}

}  // namespace lathe::delta
