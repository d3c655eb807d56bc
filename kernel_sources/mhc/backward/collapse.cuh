// Undoes the sum of the streams and its norm. That takes a sum over all of a token's columns: a
// launch of its own, or an exchange within a cluster, which then reads the streams only once.
#pragma once

#include "common/panel.cuh"
#include "mhc/backward/tiles.cuh"

namespace lathe::mhc {

// With u the sum of the streams and g = dout weight, du is `factor` g - `along` u.
template <Shape S>
struct NormSlope {
  float factor;
  float along;

  LATHE_INLINE NormSlope(const Params& p, float u_with_u, float u_with_g) {
    constexpr float kShare = 1.0F / S.hidden;
    const bool has_norm = p.weight != nullptr;
    factor = ptx::rsqrt(has_norm ? ptx::fma(ptx::max(u_with_u, 0), kShare, p.norm_eps) : 1);
    along = factor * (has_norm ? u_with_g : 0) * factor * factor * kShare;
  }

  // From a stream's products with those two.
  LATHE_INLINE float dpre(float with_u, float with_g) const {
    return ptx::fma(factor, with_g, -along * with_u);
  }
};

// Completes the records of a tile while the tile before it is worked on. A warp has a token.
//
// A block can be one round ahead of another, but not two. So inbox and mbarrier come in pairs.
template <BackwardConfig C>
class ClusterCollapse {
  static constexpr Shape kShape = C.shape;
  static constexpr int kN = kShape.streams;
  using Tile = BackwardTile<C>;

 public:
  LATHE_INLINE explicit ClusterCollapse(const BackwardParams& p) : p_(p) {}

  LATHE_INLINE void begin() const {
    const u32 thread = ptx::thread_index();
    if (thread == 0) {
      ptx::init_barrier(barrier(0));
      ptx::init_barrier(barrier(1));
    }
    ptx::cluster_arrive();
    constexpr u16 kOne = 0x3f80;
    const u32 column = rank() * C.columns() + thread;
    const auto* given = reinterpret_cast<const u16*>(p_.forward.weight);
    weights()[thread] =
        given != nullptr && column < kShape.hidden ? ptx::load(given + column) : kOne;
    ptx::cluster_wait();
  }

  // Gives all blocks this one's share of each stream's products with u and with g.
  LATHE_INLINE void send(u32 round) const {
    if (ptx::thread_index() == 0)
      ptx::expect_bytes(barrier(round), C.column_blocks() * kTile * 2 * kWordBytes);
#pragma unroll
    for (int done = 0; done < kTile; done += C.warps) {
      const u32 token = done + warp();
      const u32 lane = ptx::hidden(lane_index());
      const Word share = share_of(Tile(round), token, lane);
      if (2 * C.column_blocks() == kWarpSize || lane / 2 < C.column_blocks())
        ptx::send_to_block(lane / 2, inbox(round, token) + 2 * rank() + lane % 2, share,
                           barrier(round));
    }
  }

  // The records may be read after the block's next barrier.
  LATHE_INLINE void receive(u32 round, u32 first, u32 end) {
    ptx::wait_for_messages(barrier(round), round / 2 % 2);
#pragma unroll
    for (int done = 0; done < kTile; done += C.warps) {
      const u32 token = done + warp();
      const u32 lane = ptx::hidden(lane_index());
      const auto* shares = reinterpret_cast<const float*>(inbox(round, token));
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 8 * C.column_blocks(); i += kWarpSize)
        sum += i + lane < 8 * C.column_blocks() ? shares[i + lane] : 0;
      complete(Tile(round), token, first + token, first + token < end, lane,
               sum_over_every<8>(sum));
    }
  }

  // The warp's row of partial gradients of base and scale.
  LATHE_INLINE void store_sums(u32 group) const {
    if (!C.defers_logits() || rank() != 0) return;
    const u32 lane = lane_index();
    const u32 row = p_.gate_blocks + group * C.warps + warp();
    if (lane < C.rows() + 3) {
      ptx::store(p_.partial_affine + row * (C.rows() + 3) + lane, lane < kN          ? dbase_
                                                                  : lane == C.rows() ? dscale_
                                                                                     : 0);
    }
  }

 private:
  LATHE_INLINE static u32 warp() { return ptx::thread_index() / kWarpSize; }
  LATHE_INLINE static u32 rank() { return ptx::block_index() % C.column_blocks(); }
  LATHE_INLINE static u64* barrier(u32 round) {
    return reinterpret_cast<u64*>(ptx::shared_memory() + C.barriers_at()) + round % 2;
  }
  LATHE_INLINE static u16* weights() {
    return reinterpret_cast<u16*>(ptx::shared_memory() + C.weights_at());
  }
  // Two words from each block.
  LATHE_INLINE static Word* inbox(u32 round, u32 token) {
    return reinterpret_cast<Word*>(ptx::shared_memory() + C.inbox_at()) +
           (round % 2 * kTile + token) * 2 * C.column_blocks();
  }

