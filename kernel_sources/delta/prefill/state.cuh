// 64 rows of a state in a group's registers, and a chunk's work on them.
#pragma once

#include "delta/prefill/noise.cuh"
#include "delta/prefill/transfer.cuh"

namespace lathe::delta {

template <PrefillConfig C>
class StatePanel {
  using Rows = ScaledRows<C, 1>;
  using Multiplier = typename Rows::Multiplier;

  static constexpr bool kByChannel = C.shape.channel_decay != 0;

 public:
  // With registers to spare, S Q^T runs while the residual is worked out.
  static constexpr bool kRoomy =
      C.wgmma != 0 && Rows::kPanels <= 2 && C.groups + C.helpers < 3 && !kByChannel;
  // Whether V fits in the registers beside the first two products.
  static constexpr bool kLoadsEarly =
      C.wgmma != 0 && Rows::kPanels <= 2 && C.groups + C.helpers + C.shape.channel_decay < 4;

  // Takes `rows` rows of kColumns from `first_row` on. The rest is zero.
  template <DType T, int kColumns>
  LATHE_INLINE void load(const char* first_row, int rows, Panel scratch) {
    StateTransfer<T, kColumns>(scratch).load(first_row, rows, state_.panels);
  }

  // Before each step. Near the edge of fp16's range a scale decides bits, so it must not follow a
  // chunk's later tokens. It follows the state, the last chunk's V, and this one's first token.
  // Data that then outgrows the range gives NaN, and so is run again.
  LATHE_INLINE void choose_scale(Panel values) {
    const float scaled = last_values_ * state_.up().most();
    if (ptx::ballot(scaled >= kMostScaled || scaled < kLeastScaled) == 0) [[likely]]
      return;
    const float own = state_.largest().most();
    if (last_values_ == kNoChunkYet) noise().start(own);
    const float held = largest_in_warp(own);
    const float past = ptx::max(held, kHeadroom * last_values_);
    // The noise would not show that these tokens were lost, since the large ones before rule it.
    if (last_values_ > 0 && past * state_.up().most() < kLostBelow) noise().reject();
    const float size = ptx::max(past, kHeadroom * leading_size(values, held > 0));
    state_.suit({{size, size}});
  }

  // Whether the group's outputs so far, or its state, are less accurate than they must be. On
  // ordinary data each lane alone can tell that they are not, from a few of its elements.
  LATHE_INLINE bool is_noisy(u32 group) const {
    if (!any_in_group(group, !noise().template is_small<1>(state_.template energy<16>())))
        [[likely]]
      return false;
    return any_in_group(group, !noise().template is_small<kWarpSize>(state_.energy()));
  }

  template <DType T, int kColumns>
  LATHE_INLINE void store(char* first_row, int rows, Panel scratch) const {
    StateTransfer<T, kColumns>(scratch).store(first_row, rows, [&](int i) {
      return state_.panels[i / 32].values[i % 32] * state_.down().for_sum(i);
    });
  }

  // With rows for columns throughout, so that the state is the operand in registers:
  //
  //   U = (V - gamma S K^T) (T B)^T,   O = gamma S Q^T + U scores^T,   S = gamma_C S + (U to_end) K
  //
  // `values` holds the chunk's V, and gets its O, which kPublishes makes ready for the copy engine.
  // `meanwhile` runs during the first product.
  template <bool kPublishes, class Meanwhile>
  LATHE_INLINE void step(Stage<C> stage, Panel values, float scale, const Meanwhile& meanwhile) {
    const ChunkVectors& decays = stage.vectors();
    // Loads that follow a product wait for it.
    using Values = ValueTiles<C.shape.dtype>;
    Values v;
    if constexpr (kLoadsEarly) v = Values::load(values);
    Sums gamma;
    if constexpr (kRoomy) gamma = token_factors<C>(decays.from_start);
    Sums work;
    Sums out;
    typename Rows::Rounded rounded;
    state_.round(rounded, [&](int first) {
      Rows::multiply(work, rounded, stage.k(), first);
      Rows::multiply(out, rounded, stage.q(), first);
    });
    const float held_before = kRoomy ? state_.rough_energy() : 0;
    meanwhile();

    Multiplier::template wait<kRoomy ? 1 : 0>(work);
    if constexpr (!kRoomy) Multiplier::finish(out);
    if constexpr (!kLoadsEarly) v = Values::load(values);
    const float largest_value = v.sizes.most();
    last_values_ = largest_in_warp(largest_value);
    if constexpr (!kRoomy) gamma = token_factors<C>(decays.from_start);
    Tile residual[kTiles];
    round_tiles(residual, [&](int i) {
      return ptx::fma(-gamma.values[i], work.values[i], v[i] * state_.up().for_sum(i));
    });
    keep_finite(residual);
    Sums to_end;
    if constexpr (kRoomy) to_end = decays.to_end.for_sums();
    float kept = kRoomy ? decays.kept() : 0;
    Multiplier::begin(residual);
    Multiplier::template start<Turn::plain>(work, residual, stage.inverse(), false);
    Multiplier::commit();
    if constexpr (!kRoomy) kept = decays.kept();
    state_.decay(stage, kept);
    if constexpr (kRoomy) Multiplier::template wait<1>(out);
    scale_sums(out, gamma);

    Multiplier::template wait<0>(work);
    Tile u[kTiles];
    round_tiles(u, [&](int i) { return work.values[i]; });
    keep_finite(u);
    Multiplier::begin(u, out);
    Multiplier::template start<Turn::plain>(out, u, stage.scores(), true);
    Multiplier::commit();
    if constexpr (!kRoomy) to_end = decays.to_end.for_sums();
    Tile decayed[kTiles];
    scale_sums(work, to_end);
    if constexpr (!kByChannel) round_tiles(decayed, [&](int i) { return work.values[i]; });
    RoundingNoise so_far = noise();
    const GateEffects effects = decays.effects;
    if constexpr (!kRoomy) kept = decays.kept();  // again, which spares a register meanwhile
    const float query = sample_query(stage.q());
    const float held = kRoomy ? held_before * kept * kept : state_.rough_energy();
    state_.add(kByChannel ? u : decayed, stage.lasting_k());
    const float written = state_.template energy_of<2>([&](int i) { return work.values[i]; });
    Multiplier::template wait<1>(out);
    put_output(out, values, scale);
    const float read = state_.template energy_of<2>([&](int i) { return out.values[i]; });
    so_far.add_chunk({largest_value, state_.down().most(), held, written, read, query}, effects,
                     kept);
    Multiplier::template wait<0>(state_.panels);
    // Not before the wait: NVRTC 12.8 and 12.9 crash on this fence while a product is under way.
    if constexpr (C.moves_boxes() && kPublishes) Multiplier::publish();
    noise() = so_far;
  }

