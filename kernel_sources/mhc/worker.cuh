// Takes a block's columns through its share of the tokens, a tile at a time: copies them in, mixes
// and stores R', and reduces it. A thread reads only the inputs that it copied, and asks for the
// next ones as soon as it has them.
#pragma once

#include "mhc/gates.cuh"
#include "mhc/projector.cuh"

namespace lathe::mhc {

template <ProjectConfig C>
class Worker {
  static constexpr Shape kShape = C.shape;

 public:
  // It waits for the grid before. The caller commits its copies, which the first step waits for.
  LATHE_INLINE explicit Worker(const Params& params) : p_(params) {
    const u32 team = ptx::block_index() / C.splits;
    const u32 teams = ptx::block_count() / C.splits;
    const u32 tokens = smaller(p_.pass_tokens, p_.tokens - p_.first_token);
    const u32 share = tokens / teams;
    const u32 spare = tokens % teams;
    first = p_.first_token + team * share + smaller(team, spare);
    end = first + share + (team < spare ? 1 : 0);

    for (u32 row = team + teams * place.thread; row < kShape.rows() * kShape.streams;
         row += teams * C.threads()) {
      prefetch(p_.fn + u64{row * kShape.hidden} * size_of(kShape.fn), size_of(kShape.fn));
    }
    for (u32 tile = place.warp; tile < C.ahead; tile += C.warps())
      prefetch_tile(first + tile * kTile);
    ptx::wait_for_prior_grid();
    ptx::release_next_grid();
    request(first);
    load_gates(first);
    projector_.load(p_.fn, place);
  }

  // Leaves the warp's sums in shared memory, and returns the thread's columns of R'.
  LATHE_INLINE Streams<kShape> step(u32 tile, u32 round) {
    ptx::wait_for_copies<1>();
    Streams<kShape> streams;
#pragma unroll
    for (int s = 0; s < kShape.streams; ++s) streams.words[s] = *input(s);
    const Word x = *input(C.input_words() - 1);
    request(tile + kTile);
    const Mixer<kShape> mixer = kShape.mixes() ? gather_gates() : Mixer<kShape>{};
    load_gates(tile + kTile);
    if constexpr (kShape.mixes()) {
      streams = mixer.mix(x, streams);
      if (has_work(tile)) streams.store(p_.residual_out, tile + place.g, place.column);
    }
    // The first time, this is for fn. The empty group takes its place from then on.
    ptx::wait_for_copies<1>();
    ptx::commit_copies();
    if (tile == first) {
      ptx::sync_warp();
      projector_.settle(place);
    }
    if (C.partial_sets == 1) ptx::sync_block();  // the last round's sums are read
    projector_.reduce(streams, smaller<u32>(end - tile, kTile), place,
                      partials(round) + place.warp * C.tile_words());
    return streams;
  }

  // A token's given pre. It is copied a round before its tile's step, and read a round after.
  LATHE_INLINE static float* kept_pre(u32 tile, u32 token) {
    return reinterpret_cast<float*>(shared_words(C.pre_at()) + tile / kTile % C.kPreSets * kTile +
                                    token);
  }

  LATHE_INLINE bool has_work(u32 tile) const {
    return tile + place.g < end && place.exists(place.column);
  }

  // Word `item` of the block's [sum words, tokens], after a barrier.
  LATHE_INLINE static Word block_sum(u32 round, u32 item) {
    return sum_of<C.warps()>(partials(round) + item, C.tile_words());
  }

  template <int kCount>
  LATHE_INLINE static Word sum_of(const Word* terms, int stride) {
    Word sum = terms[0];
#pragma unroll
    for (int i = 1; i < kCount; ++i) add_to(sum, terms[i * stride]);
    return sum;
  }

  const Place<C> place;
  u32 first;
  u32 end;

 private:
  LATHE_INLINE static Word* partials(u32 round) {
    return shared_words(C.partials_at()) + round % C.partial_sets * C.warps() * C.tile_words();
  }

  LATHE_INLINE Word* input(int word) const {
    return shared_words(word * C.threads()) + place.thread;
  }

  LATHE_INLINE const char* source(u32 token, int word) const {
    return word < kShape.streams ? p_.residual.at(token, word) : p_.x.at(token);
  }

  LATHE_INLINE void request(u32 tile) const {
#pragma unroll
    for (int word = 0; word < C.input_words(); ++word) {
      ptx::copy_async_past_l1(input(word), source(tile + place.g, word) + 2 * place.column,
                              has_work(tile));
    }
    if (C.keeps_pre()) {
      const Place<C> lane{ptx::hidden(place.thread)};
      ptx::copy_float_async(kept_pre(tile, lane.g) + lane.q, p_.pre.at(tile + lane.g) + 4 * lane.q,
                            lane.warp == 0 && p_.pre.data != nullptr && tile + lane.g < end &&
                                lane.q < kShape.streams);
    }
    ptx::commit_copies();
  }

  // They are on their way for a whole tile, so each lane takes only one stream's share.
  LATHE_INLINE void load_gates(u32 tile) {
    if (!kShape.mixes() || tile + place.g >= end || place.q >= kShape.streams) return;
    post_ = post_.load(p_.post.at(tile + place.g) + place.q * 4);
    if constexpr (kShape.has_comb())
      comb_ = comb_.load(p_.comb.at(tile + place.g) + place.q * 4 * kShape.streams);
  }

  LATHE_INLINE Mixer<kShape> gather_gates() const {
    Mixer<kShape> mixer;
#pragma unroll
    for (int s = 0; s < kShape.streams; ++s) {
      const auto lane = static_cast<int>(4 * place.g + s);
      mixer.post.part[s] = ptx::shuffle(post_.part[0], lane);
#pragma unroll
      for (int d = 0; kShape.has_comb() && d < kShape.streams; ++d)
        mixer.comb.part[s * kShape.streams + d] = ptx::shuffle(comb_.part[d], lane);
    }
    return mixer;
  }

  // The block's columns of one row.
  LATHE_INLINE void prefetch(const void* row, u32 element_bytes) const {
    const u32 column = place.split * C.columns();
    if (!place.exists(column)) return;
    ptx::prefetch_to_l2(static_cast<const char*>(row) + column * element_bytes,
                        smaller<u32>(kShape.hidden - column, C.columns()) * element_bytes);
  }

  LATHE_INLINE void prefetch_tile(u32 tile) const {
    const u32 token = tile + place.g;
    if (token >= end) return;
    if (place.q < kShape.streams) prefetch(p_.residual.at(token, place.q), 2);
    if (kShape.mixes() && place.q == 0) prefetch(p_.x.at(token), 2);
  }

  const Params& p_;
  Projector<C> projector_;
  Packed<DType::f32, 1> post_;
  Packed<DType::f32, kShape.streams> comb_;
};

}  // namespace lathe::mhc
