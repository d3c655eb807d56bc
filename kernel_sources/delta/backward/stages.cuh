// Brings 64 columns of V and of the outputs' gradient into a stage, with those rows of the
// snapshots. The copy engine does so where it can: threads that ask for this much wait for DRAM
// while they ask.
#pragma once

#include "delta/backward/room.cuh"
#include "delta/prefill/move.cuh"

namespace lathe::delta {

template <BackwardConfig B>
class StageLoader {
  static constexpr PrefillConfig kChunked = B.chunk();
  static constexpr bool kHasEngine = B.wgmma != 0;

 public:
  LATHE_INLINE StageLoader(const BackwardParams& p, const Room<B>& room) : p_(p), room_(room) {}

  // A barrier must follow.
  LATHE_INLINE void begin() const {
    if constexpr (kHasEngine) {
      if (ptx::thread_index() < 2) ptx::init_barrier(barrier(ptx::thread_index()));
    }
  }

  // The block must have published what it last did to the stage.
  LATHE_INLINE void fetch(const Chunk& chunk, u32 panel, u32 turn) const {
    const int left = uniform(chunk.left);
    if (left == 0) return;
    const ValueStage stage = room_.stage(turn);
    const bool takes_boxes = kHasEngine && left >= kChunk && p_.scans.mapped != 0;
    if (!takes_boxes) {
      const bool is_first = room_.place.group == 0;
      rows(chunk, panel, !is_first)
          .template fetch<1>(is_first ? stage.values : stage.outputs, chunk);
    }
    if constexpr (kHasEngine) {
      if (room_.place.group == 1 && room_.place.warp == 2 && ptx::is_elected())
        start_engine(chunk, panel, turn, takes_boxes);
    } else {
      copy_snapshots(chunk, panel, turn);
    }
    ptx::commit_copies();
  }

  // For the thread's own copies, and for all of the engine's.
  LATHE_INLINE void wait(u32 turn) const {
    ptx::wait_for_copies<0>();
    if constexpr (kHasEngine) ptx::wait_for_phase(barrier(turn), turn / 2 % 2);
  }

 private:
  LATHE_INLINE u64* barrier(u32 turn) const { return room_.vectors().loads + turn % 2; }

  LATHE_INLINE Columns rows(const Chunk& chunk, u32 panel, bool of_gradient) const {
    return of_gradient ? outputs_of<kChunked>(p_.scans, chunk.head(), panel)
                       : values_of<kChunked>(p_.scans, chunk.head(), panel);
  }

  LATHE_INLINE void start_engine(const Chunk& chunk, u32 panel, u32 turn, bool takes_boxes) const {
    const ValueStage stage = room_.stage(turn);
    ptx::expect_bytes(barrier(turn), 2 * B.snapshot_bytes() + sizeof(Exponents) +
                                         (takes_boxes ? 2 * kPanelBytes : 0));
    ptx::load_bytes(room_.vectors().exponents + turn % 2, exponents_of<kChunked>(p_, chunk, panel),
                    sizeof(Exponents), barrier(turn));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::load_bytes((i == 0 ? stage.state : stage.gradient).start(),
                      snapshot_of<kChunked>(p_, chunk, panel, i != 0), B.snapshot_bytes(),
                      barrier(turn));
      if (!takes_boxes) continue;
      const Columns columns = rows(chunk, panel, i != 0);
      ptx::load_box((i == 0 ? stage.values : stage.outputs).start(), columns.map,
                    columns.corner(p_.scans.rule.sequences, chunk), barrier(turn));
    }
  }

  LATHE_INLINE void copy_snapshots(const Chunk& chunk, u32 panel, u32 turn) const {
    const ValueStage stage = room_.stage(turn);
    const bool is_first = room_.place.group == 0;
    const u32 byte = ptx::hidden(ptx::thread_index()) % kGroupThreads * kWordBytes;
    const char* from = snapshot_of<kChunked>(p_, chunk, panel, !is_first) + byte;
    char* to = (is_first ? stage.state : stage.gradient).start() + byte;
#pragma unroll
    for (int i = 0; i < B.snapshot_bytes(); i += kGroupThreads * kWordBytes)
      ptx::copy_async_past_l1(reinterpret_cast<Word*>(to + i), from + i, true);
    if (ptx::thread_index() == 0) {
      ptx::copy_async_past_l1(reinterpret_cast<Word*>(room_.vectors().exponents + turn % 2),
                              exponents_of<kChunked>(p_, chunk, panel), true);
    }
  }

  const BackwardParams& p_;
  const Room<B>& room_;
};

}  // namespace lathe::delta
