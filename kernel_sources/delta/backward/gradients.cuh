// Works out a chunk's gradients from its two snapshots, for the heads that share its keys. No chunk
// waits for another. What comes out unsound marks its sequence for the exact kernel.
#pragma once

#include "delta/backward/channel_decay.cuh"
#include "delta/backward/head_decay.cuh"
#include "delta/prefill/channel_products.cuh"
#include "delta/prefill/move.cuh"

namespace lathe::delta {

template <BackwardConfig B>
class ChunkGradients {
  static constexpr PrefillConfig kChunked = B.chunk();
  static constexpr int kKeyPanels = kChunked.key_panels();
  static constexpr bool kByChannel = B.shape.channel_decay != 0;
  static constexpr bool kSharesQueries = B.shape.query_heads == B.shape.key_heads;
  using Multiplier = typename Room<B>::Multiplier;

 public:
  LATHE_INLINE explicit ChunkGradients(const BackwardParams& p)
      : p_(p), gates_(p.scans.rule.gates, room_.place.group == 0 ? room_.place.warp : kTiles) {}

  LATHE_INLINE void run() {
    Task task = first_from(ptx::block_index());
    if (B.stages > 1) fetch_stage(task.chunk, 0, room_.stage(0));
    gates_.fetch(task.chunk);
#pragma unroll 1
    while (task.chunk.left > 0) {
      Task next = task;
      if (++next.member < B.family()) {
        next.chunk.stream += p_.scans.rule.cyclic != 0 ? B.shape.key_heads : 1;
      } else {
        next = first_from(task.number + ptx::block_count());
      }
      take(task, next);
      task = next;
    }
  }

 private:
  // One head of one chunk.
  struct Task {
    u32 number;  // counts chunks and key heads
    u32 member;  // of the key head's family
    Chunk chunk;
  };

  // Among the block's own. Its chunk has no tokens if there is none.
  LATHE_INLINE Task first_from(u32 number) const {
#pragma unroll 1
    for (; number / B.shape.key_heads < p_.chunk_count; number += ptx::block_count()) {
      const Chunk chunk = chunk_with(p_.scans, number / B.shape.key_heads,
                                     head_of<B>(p_.scans.rule, number % B.shape.key_heads, 0));
      if (uniform(chunk.left) > 0)
        return {number, 0, {uniform(chunk.stream), uniform(chunk.first), uniform(chunk.left)}};
    }
    return {};
  }

  LATHE_INLINE void fetch_stage(const Chunk& chunk, u32 panel, const ValueStage& stage) {
    if (chunk.left == 0) return;
    const u32 group = room_.place.group;
    if (group == 0) {
      values_of<kChunked>(p_.scans, chunk.head(), panel).template fetch<1>(stage.values, chunk);
    } else {
      outputs_of<kChunked>(p_.scans, chunk.head(), panel).template fetch<1>(stage.outputs, chunk);
    }
    const u32 thread = ptx::hidden(ptx::thread_index()) % kGroupThreads;
    const char* from = snapshot_of<kChunked>(p_, chunk, panel, group != 0) + thread * kWordBytes;
    const Panel to = group == 0 ? stage.state : stage.gradient;
#pragma unroll
    for (int i = 0; i < 4 * kKeyPanels; ++i) {
      char* place = (to + i / 4).at(thread % kChunk, (i % 4 * 2 + thread / kChunk) * kWordBytes);
      ptx::copy_async_past_l1(reinterpret_cast<Word*>(place), from + i * kGroupThreads * kWordBytes,
                              true);
    }
    ptx::commit_copies();
    exponents_ = ptx::load(exponents_of<kChunked>(p_, chunk, panel));
  }

  // The first group has K, and the second Q.
  LATHE_INLINE Columns own_keys(const Chunk& chunk) const {
    return room_.place.group == 0 ? keys_of<kChunked>(p_.scans, chunk.head())
                                  : queries_of<kChunked>(p_.scans, chunk.head());
  }
  LATHE_INLINE bool needs_keys(const Task& task) const {
    return task.member == 0 || (!kSharesQueries && room_.place.group == 1);
  }

