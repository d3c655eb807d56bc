// Takes states forwards through the chunks, and their gradients backwards, for their snapshots.
// With rows for columns, G the outputs' gradient times the scale, and T = (I + B L)^-1:
//
//   U = ((V - gamma S K^T) B) T^T       S = gamma_C S + (U to_end) K
//   Y = (G P + (D K^T) to_end) T        D = gamma_C D + (G gamma) Q - (Y B gamma) K
//
// A segment's summary is the same from zero, which gives N, and from the identity with no V or G.
#pragma once

#include "delta/backward/places.cuh"
#include "delta/prefill/helpers.cuh"
#include "delta/prefill/transfer.cuh"
#include "delta/prefill/values.cuh"

namespace lathe::delta {

// 64 rows of S or of D. They have one scale, since the gradients' products add rows up.
template <PrefillConfig C>
class ScannedRows : public ScaledRows<C> {
  using Rows = ScaledRows<C>;
  using Multiplier = typename Rows::Multiplier;

 public:
  // Null pointers mean that nothing is kept.
  struct Snapshot {
    char* rows;
    int* exponents;  // of the rows, and of what is added to them
  };

  template <class Meanwhile>
  LATHE_INLINE void step_forwards(Stage<C> stage, u32 group, Snapshot snapshot,
                                  const Meanwhile& meanwhile) {
    const ChunkVectors& gates = stage.vectors();
    const auto v = ValueTiles<C.shape.dtype>::load(stage.values(group));
    float added = 0;
    float largest_beta = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      added = ptx::max_size(added, v[i] * gates.beta.for_sum(i));
      largest_beta = ptx::max(largest_beta, gates.beta.for_sum(i));
    }
    const float held = this->largest().most();
    agree_on_scale(stage, group, held, ptx::max(added, largest_beta * held), snapshot);
    Sums work;
    multiply_and_keep(work, stage.k(), snapshot, meanwhile);

    const Sums gamma = token_factors<C>(gates.from_start);
    Tile tiles[kTiles];
    round_tiles(tiles, [&](int i) {
      return gates.beta.for_sum(i) *
             ptx::fma(-gamma.values[i], work.values[i], v[i] * this->up().rows[0]);
    });
    Multiplier::begin(tiles);
    Multiplier::template start<Turn::plain>(work, tiles, stage.inverse(), false);
    Multiplier::commit();
    this->decay(stage, gates.kept());
    const Sums to_end = token_factors<C>(gates.to_end);
    Multiplier::template wait<0>(work);
    round_tiles(tiles, [&](int i) { return work.values[i] * to_end.values[i]; });
    this->add(tiles, stage.lasting_k());
    Multiplier::template wait<0>(this->panels);
  }

  template <class Meanwhile>
  LATHE_INLINE void step_backwards(Stage<C> stage, u32 group, Snapshot snapshot, float scale,
                                   const Meanwhile& meanwhile) {
    const ChunkVectors& gates = stage.vectors();
    const auto dout = ValueTiles<C.shape.out>::load(stage.values(group));
    agree_on_scale(stage, group, this->largest().most(), dout.sizes.most() * ptx::size(scale),
                   snapshot);
    Sums work;
    multiply_and_keep(work, stage.lasting_k(), snapshot, meanwhile);

    const float factor = scale * this->up().rows[0];
    scale_sums(work, token_factors<C>(gates.to_end));
    Tile tiles[kTiles];
    round_tiles(tiles, [&](int i) { return dout[i] * factor; });
    Multiplier::begin(tiles, work);
    Multiplier::template start<Turn::transposed>(work, tiles, stage.scores(), true);
    Multiplier::commit();
    // All terms have the first token's alpha. A tiny one waits until they are summed in fp32.
    const bool waits =
        C.shape.channel_decay == 0 && ptx::ballot(gates.from_start[0] < 0x1p-6F) != 0;
    const float first_alpha = waits ? ptx::max(gates.from_start[0], 0x1p-60F) : 1;
    const float lift = waits ? ptx::reciprocal(first_alpha) : 1;
    this->decay(stage, gates.kept() * lift);
    Sums gamma = token_factors<C>(gates.from_start);
    if (waits) scale_sums(gamma, RowPair{{lift, lift}});
    Tile decayed[kTiles];
    round_tiles(decayed, [&](int i) { return dout[i] * factor * gamma.values[i]; });

    Multiplier::template wait<0>(work);
    round_tiles(tiles, [&](int i) { return work.values[i]; });
    Multiplier::begin(tiles);
    Multiplier::template start<Turn::transposed>(work, tiles, stage.inverse(), false);
    Multiplier::commit();
    this->add(decayed, stage.q());
    Multiplier::template wait<1>(work);
    round_tiles(tiles,
                [&](int i) { return -work.values[i] * (gates.beta.for_sum(i) * gamma.values[i]); });
    Multiplier::template wait<0>(this->panels);
    this->add(tiles, stage.k());
    Multiplier::template wait<0>(this->panels);
    if (waits) this->scale({{first_alpha, first_alpha}});
  }

