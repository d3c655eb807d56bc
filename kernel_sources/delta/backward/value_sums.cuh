// The part of a head's gradients that sums over the rows of its state, 64 at a time. The first
// group works out U and the second Y, and then each takes its own columns of the keys:
//
//   U = T B (V - gamma K S^T)      Y = T^T (P^T G + to_end K D^T)      dV = B Y
#pragma once

#include "delta/backward/results.cuh"

namespace lathe::delta {

// Follows the scale of a sum whose terms each have their own.
class SumScale {
 public:
  // Returns the factor for what has been summed. A term that is very much smaller than an earlier
  // one counts for more than it is, and still for nothing.
  LATHE_INLINE float move_to(int exponent) {
    const int before = exponent_;
    least_ = smaller(least_, exponent);
    exponent_ = smaller(exponent, least_ + 60);
    return power_of_two(larger(exponent_ - before, -126));
  }
  LATHE_INLINE int of_largest_term() const { return least_; }
  LATHE_INLINE float unit() const { return power_of_two(-exponent_); }

 private:
  int exponent_ = 120;
  int least_ = 120;
};

struct ScaledSums {
  Sums sums{};
  SumScale scale;

  LATHE_INLINE float move_to(int exponent, bool is_first) {
    const float factor = scale.move_to(exponent);
    if (!is_first && ptx::ballot(factor != 1) != 0) scale_sums(sums, RowPair{{factor, factor}});
    return factor;
  }
  LATHE_INLINE float operator[](int i) const { return sums.values[i]; }
};

template <BackwardConfig B>
struct ValueSums {
  using Multiplier = typename Room<B>::Multiplier;

  ScaledSums g_s;     // the group's columns of G S,
  ScaledSums y_s;     // of Y S
  ScaledSums u_d;     // and of U D
  ScaledSums pairs;   // G U^T in the first group, and Y U^T in the second
  float d_s[8] = {};  // D^T S for the warp's 16 columns, in the scale of Y S
  RowPair y_v{};      // the lane's shares of Y . V, in the first group

  // The pairs are next rounded to fp16.
  LATHE_INLINE void end() { pairs.move_to(pairs.scale.of_largest_term(), false); }

  // Returns whether T is sound.
  LATHE_INLINE bool add(const BackwardParams& p, const Room<B>& room, u32 turn, const Task& task,
                        u32 panel) {
    const ValueStage stage = room.stage(turn);
    const PanelByWords state = stage.state + room.own_panel();
    const PanelByWords gradient = stage.gradient + room.own_panel();
    Exponents exponents = room.vectors().exponents[turn % 2];
    exponents = {uniform(exponents.state), uniform(smaller(exponents.writes, exponents.state + 60)),
                 uniform(exponents.gradient),
                 uniform(smaller(exponents.outputs, exponents.gradient + 60))};
    const bool is_first = panel == 0;
    const float factor = y_s.move_to(exponents.gradient + exponents.state, is_first);
    // Later on, these would wait behind the other group's long products.
#pragma unroll
    for (int i = 0; i < 8; ++i) d_s[i] *= factor;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      multiply_add(d_s, gradient.load<Turn::transposed>(i, room.place.warp),
                   state.load_right<Turn::transposed>(i, room.place.warp));
    }
    bool is_sound = true;
    if (room.place.group == 0) {
      is_sound = find_writes(room, stage, exponents, is_first);
    } else {
      // The scores' panel then serves for Y.
      if (is_first) room.template load<Turn::transposed>(held_, room.chunk().scores());
      find_errors(room, stage, exponents, p.scans.rule.scale);
    }
    g_s.move_to(exponents.outputs + exponents.state, is_first);
    u_d.move_to(exponents.writes + exponents.gradient, is_first);
    pairs.move_to(
        exponents.writes + (room.place.group == 0 ? exponents.outputs : exponents.gradient),
        is_first);
    Multiplier::publish();
    Room<B>::sync_groups();

    const Panel errors = room.chunk().scores();
    Multiplier::begin(g_s.sums, y_s.sums, u_d.sums, pairs.sums);
    Multiplier::template start<Turn::transposed>(g_s.sums, stage.outputs, state, true);
    Multiplier::template start<Turn::transposed>(y_s.sums, errors, state, true);
    Multiplier::template start<Turn::transposed>(u_d.sums, stage.values, gradient, true);
    Multiplier::start(pairs.sums, room.place.group == 0 ? stage.outputs : errors, stage.values,
                      true);
    Multiplier::commit();
    if (room.place.group == 0)
      finish_values(p, room, power_of_two(-exponents.gradient), task, panel);
    Multiplier::template wait<0>(g_s.sums, y_s.sums, u_d.sums, pairs.sums);
    return is_sound;
  }

 private:
  static constexpr PrefillConfig kChunked = B.chunk();

