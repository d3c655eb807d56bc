// Tells whether a warp's 16 rows came through their chunks accurately, or must be run again in
// fp32.
//
// Rounding an operand to fp16 adds noise in proportion to its size. That harms a result only if the
// result is much smaller than what was summed into it: where writes cancel, where q misses the
// state, or where the data sinks below fp16's range. So each lane tracks the energy, meaning the
// sum of squares, of the terms in its state, and the warp holds that against the energy of the
// results. The two differ by a factor near 1 on ordinary data, so rough estimates of them will do.
//
// Gates and keys that the chunked form cannot serve at all become NaN, which fails the same test.
#pragma once

#include "delta/prefill/rows.cuh"

namespace lathe::delta {

constexpr float kLeastNormal = 0x1p-14F;  // of fp16

// A lane's share of a chunk, in true units.
struct ChunkSizes {
  float largest_value;  // of V
  float unit;           // what a scaled 1 stands for
  float held;           // the energy of the state before, once decayed
  float written;        // the energy of what U adds to the state, once decayed
  float read;           // the energy of the outputs, before their scale
  float query;          // the squares of two elements of q, as far as noise goes
};

// It is kept in shared memory, since a group that holds state has no register to spare.
class alignas(8) RoundingNoise {
 public:
  template <PrefillConfig C>
  LATHE_INLINE static RoundingNoise& own() {
    static_assert(sizeof(RoundingNoise) == C.kNoiseBytes);
    return reinterpret_cast<RoundingNoise*>(ptx::shared_memory() +
                                            C.noise_offset())[ptx::hidden(ptx::thread_index())];
  }

  LATHE_INLINE void start(float largest_element) {
    // A lane's energy is from 1 to 6 times the square of its largest element.
    terms_ = largest_element > 0 ? ptx::fma(3 * largest_element, largest_element, kLeast) : 0;
    output_margin_ = 0;
  }

  LATHE_INLINE void add_chunk(const ChunkSizes& sizes, const GateEffects& gates, float kept) {
    // Below fp16's normal range, a number is as noisy as one at its edge. In T B, it multiplies V.
    const float edge = ptx::max(sizes.largest_value, 8 * sizes.unit) * kLeastNormal;
    const bool writes = sizes.largest_value + sizes.written > 0;
    const float underflow =
        writes ? ptx::fma(edge * edge, 2 + gates.memory, kLeast) : smaller(terms_, kLeast);
    const float piled_up = ptx::fma(gates.overshoot, gates.memory, 1.0F);
    const float added = ptx::fma(piled_up, sizes.written, underflow);

    // What all of the chunk's q saw. Writes that agree make a state larger than its terms, and it
    // is rounded as a whole. Each write is seen once, even if it then decays at once.
    const float lasting = ptx::fma(added, 0.5F, ptx::fma(sizes.held, 0.5F, terms_));
    const float write = gates.largest_beta * sizes.largest_value;
    const float seen = ptx::fma(gates.memory, lasting, ptx::fma(write, write, underflow));
    output_margin_ =
        ptx::fma(-seen, sizes.query, ptx::fma(2 * kMostCancellation, sizes.read, output_margin_));
    terms_ = ptx::fma(terms_ * kept, kept * gates.surviving, added);
  }

  // Whether the noise is small in the outputs so far, and in a state of at least this energy. The
  // verdict is over kLanes lanes together.
  template <int kLanes>
  LATHE_INLINE bool is_small(float state_energy) const {
    const float state = sum_over_lanes<kLanes>(kMostCancellation * state_energy - terms_);
    const float outputs = sum_over_lanes<kLanes>(output_margin_);
    return state >= 0 && outputs >= 0 && state + outputs < kMost;
  }

  // Marks the segment as too noisy, whatever follows.
  LATHE_INLINE void reject() { output_margin_ = not_a_number(); }

 private:
  // Terms with this many times the energy of their sum leave it about 0.3% off.
  static constexpr float kMostCancellation = 48;
  // The energies that fp32 can tell apart. Only data that has been zero throughout may have less.
  static constexpr float kLeast = 0x1p-120F;
  static constexpr float kMost = 0x1p126F;

  float terms_;          // the energy of the state's terms, as far as their noise is still there
  float output_margin_;  // negative if the outputs are too small for those terms
};

}  // namespace lathe::delta