  LATHE_INLINE static RoundingNoise& noise() { return RoundingNoise::own<C>(); }

 private:
  static constexpr float kHeadroom = 4;  // V is kept this far below the state's usual size
  // A scale stays while it keeps V's largest size between these.
  static constexpr float kLeastScaled = 0.25F;
  static constexpr float kMostScaled = 32;
  static constexpr float kLostBelow = 0x1p-12F;  // most of such a chunk is subnormal in fp16
  static constexpr float kNoChunkYet = -1;

  // Of the warp's columns in the first token whose output depends on the scale.
  LATHE_INLINE static float leading_size(Panel values, bool has_state) {
    u32 leader = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 token = half * kWarpSize + ptx::hidden(lane_index());
      Largest<C.shape.dtype> largest;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [a, b, c, d] =
            reinterpret_cast<const Word*>(values.at(token, (2 * warp_in_group() + i) * kWordBytes))
                ->part;
        largest.add({{a, b, c, d}});
      }
      const u32 size = ptx::bits_of(largest.sizes().most());
      if (has_state || size != 0) leader = larger(leader, (kChunk - token) << 24 | size >> 8);
    }
    ptx::sync_warp();  // other lanes will store outputs there
    return ptx::float_from_bits(ptx::largest_in_warp(leader) << 8);
  }

  // With a decay for each channel, no token may reach an earlier one. See FiniteCheck.
  LATHE_INLINE static void keep_finite(Tile (&tiles)[kTiles]) {
    if constexpr (kByChannel) {
      FiniteCheck check;
#pragma unroll
      for (const Tile& tile : tiles) check.add(tile.quarters);
      if (!check.fails()) [[likely]]
        return;
#pragma unroll
      for (Tile& tile : tiles) FiniteCheck::clear(tile.quarters);
      noise().reject();
    }
  }

  // The lanes spread over the first token's q, two elements to each.
  LATHE_INLINE static float sample_query(Panel q) {
    const u32 byte = lane_index() * (C.shape.key_dim / 2) / kWarpSize * 4;
    const auto* pair =
        reinterpret_cast<const u32*>((q + byte / kPanelRowBytes).at(0, byte % kPanelRowBytes));
    const float first = unpack<DType::f16>(pair, 0);
    const float second = unpack<DType::f16>(pair, 1);
    return ptx::fma(first, first, ptx::fma(second, second, 128 * kLeastNormal * kLeastNormal));
  }

  LATHE_INLINE void put_output(const Sums& out, Panel values, float scale) const {
    const RowPair factors = RowPair{{scale, scale}} * state_.down();
    Tile tiles[kTiles];
    round_tiles<C.shape.out>(tiles, [&](int i) { return out.values[i] * factors.for_sum(i); });
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
      values.store<Turn::transposed, C.wgmma != 0>(t, warp_in_group(), tiles[t]);
  }

  Rows state_;
  float last_values_ = kNoChunkYet;  // the largest size in the warp's last chunk of V
};

}  // namespace lathe::delta
