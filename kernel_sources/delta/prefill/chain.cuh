// Gives each segment of a cut sequence its start: start[j + 1] = start[j] M[j] + N[j]. Gradients go
// through their own carries in the same way, from the last segment to the first.
//
// A block takes 16 rows of one head, and a warp 16 of their columns. The rows pass through one of
// two buffers, so one barrier a step will do. Products are in tf32, which is as precise as the fp16
// of a chunk and needs no scaling.
#pragma once

#include "common/packed.cuh"
#include "common/panel.cuh"
#include "delta/prefill/segments.cuh"

namespace lathe::delta {

template <ChainConfig C>
class Chain {
  static constexpr PrefillConfig kLayout = C.layout();
  static constexpr int kColumnTiles = kLayout.carry_columns() / kTileSide;
  using Two = Packed<DType::f32, 2>;

 public:
  LATHE_INLINE explicit Chain(const PrefillParams& p) : p_(p) {}

  LATHE_INLINE void run(const Segment& first) {
    const int last = first.carry + first.following;
    if (C.scans == 0 && first_row_ % kChunk == 0 && ptx::thread_index() == 0)
      ptx::store<u32>(carry(last).tally(first_row_ / kChunk), first.following + 1);
    const int step = backwards_ ? -1 : 1;
    int number = backwards_ ? last : first.carry;
    int left = first.following;
    Link links[C.links()];  // a shorter chain fills the spare ones with its first
#pragma unroll
    for (int i = 0; i < C.links(); ++i)
      links[i] = link_of(carry(number + (i < left ? i : 0) * step));
    load_start(first);
#pragma unroll 1
    while (left > 0) {
#pragma unroll
      for (Link& link : links) {
        if (left == 0) break;
        store_start(carry(number));
        advance(link, left % 2);
        if (left > C.links()) link = link_of(carry(number + C.links() * step));
        --left;
        number += step;
      }
    }
    store_start(carry(number));
  }

 private:
  // The lane's part of a carry.
  struct Link {
    Word factors[kColumnTiles];
    Two scales[2];
    Two added[4];
  };

  // The lane has a pair of sums in each quarter of the warp's tile.
  LATHE_INLINE static u32 warp() { return ptx::thread_index() / kWarpSize; }
  LATHE_INLINE static u32 row(int quarter) { return Sums::row(2 * quarter); }
  LATHE_INLINE static u32 column(int quarter) {
    return warp() * kTileSide + Sums::column(2 * quarter);
  }

  LATHE_INLINE Carry<kLayout> carry(int number) const {
    return {p_, static_cast<u32>(number), head_, backwards_};
  }
  LATHE_INLINE char* place(const Carry<kLayout>& in, int quarter) const {
    return in.row(first_row_ + row(0)) + 4 * column(0) +
           quarter % 2 * 8 * 4 * kLayout.carry_columns() + quarter / 2 * 8 * 4;
  }

  LATHE_INLINE Link link_of(const Carry<kLayout>& from) const {
    Link link;
#pragma unroll
    for (int i = 0; i < kColumnTiles; ++i) link.factors[i] = ptx::load_word(from.tile(warp(), i));
#pragma unroll
    for (int i = 0; i < 4; ++i) link.added[i] = Two::load(place(from, i));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      link.scales[i] = Two::load(reinterpret_cast<const char*>(from.scales() + column(0) + 8 * i));
    return link;
  }

  LATHE_INLINE void load_start(const Segment& first) {
    const Sequences& all = p_.rule.sequences;
    const int slot = backwards_ ? first.destination : first.source;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const char* start = state_row<C.shape>(backwards_ ? all.destination : all.source, slot, head_,
                                             first_row_ + row(i));
      const auto pair = Packed<C.shape.state, 2>::load(
          start + column(i) * size_of(C.shape.state), slot != kNoSlot &&
                                                          first_row_ + row(i) < C.shape.value_dim &&
                                                          column(i) < C.shape.key_dim);
      state_[2 * i] = pair[0];
      state_[2 * i + 1] = pair[1];
    }
  }

  LATHE_INLINE void store_start(const Carry<kLayout>& to) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) Two::round(state_ + 2 * i).store(place(to, i));
  }

  LATHE_INLINE void advance(const Link& link, int buffer) {
    // Of each eight columns, the even ones come first. So the products take the state's columns in
    // the order that a tile of M has them in.
    u32* rows = reinterpret_cast<u32*>(ptx::shared_memory()) + buffer * C.kRows * C.row_pitch();
    u32* own = rows + row(0) * C.row_pitch() + warp() * kTileSide + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      own[Sums::half(i) * 8 * C.row_pitch() + i / 4 * 8 + i % 2 * 4] =
          ptx::round_to_tf32(state_[i]);
    ptx::sync_block();
    const u32* first = rows + lane_index() % 16 * C.row_pitch() + lane_index() / 16 * 4;
    float sums[2][8] = {};  // two, so that products overlap
#pragma unroll
    for (int step = 0; step < 2 * kColumnTiles; ++step) {
      u32 a[4];
      ptx::load_quarters<false>(a, reinterpret_cast<const char*>(first + 8 * step));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32* pair = link.factors[step / 2].part + step % 2 * 2 + half;
        ptx::multiply_add_tf32(sums[step % 2] + 4 * half, a,
                               ptx::bits_of(unpack<DType::f16>(pair, 0)),
                               ptx::bits_of(unpack<DType::f16>(pair, 1)));
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      state_[i] =
          ptx::fma(sums[0][i] + sums[1][i], link.scales[i / 4][i % 2], link.added[i / 2][i % 2]);
  }

  const PrefillParams& p_;
  u32 first_row_ = ptx::block_index() % C.blocks_per_head() * C.kRows;
  u32 head_ = ptx::block_index() / C.blocks_per_head() % C.shape.heads();
  bool backwards_ =
      ptx::block_index() / C.blocks_per_head() / C.shape.heads() % kLayout.directions() != 0;
  float state_[8];
};

// The grid has blocks for one sequence, or for a few.
template <ChainConfig C>
LATHE_INLINE void chain(const PrefillParams& p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const u32 count = ptx::load(&p.schedule->cut_sequences);
#pragma unroll 1
  for (u32 n = ptx::block_index() / C.blocks_per_sequence(); n < count;
       n += ptx::block_count() / C.blocks_per_sequence()) {
    Chain<C>(p).run(ptx::load(cut_sequences_in(p) + n));
    ptx::sync_block();
  }
}

}  // namespace lathe::delta
