// Moves a group's 64 columns of V into its panels, and results out of them.
#pragma once

#include "delta/prefill/move.cuh"

namespace lathe::delta {

template <PrefillConfig C>
class ValueMover {
 public:
  LATHE_INLINE ValueMover(const PrefillParams& p, u32 group) : group_(group), boxes_(p, {group}) {}

  // Without the copy engine this needs no barrier: a thread overwrites only words that it stored.
  LATHE_INLINE void fetch(Panel to, const Columns& columns, const Chunk& chunk) {
    if (boxes_.takes(chunk)) {
      boxes_.start_loads(1, [&] { boxes_.template load<1>(to, columns, chunk); });
    } else [[unlikely]] {
      boxes_.finish_stores();
      columns.fetch<1>(to, chunk);
      ptx::commit_copies();
    }
  }

  // A wait for the thread's own copies would also wait for the box that it has just stored.
  LATHE_INLINE void wait(const Chunk& chunk) const {
    if (boxes_.takes(chunk)) {
      boxes_.wait_for_loads();
    } else [[unlikely]] {
      ptx::wait_for_copies<0>();
      sync_group(group_);
    }
  }

  LATHE_INLINE void store(Panel from, const Columns& columns, const Chunk& chunk) const {
    sync_group(group_);
    if (boxes_.takes(chunk)) {
      boxes_.store(from, columns, chunk);
    } else [[unlikely]] {
      Word words[PanelWords::kCount];
#pragma unroll
      for (int i = 0; i < PanelWords::kCount; ++i) words[i] = *PanelWords::in(from, i);
      if constexpr (C.moves_boxes()) ptx::fence_operands();  // a box may overwrite them
      columns.store(chunk, [&](int i) { return words[i]; });
    }
  }

  // The buffer that had the last chunk's V and O. With only one, it is also this chunk's.
  LATHE_INLINE Panel spare(Stage<C> stage) const {
    return stage.template after<1>().values(group_);
  }

  // The panel through which states are loaded and stored. Beside the copy engine it is one of its
  // own, since sharing one would take a fence each time.
  LATHE_INLINE Panel passage(Stage<C> stage) const {
    if (!C.moves_boxes()) return spare(stage);
    return {C.passages_offset() + group_ * kPanelBytes / 2};
  }

  LATHE_INLINE const BoxMover<C>& boxes() const { return boxes_; }

 private:
  u32 group_;
  BoxMover<C> boxes_;
};

}  // namespace lathe::delta