  // Returns the row that it has put g in.
  LATHE_INLINE static const char* weighted_dout(const Tile& tile, u32 token, u32 lane) {
    auto* g = reinterpret_cast<Word*>(ptx::shared_memory() + C.weighted_at() + token * C.pitch());
    if (C.warps == 8 || lane < C.columns() / kWordColumns) {
      Word word = reinterpret_cast<const Word*>(tile.row(Tile::kDout, token))[lane];
      const Word factors = reinterpret_cast<const Word*>(weights())[lane];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        word.part[i] = ptx::multiply_bf16_pairs(word.part[i], factors.part[i]);
      g[lane] = word;
    }
    ptx::sync_warp();
    return reinterpret_cast<const char*>(g);
  }

  // The products of x, the given streams and g with each other, in that order. Lane l gets row
  // l / 4, and the columns from 2 (l % 4) on. Spare rows repeat a stream, as does a missing x.
  LATHE_INLINE static void multiply_inputs(const Tile& tile, u32 token, u32 lane, float (&two)[2]) {
    const u32 row = lane % 8;
    const u32 input = u32{row == 0} * kShape.mixes() * Tile::kX + u32{row - 1 < kN} * (row - 1);
    const char* g = weighted_dout(tile, token, lane);
    const char* values = (row == kN + 1 ? g : tile.row(input, token)) + lane / 8 * kWordBytes;
    float sums[4][4] = {};
#pragma unroll
    for (int column = 0; column < C.columns(); column += kWarpColumns) {
      u32 rows[4];
      ptx::load_quarters<false>(rows, values + 2 * column);
      // Only half of each product is wanted: the upper for even i, and else the lower.
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::multiply_add_left(sums[i], rows[i / 2 * 2], rows[i / 2 * 2 + 1], rows[i]);
    }
#pragma unroll
    for (int e = 0; e < 2; ++e)
      two[e] = (sums[0][e] + sums[1][2 + e]) + (sums[2][e] + sums[3][2 + e]);
  }

  // Even lanes get the products of the streams that pre saw with u, and odd ones those with g.
  LATHE_INLINE static Word share_of(const Tile& tile, u32 token, u32 lane) {
    const float* record = tile.record(token).values;
    // How much of an input goes into a stream.
    const auto mixing = [&](u32 input, u32 stream) {
      return input <= kN && stream < kN ? record[C.post_at() + input * kN + stream] : 0;
    };
    float products[2];
    multiply_inputs(tile, token, lane, products);
    float with_u = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float in_u = 0;
#pragma unroll
      for (int s = 0; s < kN; ++s) in_u = ptx::fma(mixing(lane % 4 * 2 + i, s), record[s], in_u);
      with_u = ptx::fma(products[i], in_u, with_u);
    }
    const float own = mixing(lane / 4, lane % 4);
    with_u = own * sum_over_lanes<4>(with_u);
    const float with_g = own * from_lane(products[(kN + 1) % 2], lane / 4 * 4 + (kN + 1) / 2);
    const bool keeps_g = lane / 4 % 2 != 0;
    const float total = sum_over_every<8>((keeps_g ? with_g : with_u) +
                                          ptx::shuffle_xor(keeps_g ? with_u : with_g, 4));
    Word share;
#pragma unroll
    for (int s = 0; s < 4; ++s) share.part[s] = ptx::bits_of(from_lane(total, lane % 2 * 4 + s));
    return share;
  }

  // Of each eight lanes, the first four have a stream's product with u, and the others with g.
  LATHE_INLINE void complete(const Tile& tile, u32 token, u32 number, bool exists, u32 lane,
                             float product) {
    float* record = tile.record(token).values;
    float* factors = record + C.factors_at();
    const u32 stream = lane % 4;
    const auto own = [&](int at) { return stream < kN ? record[at + stream] : 0; };
    const float with_u = from_lane(product, stream);
    const float with_g = from_lane(product, 4 + stream);
    const NormSlope<kShape> norm(p_.forward, sum_over_lanes<4>(own(0) * with_u),
                                 sum_over_lanes<4>(own(0) * with_g));
    const float dpre = norm.dpre(with_u, with_g);
    if (kShape.pre_form == PreForm::shifted && p_.dpre.data != nullptr && exists && rank() == 0 &&
        lane < kN)
      ptx::store(reinterpret_cast<float*>(p_.dpre.at(number)) + lane, dpre);
    float shrink = factors[2];
    if constexpr (C.defers_logits()) {
      const float dlogit = exists ? dpre * own(C.slopes_at()) : 0;
      const float with_z = sum_over_lanes<4>(dlogit * own(C.slopes_at() + kN));
      dbase_ += dlogit;
      dscale_ += with_z;
      if (lane < kN)
        tile.dz(token)[lane] = static_cast<u16>(ptx::round_to_bf16_pair(dlogit * factors[0], 0));
      shrink = ptx::fma(with_z, factors[1], shrink);
    }
    ptx::sync_warp();  // the factors are read
    if (lane < 3 && exists)
      factors[lane] = lane == 0 ? norm.factor : lane == 1 ? norm.along : shrink;
  }

  const BackwardParams& p_;
  float dbase_ = 0;
  float dscale_ = 0;
};

}  // namespace lathe::mhc
