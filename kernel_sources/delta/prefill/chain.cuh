// Gives each segment of a cut sequence its start: start[j + 1] = start[j] M[j] + N[j].
//
// A block takes 16 rows of one head, and a warp 16 of their columns: four neighbours to a lane. The
// rows pass through one of two buffers, so one barrier a step will do. Products are in tf32, which
// is as precise as the fp16 of a chunk and needs no scaling.
#pragma once

#include "common/packed.cuh"
#include "delta/prefill/segments.cuh"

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
  constexpr int kSteps = kColumns / 8;               // of one product
  constexpr int kBatch = kSteps <= 16 ? kSteps : 8;  // steps whose rows of M are read together
  // The tensor cores cut low bits off, so adding this rounds. It may lose a NaN, which N has too.
  constexpr u32 kHalfStep = 0x1000;
  using Four = Packed<DType::f32, 4>;
  using Two = Packed<DType::f32, 2>;
  const u32 head = ptx::block_index() / C.blocks_per_head() % C.shape.heads();
  const u32 row = ptx::thread_index() % kWarpSize / 4;
  const u32 first_row = ptx::block_index() % C.blocks_per_head() * C.kRows + row;
  const u32 quad = ptx::thread_index() % 4;
  const u32 first_column = ptx::thread_index() / kWarpSize * 16;
  const u32 column = first_column + 4 * quad;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  int index = find_cut_sequence(p, ptx::block_index() / C.blocks_per_head() / C.shape.heads());
  if (index < 0) return;
  const Segment first = ptx::load(segments_in(p) + index);
  if (first.resting == kAllRest) return;
  const int last = index + first.following;
  if (first_row % kChunk == 0 && column == 0)
    ptx::store<u32>(tally_of<kLayout>(p, last, head, first_row / kChunk), first.following + 1);

  float own[2][4];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const bool given = first.source != kNoSlot && first_row + 8 * h < C.shape.value_dim &&
                       column < C.shape.key_dim;
    const char* start =
        state_row<C.shape>(p.rule.sequences.source, first.source, head, first_row + 8 * h);
    const auto loaded =
        Packed<C.shape.state, 4>::load(start + column * size_of(C.shape.state), given);
#pragma unroll
    for (int i = 0; i < 4; ++i) own[h][i] = loaded[i];
  }

  const auto carry = [&](int segment, int h) {
    return carry_row<kLayout>(p, segment, head, first_row + 8 * h) + 4 * column;
  };
  struct Factors {
    Two pairs[kBatch][2];
  };
  const auto load_factors = [&](int segment, int first_step) {
    const char* from =
        carry_row<kLayout>(p, segment, head, kLayout.value_panels() * kChunk + 2 * quad) +
        4 * (first_column + 2 * row);
    Factors m;
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i)
      m.pairs[i / 2][i % 2] = Two::load(from + ((first_step + i / 2) * 8 + i % 2) * 4 * kColumns);
    return m;
  };
  Factors coming = load_factors(index, 0);
#pragma unroll 1
  for (; index < last; ++index) {
    u32* rows =
        reinterpret_cast<u32*>(ptx::shared_memory()) + (index % 2 * C.kRows + row) * C.row_pitch();
    Four added[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      added[h] = Four::load(carry(index, h));
      *reinterpret_cast<Word*>(rows + 8 * h * C.row_pitch() + column) = {
          {ptx::round_to_tf32(own[h][0]), ptx::round_to_tf32(own[h][1]),
           ptx::round_to_tf32(own[h][2]), ptx::round_to_tf32(own[h][3])}};
    }
    float sums[2][4] = {};  // for the even and the odd columns
#pragma unroll
    for (int first_step = 0; first_step < kSteps; first_step += kBatch) {
      const Factors m = coming;
      coming = first_step + kBatch < kSteps ? load_factors(index, first_step + kBatch)
                                            : load_factors(smaller(index + 1, last - 1), 0);
      if (first_step == 0) ptx::sync_block();
#pragma unroll
      for (int step = 0; step < kBatch; ++step) {
        const u32* pairs = rows + 8 * (first_step + step) + 2 * quad;
        const u64 upper = *reinterpret_cast<const u64*>(pairs);
        const u64 lower = *reinterpret_cast<const u64*>(pairs + 8 * C.row_pitch());
        const u32 a[4] = {static_cast<u32>(upper), static_cast<u32>(lower),
                          static_cast<u32>(upper >> 32), static_cast<u32>(lower >> 32)};
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          ptx::multiply_add_tf32(sums[odd], a, m.pairs[step][0].part[odd] + kHalfStep,
                                 m.pairs[step][1].part[odd] + kHalfStep);
        }
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Four::round(own[h]).store(carry(index, h));
#pragma unroll
      for (int i = 0; i < 4; ++i) own[h][i] = added[h][i] + sums[i % 2][2 * h + i / 2];
    }
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) Four::round(own[h]).store(carry(index, h));
}

}  // namespace lathe::delta