  LATHE_INLINE void prefetch_keys(const Task& task) const {
    const int thread = static_cast<int>(ptx::hidden(ptx::thread_index()) % kGroupThreads);
    if constexpr (kByChannel) {
      if (room_.place.group == 0) prefetch_channel_gates<kChunked>(p_.scans.rule.gates, task.chunk);
    }
    if (!needs_keys(task) || thread / 2 >= task.chunk.left || thread % 2 >= kKeyPanels) return;
    const Columns keys = own_keys(task.chunk);
    ptx::prefetch_line(
        keys.view.at(task.chunk.sequence(), task.chunk.first + thread / 2, keys.head) +
        thread % 2 * kPanelRowBytes);
  }

  LATHE_INLINE void convert_keys(Panel keys) {
    ptx::wait_for_copies<0>();
    ptx::sync_warp();
    const float largest = largest_in_row<kChunked>(keys);
    const float norm = convert<kChunked>(keys, p_.scans.rule.l2norm != 0);
    if (lane_index() % 2 == 0) room_.vectors().norms[room_.place.group][converted_row()] = norm;
    // Numbers that are all tiny would lose their bits in fp16.
    const bool are_ordinary = any_in_group(room_.place.group, largest * norm > 0x1p-10F);
    is_unsound_ |= !are_ordinary && largest > 0;
  }

  // Leaves T and the scores in shared memory.
  LATHE_INLINE void prepare(const Task& task, const Task& next) {
    const u32 group = room_.place.group;
    const auto stage = room_.chunk();
    const Panel keys = room_.k() + group * kKeyPanels;
    if (needs_keys(task)) own_keys(task.chunk).template fetch<kKeyPanels>(keys, task.chunk);
    ptx::commit_copies();
    gates_.finish(stage.vectors());
    if constexpr (kByChannel) {
      if (room_.has_columns())
        ChannelSteps<kChunked>(p_.scans.rule.gates, task.chunk, group).store(room_.steps() + group);
    }
    if (needs_keys(task)) convert_keys(keys);
    Multiplier::publish();
    prefetch_keys(next);
    ptx::sync_block();
    if constexpr (kByChannel) {
      const auto* plain = reinterpret_cast<const Word*>(room_.k().start()) + ptx::thread_index();
      auto* decayed = reinterpret_cast<Word*>(stage.k().start()) + ptx::thread_index();
#pragma unroll
      for (int i = 0; i < B.plain_panels() * kPanelBytes / kWordBytes; i += B.kThreads)
        decayed[i] = plain[i];
      ptx::sync_block();
      ChannelProducts<kChunked>(stage, group).run(kChunk);
    } else {
      Sums products;
      multiply_by_keys(products, stage, keys);
      const Sums gamma = decay_between(stage.vectors().log2_decay, room_.place.warp);
      Multiplier::template wait<0>(products);
      if (group == 0) {
        store_lower(stage, products, gamma, room_.place.warp);
        substitute<B.wgmma != 0>(
            stage.inverse(), room_.place,
            invert_diagonal<kChunked>(stage.inverse(), room_.place, stage.vectors().beta));
      } else {
        store_scores(stage, products, gamma, room_.place.warp);
        sync_group(group);
      }
    }
  }