 private:
  // Its barrier also tells that all warps have loaded their values.
  LATHE_INLINE void agree_on_scale(Stage<C> stage, u32 group, float held, float added,
                                   Snapshot snapshot) {
    u32* sizes = reinterpret_cast<u32*>(ptx::shared_memory() + C.noise_offset()) +
                 (2 * group + stage.round % 2) * 8;
    const u32 own_held = ptx::largest_in_warp(ptx::bits_of(held));
    const u32 own_added = ptx::largest_in_warp(ptx::bits_of(added));
    if (lane_index() < 2)
      sizes[4 * lane_index() + warp_in_group()] = lane_index() == 0 ? own_held : own_added;
    sync_group(group);
    const auto wanted = [&](int which) {
      const auto [a, b, c, d] = reinterpret_cast<const Word*>(sizes)[which].part;
      return Rows::exponent_for(ptx::float_from_bits(larger(larger(a, b), larger(c, d))));
    };
    const int change = smaller(wanted(0), wanted(1)) - this->exponents[0];
    if (ptx::ballot(change < -1 || change > 2) != 0) {
      this->scale({{power_of_two(change), power_of_two(change)}});
      this->exponents[1] = this->exponents[0] += change;
    }
    if (snapshot.rows == nullptr || ptx::thread_index() % kGroupThreads != 0) return;
    ptx::store(snapshot.exponents, this->exponents[0]);
    ptx::store(snapshot.exponents + 1, wanted(1));
  }

  // Gives rows keys^T.
  template <class Meanwhile>
  LATHE_INLINE void multiply_and_keep(Sums& work, Panel keys, Snapshot snapshot,
                                      const Meanwhile& meanwhile) const {
    typename Rows::Rounded rounded;
    this->round(rounded, [&](int first) {
      Rows::multiply(work, rounded, keys, first);
      if (C.summarises != 0 || snapshot.rows == nullptr) return;
      u32* own =
          reinterpret_cast<u32*>(snapshot.rows) + warp_in_group() * 2 * kWarpSize + lane_index();
#pragma unroll
      for (int i = 0; i < 16 * Rows::kRounded; ++i) {
        const int word = 8 * first + i / 2;
        ptx::store(own + word * kChunk * 4 + i % 2 * kWarpSize,
                   rounded[i / 16][i / 4 % 4].quarters[i % 4]);
      }
    });
    meanwhile();
    Multiplier::template wait<0>(work);
  }
};

template <PrefillConfig C>
class Scanner {
 public:
  LATHE_INLINE Scanner(const BackwardParams& p, u32 group)
      : p_(p), group_(group), values_(p.scans, group) {}

  LATHE_INLINE void run() {
#pragma unroll 1
    for (u32 number = ptx::block_index(), next; number < uniform(Work<C>::count(p_.scans));
         number = next) {
      Work<C> work(p_.scans, number);
      work.make_uniform();
      ScannedRows<C> rows;
      next = scan(work, rows);
      finish({p_.scans, ptx::hidden(number)}, rows);
    }
  }

 private:
  LATHE_INLINE u32 panel_of(const Work<C>& work) const { return work.first_panel + group_; }

  // With the snapshots on their way out, DRAM takes longer to answer than a chunk lasts.
  LATHE_INLINE static void prefetch_rows(const Columns& rows, const Chunk& chunk) {
    const int row = static_cast<int>(ptx::thread_index() % kGroupThreads);
    if (rows.count > 0 && chunk.first >= 0 && row < smaller(chunk.left, kChunk))
      ptx::prefetch_line(rows.view.at(chunk.sequence(), chunk.first + row, rows.head) +
                         2 * rows.first);
  }