  // A decay for each channel is already in the keys.
  LATHE_INLINE static RowPair decays(const Room<B>& room, const TokenVector& vector) {
    return Room<B>::kByChannel ? RowPair{{1, 1}} : room.rows_of(vector);
  }

  LATHE_INLINE static void start_with_keys(Sums& sums, Panel keys, PanelByWords rows) {
    Multiplier::begin();
#pragma unroll
    for (int i = 0; i < Room<B>::kKeyPanels; ++i)
      Multiplier::start(sums, keys + i, rows + i, i > 0);
    Multiplier::commit();
  }

  // Replaces a panel, which the group has just written, by T or its transpose times that.
  template <Turn kTurn>
  LATHE_INLINE bool solve(const Room<B>& room, Panel panel, bool checks) {
    Tile inverse[kTiles];
    room.template load<kTurn>(inverse, room.chunk().inverse());
    bool is_sound = true;
    if (checks) {
      // Ordinary rows of T have squares that add up to 1 or 2. Long ones blow the rounding up.
      const RowPair squares = squares_of<1>([&](int i) { return element(inverse, i); }).over_row();
      is_sound = squares.most() <= 8;
    }
    room.publish_to_group();
    Sums solved;
    room.multiply(solved, inverse, panel, false);
    Multiplier::template wait<0>(solved);
    sync_group(room.place.group);
    room.store_rounded(panel, [&](int i) { return solved.values[i]; });
    return is_sound;
  }

  LATHE_INLINE bool find_writes(const Room<B>& room, const ValueStage& stage,
                                const Exponents& exponents, bool checks) {
    const ChunkVectors& gates = room.chunk().vectors();
    room.load(held_, stage.values);
    const RowPair beta = room.rows_of(gates.beta) * power_of_two(exponents.writes);
    const RowPair erased = beta * decays(room, gates.from_start) * -power_of_two(-exponents.state);
    Sums known;
    start_with_keys(known, room.chunk().k(), stage.state);
    Multiplier::template wait<0>(known);
    room.store_rounded(stage.values, [&](int i) {
      return ptx::fma(erased.for_sum(i), known.values[i],
                      beta.for_sum(i) * element<B.shape.dtype>(held_, i));
    });
    return solve<Turn::plain>(room, stage.values, checks);
  }

  LATHE_INLINE void find_errors(const Room<B>& room, const ValueStage& stage,
                                const Exponents& exponents, float scale) {
    Tile dout[kTiles];
    room.load(dout, stage.outputs);
    const RowPair lasting = decays(room, room.chunk().vectors().to_end) *
                            power_of_two(exponents.outputs - exponents.gradient);
    Sums errors;
    start_with_keys(errors, room.chunk().lasting_k(), stage.gradient);
    const float up = scale * power_of_two(exponents.outputs);
    room.store_rounded(stage.outputs, [&](int i) { return up * element<B.shape.out>(dout, i); });
    Multiplier::template wait<0>(errors);
    scale_sums(errors, lasting);
    room.publish_to_group();
    room.multiply(errors, held_, stage.outputs, true);
    Multiplier::template wait<0>(errors);
    const float down = power_of_two(exponents.gradient - exponents.outputs);
    room.store_rounded(room.chunk().scores(), [&](int i) { return down * errors.values[i]; });
    solve<Turn::transposed>(room, room.chunk().scores(), false);
  }

  LATHE_INLINE void finish_values(const BackwardParams& p, const Room<B>& room, float unit,
                                  const Task& task, u32 panel) {
    Tile errors[kTiles];
    room.load(errors, room.chunk().scores());
    y_v =
        y_v + row_products<B.shape.dtype>(held_, [&](int i) { return element(errors, i); }) * unit;
    const RowPair beta = room.rows_of(room.chunk().vectors().beta) * unit;
    Sums dv;
#pragma unroll
    for (int i = 0; i < 32; ++i) dv.values[i] = beta.for_sum(i) * element(errors, i);
    if constexpr (B.shares(B.shape.value_heads)) {
      const u32 member = uniform(task.member);
      add_to_family<B, false>(p, dv, 4 + panel, member);
      if (member + 1 < B.family()) return;
    }
    const Chunk chunk = task.chunk;
    const u32 head = p.scans.rule.head_in(B.shape.value_heads, chunk.head(), B.shape.heads());
    store_rows<B.shape.dtype, B.shape.value_dim>(p.dv, chunk, head, panel, dv);
  }

  Tile held_[kTiles] = {};  // V in the first group, and P^T in the second
};

// What the sums over tokens then give.
struct HeadGradients {
  Sums dq;
  Sums dk;
  RowPair dbeta;  // the lane's shares
};

// G U^T and Y U^T are rounded to fp16 times this.
constexpr float kPairScale = 0x1p-7F;

}  // namespace lathe::delta
