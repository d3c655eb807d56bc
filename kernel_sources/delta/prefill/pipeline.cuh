// What the chunked kernel's two kinds of warp group share: the stages that chunks pass through.
#pragma once

#include "delta/prefill/barriers.cuh"
#include "delta/prefill/work.cuh"

namespace lathe::delta {

struct alignas(8) Pair {
  float values[2];
};

// A number for each token of a chunk, or for each column of a panel.
struct TokenVector {
  Pair pairs[kChunk / 2];

  LATHE_INLINE float operator[](u32 token) const {
    return reinterpret_cast<const float*>(pairs)[token];
  }
  LATHE_INLINE float& operator[](u32 token) { return reinterpret_cast<float*>(pairs)[token]; }

  // The number of the token in whose column a lane's sum i lies.
  LATHE_INLINE float for_sum(int i) const {
    const Pair pair = pairs[i / 4 * 4 + lane_index() % 4];
    return pair.values[i % 2];
  }

  LATHE_INLINE Sums for_sums() const {
    Sums sums;
#pragma unroll
    for (int i = 0; i < 32; ++i) sums.values[i] = for_sum(i);
    return sums;
  }
};

// Rough figures of a chunk's gates, for the estimate of its rounding noise.
struct alignas(kWordBytes) GateEffects {
  float memory;     // how many tokens a write or a state lasts for, up to the whole chunk
  float surviving;  // the share of old noise that the chunk's writes do not erase
  float overshoot;  // how much noise piles up for each token of memory, where beta is near 2
  float largest_beta;
};

struct alignas(kWordBytes) ChunkVectors {
  TokenVector log2_decay;  // c: summed from the chunk's start
  TokenVector beta;
  TokenVector from_start;  // gamma
  TokenVector to_end;      // exp(c_C - c_i)
  GateEffects effects;
  u32 next_work;  // that of the chunk after this one

  // Of the state before. With a decay for each channel, it is the most that any keeps.
  LATHE_INLINE float kept() const { return from_start[kChunk - 1]; }
};

// A chunk's place in three rings of panels: for Q and K, for what is made of them, and for V.
template <PrefillConfig C>
struct Stage {
  static_assert(sizeof(ChunkVectors) == C.kVectorBytes);

  u32 loaded = 0;
  u32 solved = 0;
  u32 round = 0;  // it goes twice round V's ring, which gives the barriers' parity

  LATHE_INLINE u32 turn() const { return round % C.stages; }
  LATHE_INLINE Panel inverse() const { return Panel{0} + 2 * solved; }  // -L, and then T B
  LATHE_INLINE Panel scores() const { return inverse() + 1; }
  LATHE_INLINE Panel k() const {
    return Panel{0} + (2 * C.solved_stages() + loaded * C.loaded_panels());
  }
  LATHE_INLINE Panel q() const { return k() + C.key_panels(); }
  LATHE_INLINE Panel summed() const { return q(); }  // a summary has V in Q's place
  // K as it reaches the chunk's end. One decay for a head leaves that to `to_end`.
  LATHE_INLINE Panel lasting_k() const { return k() + C.shape.channel_decay * C.fetched_panels(); }
  LATHE_INLINE Panel values(u32 group) const {
    return Panel{0} + (C.panels() - 1 - group * C.stages - turn());
  }
  LATHE_INLINE ChunkVectors& vectors() const {
    return reinterpret_cast<ChunkVectors*>((Panel{0} + C.panels()).start())[loaded];
  }
  LATHE_INLINE TokenVector* kept_by_channel() const {
    return reinterpret_cast<TokenVector*>(ptx::shared_memory() + C.channels_offset() +
                                          loaded * C.channel_bytes());
  }

  template <int kCount>
  LATHE_INLINE Stage after() const {
    const auto step = [](u32 index, int size) {
      const u32 moved = index + (kCount % size + size) % size;
      return moved >= static_cast<u32>(size) ? moved - size : moved;
    };
    return {step(loaded, C.loaded_stages()), step(solved, C.solved_stages()),
            (round + static_cast<u32>(kCount)) % (2 * C.stages)};
  }

  LATHE_INLINE void mark_free() const { ptx::arrive(Barriers<C>::get().free + turn()); }
  LATHE_INLINE void wait_until_free() const {
    mark_free();
    ptx::wait_for_phase(Barriers<C>::get().free + turn(), round / C.stages);
  }
  // Marks every stage as free, and returns the first stage.
  LATHE_INLINE static Stage free_all() {
    Stage().mark_free();
    if (C.stages > 1) Stage().template after<1>().mark_free();
    return {};
  }
  LATHE_INLINE void mark_ready() const { ptx::arrive(Barriers<C>::get().ready + turn()); }
  LATHE_INLINE void wait_until_ready() const {
    ptx::wait_for_phase(Barriers<C>::get().ready + turn(), round / C.stages);
  }
};

// Made once, since each uniform() waits behind the tensor cores' reads.
struct GroupPlace {
  u32 group;
  int warp = static_cast<int>(uniform(warp_in_group()));
};

// A group moves a panel as four words for each thread: the same word of every 16th row.
struct PanelWords {
  static constexpr int kCount = 4;
  static constexpr int kRowStep = kPanelSide / kCount;

  LATHE_INLINE static int row(int i) {
    return static_cast<int>(ptx::thread_index() % kGroupThreads / 8) + i * kRowStep;
  }
  LATHE_INLINE static u32 column() { return ptx::thread_index() % 8 * 8; }
  // In the panel that is `later` ones past `first`.
  LATHE_INLINE static Word* in(Panel first, int i, int later = 0) {
    return reinterpret_cast<Word*>(first.at(row(0), 2 * column()) +
                                   (later * kPanelBytes + i * kRowStep * kPanelRowBytes));
  }
};

}  // namespace lathe::delta
