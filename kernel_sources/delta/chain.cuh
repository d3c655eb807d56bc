// Gives each segment of a cut sequence its start: start[j + 1] = start[j] M[j] + N[j].
//
// A block takes 16 rows of one head, and a warp 32 of their columns: eight neighbours to a lane.
// The rows pass through one of two buffers, so one barrier a step will do. Each lane fetches its
// own words of M well ahead. Products are in tf32, which is as precise as the fp16 of a chunk and
// needs no scaling.
#pragma once

#include "common/packed.cuh"
#include "delta/segments.cuh"

namespace lathe::delta {

// The index of the first segment of the cut sequence with this number, or -1.
LATHE_INLINE int find_cut_sequence(const PrefillParams& p, u32 number) {
  const int cut_segments = ptx::load(&p.schedule->cut_segments);
  int index = 0;
  for (; number > 0 && index < cut_segments; --number) {
    index += ptx::load(&segments_in(p)[index].following) + 1;
  }
  return index < cut_segments ? index : -1;
}

template <ChainConfig C>
LATHE_INLINE void chain(const PrefillParams& p) {
  constexpr PrefillConfig kLayout = C.layout();
  constexpr int kColumns = kLayout.carry_columns();
  constexpr int kSteps = kColumns / 8;  // of one product
  constexpr int kAhead = C.steps_ahead();
  constexpr int kBatch = 4;  // steps that are waited for together
  using Eight = Packed<DType::f32, 8>;
  const u32 head = ptx::block_index() / C.blocks_per_head() % C.shape.heads();
  const u32 row = ptx::thread_index() % kWarpSize / 4;
  const u32 first_row = ptx::block_index() % C.blocks_per_head() * C.kRows + row;
  const u32 quad = ptx::thread_index() % 4;
  const u32 first_column = ptx::thread_index() / kWarpSize * 32;
  const u32 column = first_column + 8 * quad;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  int index = find_cut_sequence(p, ptx::block_index() / C.blocks_per_head() / C.shape.heads());
  if (index < 0) return;
  const Segment first = ptx::load(segments_in(p) + index);
  if (first.padding != 0) return;
  const int last = index + first.following;

  const auto staged = [&](int step, int i) {
    return reinterpret_cast<Word*>(ptx::shared_memory()) + (step % kAhead * 2 + i) * C.threads() +
           ptx::thread_index();
  };
  const auto fetch = [&](int step) {
    const int segment = index + step / kSteps;
    const char* rows =
        carry_row<kLayout>(p, segment, head, kLayout.value_panels() * kChunk + 2 * quad) +
        4 * (first_column + 4 * row);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::copy_async_past_l1(staged(step, i), rows + (step % kSteps * 8 + i) * 4 * kColumns,
                              segment < last);
    }
    ptx::commit_copies();
  };
#pragma unroll
  for (int step = 0; step < kAhead; ++step) fetch(step);

  float own[2][8];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const bool given = first.source != kNoSlot && first_row + 8 * h < C.shape.value_dim &&
                       column < C.shape.key_dim;
    const char* start =
        state_row<C.shape>(p.rule.sequences.source, first.source, head, first_row + 8 * h);
    const auto loaded =
        Packed<C.shape.state, 8>::load(start + column * size_of(C.shape.state), given);
#pragma unroll
    for (int i = 0; i < 8; ++i) own[h][i] = loaded[i];
  }

  const auto carry = [&](int h) {
    return carry_row<kLayout>(p, index, head, first_row + 8 * h) + 4 * column;
  };
#pragma unroll 1
  for (; index < last; ++index) {
    u32* rows = reinterpret_cast<u32*>(ptx::shared_memory() + C.staging_bytes()) +
                (index % 2 * C.kRows + row) * C.row_pitch();
    Eight added[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      added[h] = Eight::load(carry(h));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        rows[8 * h * C.row_pitch() + column + i] = ptx::round_to_tf32(own[h][i]);
    }
    ptx::sync_block();
    float sums[4][4] = {};  // for every fourth column
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const u64 upper = *reinterpret_cast<const u64*>(rows + 8 * step + 2 * quad);
      const u64 lower =
          *reinterpret_cast<const u64*>(rows + 8 * C.row_pitch() + 8 * step + 2 * quad);
      const u32 a[4] = {static_cast<u32>(upper), static_cast<u32>(lower),
                        static_cast<u32>(upper >> 32), static_cast<u32>(lower >> 32)};
      if (step % kBatch == 0) ptx::wait_for_copies<kAhead - kBatch>();
      const Word b[2] = {*staged(step, 0), *staged(step, 1)};
      const auto factor = [&](int i, int j) {
        return ptx::round_to_tf32(ptx::float_from_bits(b[i].part[j]));
      };
#pragma unroll
      for (int j = 0; j < 4; ++j) ptx::multiply_add_tf32(sums[j], a, factor(0, j), factor(1, j));
#pragma unroll
      for (int used = step + 1 - kBatch; (step + 1) % kBatch == 0 && used <= step; ++used)
        fetch(used + kAhead);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Eight::round(own[h]).store(carry(h));
#pragma unroll
      for (int i = 0; i < 8; ++i) own[h][i] = added[h][i] + sums[i % 4][2 * h + i / 4];
    }
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) Eight::round(own[h]).store(carry(h));
  ptx::wait_for_copies<0>();
}

}  // namespace lathe::delta
