// How records reach a block's shared memory. A team of neighbouring threads takes each one.
#pragma once

#include "delta/decode_token.cuh"
#include "delta/replay/cursor.cuh"

namespace lathe::delta {

// Before it adds record j, the state decays by decay[j]. Unless the replay is exact, the first
// has all the decay, and each u has that of the records after it. Decays for each channel follow
// their record's k instead, and are always applied one by one.
template <DecodeConfig C>
struct StagedRecords {
  using Four = typename StagedToken<C>::Four;

  Four k[kStagedRecords][(C.staged_columns() + C.decay_columns()) / 4];
  Four u[kStagedRecords][C.staged_rows() / 4];
  float decay[kStagedRecords];

  LATHE_INLINE Four* alphas(int record) { return k[record] + C.staged_columns() / 4; }
};

// One head's ring, as a block sees it.
struct RingPlace {
  RingStep step;
  int slot;
  u32 head;
  u32 key_head;
  u32 first_row;

  LATHE_INLINE char* at(const RingParams& p, const RingView& view, u32 its_head, int record) const {
    return view.at(slot, its_head, step.row(p.cursors, record));
  }
  LATHE_INLINE float* g(const RingParams& p, int record) const {
    return reinterpret_cast<float*>(at(p, p.g, head, record));
  }
};

template <DecodeConfig C>
class RecordFetch {
  static constexpr int kTeam = C.record_team();
  static constexpr int kSize = size_of(C.record);
  static constexpr bool kByChannel = C.shape.channel_decay != 0;
  using Quad = Packed<C.record, 4>;
  using Gate = Packed<DType::f32, 1>;
  using GateQuad = Packed<DType::f32, 4>;

  // Four numbers of a record.
  struct Parts {
    Quad high;
    Quad low;

    LATHE_INLINE typename StagedRecords<C>::Four times(float weight) const {
      typename StagedRecords<C>::Four four;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        four.values[i] = weight * (kSize == 4 ? high[i] : high[i] + low[i]);
      return four;
    }
  };

 public:
  // Asks for the records from `first` on. After a branch, it would wait for one load before the
  // next.
  LATHE_INLINE void start(const RingParams& p, const RingPlace& place, int first) {
    const int count = smaller(place.step.count - first, kStagedRecords);
    // Every warp reads all the gates, so that it needs no barrier for the weights.
    const auto gate = [&](int record, bool exists) {
      return Gate::load(place.at(p, p.g, place.head, record),
                        !kByChannel && exists && lane() < count);
    };
    g_ = gate(first + lane(), true);
    g_before_ = gate(first + lane() - 1, p.summed != 0 && first + lane() > 0);
    is_wanted_ = team() < count;
    const auto load = [&](const RingView& high, const RingView& low, u32 head, int column,
                          bool exists) {
      const auto quad = [&](const RingView& view, bool is_there) {
        return Quad::load(place.at(p, view, head, first + team()) + column * kSize,
                          is_wanted_ && is_there);
      };
      return Parts{quad(high, exists), quad(low, kSize == 2 && exists && low.data != nullptr)};
    };
#pragma unroll
    for (int i = 0; i < C.record_key_quads(); ++i)
      k_[i] = load(p.k, p.k_low, place.key_head, 4 * quad(i), 4 * quad(i) < C.shape.key_dim);
    if constexpr (kByChannel) {
      const char* gates = place.at(p, p.g, place.head, first + team());
#pragma unroll
      for (int i = 0; i < C.record_key_quads(); ++i)
        channel_g_[i] = GateQuad::load(gates + quad(i) * kWordBytes,
                                       is_wanted_ && 4 * quad(i) < C.shape.key_dim);
    }
#pragma unroll
    for (int i = 0; i < C.record_row_quads(); ++i) {
      const int row = static_cast<int>(place.first_row) + 4 * quad(i);
      u_[i] = load(p.u, p.u_low, place.head, row,
                   4 * quad(i) < C.block_rows() && row < C.shape.value_dim);
    }
  }

  LATHE_INLINE void finish(const RingParams& p, StagedRecords<C>& staged) const {
    // A lane with no record has 1. Products of decays stay right after g = -inf, and differences
    // of running sums would not.
    const float alpha = exp_of_decay(g_[0] - g_before_[0]);
    float from_here = alpha;
#pragma unroll
    for (int step = 1; step < kStagedRecords; step *= 2)
      from_here *= from_lane(from_here, smaller(lane() + step, kWarpSize - 1));
    const float after_own = from_lane(from_here, team() + 1);
    const bool is_exact = kByChannel || p.exact != 0;
    if (ptx::thread_index() < kStagedRecords) staged.decay[lane()] = is_exact ? alpha : from_here;
    if (!is_wanted_) return;
#pragma unroll
    for (int i = 0; i < C.record_key_quads(); ++i) {
      if (4 * quad(i) >= C.staged_columns()) continue;
      staged.k[team()][quad(i)] = k_[i].times(1);
      if constexpr (kByChannel) {
        const GateQuad& g = channel_g_[i];
        staged.alphas(team())[quad(i)] = {
            {exp_of_decay(g[0]), exp_of_decay(g[1]), exp_of_decay(g[2]), exp_of_decay(g[3])}};
      }
    }
#pragma unroll
    for (int i = 0; i < C.record_row_quads(); ++i) {
      if (4 * quad(i) < C.block_rows())
        staged.u[team()][quad(i)] = u_[i].times(is_exact ? 1 : after_own);
    }
  }

 private:
  LATHE_INLINE static int lane() { return static_cast<int>(ptx::thread_index() % kWarpSize); }
  LATHE_INLINE static int team() { return static_cast<int>(ptx::thread_index() / kTeam); }
  LATHE_INLINE static int quad(int i) {
    return i * kTeam + static_cast<int>(ptx::thread_index() % kTeam);
  }

  Parts k_[C.record_key_quads()];
  Parts u_[C.record_row_quads()];
  GateQuad channel_g_[C.record_key_quads()];
  Gate g_;
  Gate g_before_;
  bool is_wanted_ = false;
};

}  // namespace lathe::delta