  LATHE_INLINE void take(const Task& task, const Task& next) {
    const Chunk& chunk = task.chunk;
    prepare(task, next);
    ValueSums<B> sums;
    sums.start(room_);
#pragma unroll 1
    for (u32 panel = 0; panel < kChunked.value_panels(); ++panel, ++turn_) {
      if constexpr (B.stages == 1) {
        ptx::sync_block();
        fetch_stage(chunk, panel, room_.stage(0));
      }
      const Exponents exponents = exponents_;
      ptx::wait_for_copies<0>();
      Multiplier::publish();
      ptx::sync_block();
      if constexpr (B.stages > 1) {
        const bool is_last = panel + 1 == kChunked.value_panels();
        fetch_stage(is_last ? next.chunk : chunk, is_last ? 0 : panel + 1, room_.stage(turn_ + 1));
      }
      sums.add(p_, room_, room_.stage(turn_), exponents, chunk, panel, task.member);
    }
    sums.end();
    ptx::sync_block();

    Select<kByChannel, ChannelDecay<B>, HeadDecay<B>> decay(room_, room_.stage(turn_ + 1));
    HeadGradients gradients = decay.finish(sums);
    const u32 group = room_.place.group;
    float everything = 0;
    if (kByChannel || (group == 1 && room_.place.warp == 0))
      everything = decay.store_gates(p_, chunk, task.number / B.shape.key_heads);
    gates_.fetch(next.chunk);
    room_.put_row_sums(room_.vectors().sums[group][0], gradients.dbeta);
    if (B.shares(B.shape.key_heads)) add_to_family<B>(p_, gradients.dk, group, task.member);
    if (B.shares(B.shape.query_heads)) add_to_family<B>(p_, gradients.dq, 2 + group, task.member);
    const bool is_last = task.member + 1 == B.family();
    if (is_last) put_projections(gradients.dk, 0);
    if (is_last || !kSharesQueries) put_projections(gradients.dq, 1);
    ptx::sync_block();
    everything += store_beta(chunk);
    if (is_last) everything += store_keys(gradients.dk, 0, p_.dk, B.shape.key_heads, chunk);
    if (is_last || !kSharesQueries)
      everything += store_keys(gradients.dq, 1, p_.dq, B.shape.query_heads, chunk);
    if (is_unsound_ || sums.is_unstable || everything * 0 != 0)
      ptx::store(mark_of<B.shape>(p_, chunk.sequence(), chunk.head()), 1U);
    is_unsound_ = false;
    ptx::sync_block();
  }

  // Each group's share of the rows' products with their gradients. `which` is 0 for k, and 1 for q.
  LATHE_INLINE TokenVector& projections(u32 which, u32 group) const {
    return reinterpret_cast<TokenVector*>(room_.stage(turn_ + 1).values.start() +
                                          kPanelBytes / 2)[2 * which + group];
  }

  LATHE_INLINE void put_projections(const Sums& gradient, u32 which) const {
    Tile keys[kTiles];
    room_.load(keys, room_.k() + (which * kKeyPanels + room_.own_panel()));
    room_.put_row_sums(projections(which, room_.place.group),
                       row_products(keys, [&](int i) { return gradient.values[i]; }));
  }

  // These two return a sum that is finite only if all that they stored is.
  LATHE_INLINE float store_keys(Sums& gradient, u32 which, const TokenView& to, u32 heads,
                                const Chunk& chunk) const {
    const RuleParams& rule = p_.scans.rule;
    RowPair along = room_.rows_of(projections(which, 0));
    if (kKeyPanels > 1) along = along + room_.rows_of(projections(which, 1));
    if (rule.l2norm != 0) {
      Tile keys[kTiles];
      room_.load(keys, room_.k() + (which * kKeyPanels + room_.own_panel()));
      const RowPair norms = room_.rows_of(room_.vectors().norms[which]);
#pragma unroll
      for (int i = 0; i < 32; ++i)
        gradient.values[i] =
            norms.for_sum(i) * ptx::fma(-along.for_sum(i), element(keys, i), gradient.values[i]);
    }
    store_rows<B.shape.keys, B.shape.key_dim>(
        to, chunk, rule.head_in(heads, chunk.head(), B.shape.heads()), room_.place.group, gradient);
    return along.rows[0] + along.rows[1];
  }

  LATHE_INLINE float store_beta(const Chunk& chunk) const {
    const Gates& gates = p_.scans.rule.gates;
    const int token = static_cast<int>(ptx::thread_index());
    if (token >= smaller(chunk.left, kChunk) || p_.dbeta.data == nullptr) return 0;
    const GateView& beta = gates.views[Gates::kBeta];
    const float given =
        gates.are_raw()
            ? GateValue::at(beta, chunk.sequence(), chunk.first + token, chunk.head()).value(beta)
            : 0;
    const float sum = room_.vectors().sums[0][0][token] + room_.vectors().sums[1][0][token];
    store_as(beta.dtype, p_.dbeta.at(chunk.sequence(), chunk.first + token, chunk.head()),
             sum * beta_slope(gates, given));
    return sum;
  }

  const BackwardParams& p_;
  Room<B> room_;
  ChunkGates<kChunked> gates_;
  Exponents exponents_{};  // of the stage that was fetched last
  u32 turn_ = 0;
  bool is_unsound_ = false;
};

template <BackwardConfig B>
LATHE_INLINE void gradients(const BackwardParams& p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  ChunkGradients<B>(p).run();
}

}  // namespace lathe::delta
