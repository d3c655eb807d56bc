// Works out a chunk's gradients from its two snapshots, for the heads that share its keys. No chunk
// waits for another. What comes out unsound marks its sequence for the exact kernel.
#pragma once

#include "delta/backward/channel_decay.cuh"
#include "delta/backward/head_decay.cuh"
#include "delta/backward/inputs.cuh"
#include "delta/backward/stages.cuh"

namespace lathe::delta {

template <BackwardConfig B>
class ChunkGradients {
  static constexpr PrefillConfig kChunked = B.chunk();
  static constexpr int kKeyPanels = kChunked.key_panels();
  static constexpr bool kByChannel = B.shape.channel_decay != 0;
  using Multiplier = typename Room<B>::Multiplier;
  using Decay = Select<kByChannel, ChannelDecay<B>, HeadDecay<B>>;

 public:
  LATHE_INLINE explicit ChunkGradients(const BackwardParams& p) : p_(p) {}

  LATHE_INLINE void run() {
    if (finds_tasks()) task() = inputs().first_from(ptx::block_index());
    stages().begin();
    if (ptx::thread_index() == 0) ptx::init_barrier(&room_.vectors().meeting, B.kThreads);
    ptx::sync_block();
    if (B.stages > 1) stages().fetch(task().chunk, 0, 0);
    inputs().fetch_prepared(task().chunk);
#pragma unroll 1
    for (; uniform(task().chunk.left) > 0; ++tasks_done_) {
      if constexpr (!B.takes_keys_late()) take_keys();
      if (finds_tasks()) task(1) = inputs().after(task());
      ValueSums<B> sums;
      add_values(sums);
      if constexpr (B.takes_keys_late()) take_keys();
      finish(sums);
    }
  }

 private:
  LATHE_INLINE TaskInputs<B> inputs() const { return {p_, room_}; }
  LATHE_INLINE StageLoader<B> stages() const { return {p_, room_}; }
  LATHE_INLINE static bool finds_tasks() { return ptx::thread_index() == B.kThreads - 1; }

  // They lie in shared memory, since the sums take all registers.
  LATHE_INLINE Task& task(u32 later = 0) const {
    return room_.vectors().tasks[(tasks_done_ + later) % Room<B>::kTasks];
  }
  // Counts the stages.
  LATHE_INLINE u32 turn(u32 panel) const { return tasks_done_ * kChunked.value_panels() + panel; }

  LATHE_INLINE void mark() const {
    ptx::store(mark_of<B.shape>(p_, task().chunk.sequence(), task().chunk.head()), 1U);
  }

  LATHE_INLINE void take_keys() const {
    if (!inputs().convert_keys_and_gates(task().chunk, uniform(task().member))) mark();
  }

  LATHE_INLINE void add_values(ValueSums<B>& sums) const {
#pragma unroll 1
    for (u32 panel = 0; panel < kChunked.value_panels(); ++panel) {
      if constexpr (B.stages == 1) {
        Multiplier::publish();
        Room<B>::sync_groups();
        stages().fetch(task().chunk, panel, turn(panel));
      }
      stages().wait(turn(panel));
      Multiplier::publish();
      Room<B>::sync_groups();
      const bool is_last = panel + 1 == kChunked.value_panels();
      if constexpr (B.stages > 1)
        stages().fetch(task(is_last).chunk, is_last ? 0 : panel + 1, turn(panel + 1));
      if (is_last) inputs().prefetch(task(1));
      if (!sums.add(p_, room_, turn(panel), task(), panel)) mark();
    }
    sums.end();
    Room<B>::sync_groups();
  }

  // The last of the task's, which nothing reads any more.
  LATHE_INLINE ValueStage free_stage() const {
    return room_.stage(turn(kChunked.value_panels() - 1));
  }

  LATHE_INLINE void finish(ValueSums<B>& sums) const {
    Decay decay(room_, free_stage());
    HeadGradients gradients = decay.finish(sums);
    const u32 group = room_.place.group;
    const u32 member = uniform(task().member);
    const auto store_gates = [&] {
      return decay.store_gates(p_, task().chunk, task().number / B.shape.key_heads);
    };
    float everything = kByChannel ? store_gates() : 0;
    room_.put_row_sums(room_.vectors().dbeta[group], gradients.dbeta);
    if (B.shares(B.shape.key_heads)) add_to_family<B, true>(p_, gradients.dk, group, member);
    if (B.shares(B.shape.query_heads)) add_to_family<B, true>(p_, gradients.dq, 2 + group, member);
    const bool has_dk = member + 1 == B.family();
    const bool has_dq = has_dk || !TaskInputs<B>::kSharesQueries;
    if (has_dk) put_projections(gradients.dk, 0);
    if (has_dq) put_projections(gradients.dq, 1);
    Room<B>::sync_groups();
    inputs().fetch_prepared(task(1).chunk);
    if (room_.place.warp < 2 && group == 0) everything += store_beta();
    if (room_.place.warp < 2 && group == 1 && !kByChannel) everything += store_gates();
    if (has_dk) everything += store_keys(gradients.dk, 0, p_.dk, B.shape.key_heads);
    if (has_dq) everything += store_keys(gradients.dq, 1, p_.dq, B.shape.query_heads);
    if (everything * 0 != 0) mark();
  }

  // Each group's share of the rows' products with their gradients. `which` is 0 for k, and 1 for q.
  LATHE_INLINE TokenVector& projections(u32 which, u32 group) const {
    return reinterpret_cast<TokenVector*>(free_stage().values.start() +
                                          kPanelBytes / 2)[2 * which + group];
  }

  LATHE_INLINE void put_projections(const Sums& gradient, u32 which) const {
    Tile keys[kTiles];
    room_.load(keys, room_.keys(which) + room_.own_panel());
    room_.put_row_sums(projections(which, room_.place.group),
                       row_products(keys, [&](int i) { return gradient.values[i]; }));
  }

  // These two return a sum that is finite only if all that they stored is.
  LATHE_INLINE float store_keys(Sums& gradient, u32 which, const TokenView& to, u32 heads) const {
    const RuleParams& rule = p_.scans.rule;
    const Chunk chunk = task().chunk;
    RowPair along = room_.rows_of(projections(which, 0));
    if (kKeyPanels > 1) along = along + room_.rows_of(projections(which, 1));
    if (rule.l2norm != 0) {
      Tile keys[kTiles];
      room_.load(keys, room_.keys(which) + room_.own_panel());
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

  LATHE_INLINE float store_beta() const {
    const Chunk chunk = task().chunk;
    const int token = static_cast<int>(ptx::hidden(ptx::thread_index()));
    if (token >= chunk.left || p_.dbeta.data == nullptr) return 0;
    const float sum = room_.vectors().dbeta[0][token] + room_.vectors().dbeta[1][token];
    store_as(p_.scans.rule.gates.views[Gates::kBeta].dtype,
             p_.dbeta.at(chunk.sequence(), chunk.first + token, chunk.head()),
             sum * room_.vectors().beta_slopes[token]);
    return sum;
  }

  const BackwardParams& p_;
  Room<B> room_;
  u32 tasks_done_ = 0;
};

template <BackwardConfig B>
LATHE_INLINE void gradients(const BackwardParams& p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  ChunkGradients<B>(p).run();
}

}  // namespace lathe::delta