  // Returns the next work's number.
  LATHE_INLINE u32 scan(const Work<C>& work, ScannedRows<C>& rows) {
    const u32 panel = panel_of(work);
    const bool backwards = work.goes_backwards();
    const int step = backwards ? -kChunk : kChunk;
    const auto fetch = [&](Panel to, const Chunk& chunk) {
      if (backwards) {
        values_.fetch(to, outputs_of<C>(p_.scans, chunk.head(), panel), chunk);
      } else {
        values_.fetch(to, values_of<C>(p_.scans, chunk.head(), panel), chunk);
      }
    };
    Chunk chunk = Chunk::first_of(work);
    if (C.stages > 1) fetch(stage_.values(group_), chunk);
    start(work, rows);
    u32 next;
    do {
      if (C.stages == 1) fetch(stage_.values(group_), chunk);
      values_.wait(chunk);
      stage_.wait_until_ready();
      next = uniform(stage_.vectors().next_work);
      const Chunk following = chunk.moved_by(step);
      const auto fetch_following = [&] {
        if (C.stages > 1 && next == kSameWork) fetch(values_.spare(stage_), following);
        prefetch_rows(backwards ? outputs_of<C>(p_.scans, chunk.head(), panel)
                                : values_of<C>(p_.scans, chunk.head(), panel),
                      following.moved_by(step));
      };
      typename ScannedRows<C>::Snapshot snapshot{};
      if (C.summarises == 0 && panel < C.value_panels()) {
        Exponents* exponents = exponents_of<C>(p_, chunk, panel);
        snapshot = {snapshot_of<C>(p_, chunk, panel, backwards),
                    backwards ? &exponents->gradient : &exponents->state};
      }
      if (chunk.left == 0) {
        sync_group(group_);  // an empty sequence, whose gradient passes through
      } else if (backwards) {
        rows.step_backwards(stage_, group_, snapshot, p_.scans.rule.scale, fetch_following);
      } else {
        rows.step_forwards(stage_, group_, snapshot, fetch_following);
      }
      stage_.mark_free();
      stage_ = stage_.template after<1>();
      chunk = following;
    } while (next == kSameWork);
    return next;
  }

  LATHE_INLINE void start(const Work<C>& work, ScannedRows<C>& rows) const {
    const Segment& segment = work.segment;
    const int first_row = static_cast<int>(panel_of(work)) * kChunk;
    const int count = values_from<C>(panel_of(work));
    if constexpr (C.summarises != 0) {
      const int row = first_row - C.value_panels() * kChunk +
                      static_cast<int>(warp_in_group() * kTileSide + Sums::row(0));
      rows.set_identity(row < 0 ? C.shape.key_dim : row);
    } else if (segment.is_cut()) {
      StateTransfer<DType::f32, C.carry_columns()>(values_.passage(stage_))
          .load(work.carry(p_.scans).row(first_row), count, rows.panels);
    } else {
      const Sequences& all = p_.scans.rule.sequences;
      const int slot = work.goes_backwards() ? segment.destination : segment.source;
      const StateView& states = work.goes_backwards() ? all.destination : all.source;
      StateTransfer<C.shape.state, C.shape.key_dim>(values_.passage(stage_))
          .load(state_row<C.shape>(states, slot, work.head, first_row), slot == kNoSlot ? 0 : count,
                rows.panels);
    }
  }

  LATHE_INLINE void finish(const Work<C>& work, ScannedRows<C>& rows) const {
    const Segment& segment = work.segment;
    const u32 panel = panel_of(work);
    const auto value = [&](int i) {
      return rows.panels[i / 32].values[i % 32] * rows.down().rows[0];
    };
    if constexpr (C.summarises != 0) {
      if (panel < C.value_panels()) {
        StateTransfer<DType::f32, C.carry_columns()>(values_.passage(stage_))
            .store(work.carry(p_.scans).row(panel * kChunk), kChunk, value);
      } else if (panel < C.row_panels()) {
        // The rows of one direction's M are the columns of the other's.
        rows.store_as_factors({p_.scans, static_cast<u32>(segment.carry), work.head, 1 - work.part},
                              panel - C.value_panels());
      }
    } else if (work.goes_backwards() && uniform(segment.preceding) == 0) {
      if (ptx::thread_index() == 0)
        ptx::store(mark_of<C.shape>(p_, segment.sequence, work.head), 0U);
      if (p_.dinitial.data == nullptr) return;
      StateTransfer<C.shape.state, C.shape.key_dim>(values_.passage(stage_))
          .store(state_row<C.shape>(p_.dinitial, segment.sequence, work.head, panel * kChunk),
                 values_from<C>(panel), value);
    }
  }

  const BackwardParams& p_;
  u32 group_;
  ValueMover<C> values_;
  Stage<C> stage_ = Stage<C>::free_all();
};

template <PrefillConfig C>
LATHE_INLINE void scan(const BackwardParams& p) {
  run_pipeline<C>(p.scans, [&](u32 group) { Scanner<C>(p, group).run(); });
}

}  // namespace lathe::delta
