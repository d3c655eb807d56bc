// Moves a chunk's panels between tensors and shared memory, for one group.
//
// The copy engine takes whole chunks where it can, which costs one thread a few instructions. All
// threads share a ragged chunk, whose missing rows are the next sequence's.
#pragma once

#include "delta/prefill/chunk.cuh"

namespace lathe::delta {

// Some columns of a tensor.
struct Columns {
  const TokenView& view;
  const TensorMap& map;
  u32 head;
  int first;
  int count;  // from there to the tensor's last

  LATHE_INLINE bool has_word(int panel) const {
    return count >= (panel + 1) * kPanelSide ||
           static_cast<int>(ptx::hidden(PanelWords::column())) + panel * kPanelSide < count;
  }

  // Where the map has one of the chunk's panels.
  LATHE_INLINE Corner corner(const Sequences& all, const Chunk& chunk, int panel = 0) const {
    return {{static_cast<u32>(first + panel * kPanelSide), head, static_cast<u32>(chunk.first),
             all.cu_seqlens.columns != 0 ? 0 : chunk.sequence()}};
  }

  // Calls visit(i, address, whether the chunk has that row) for the thread's words of a panel.
  template <class Visit>
  LATHE_INLINE void for_each_word(const Chunk& chunk, const Visit& visit) const {
    const int row = static_cast<int>(ptx::hidden(PanelWords::row(0)));
    char* address = view.at(ptx::hidden(chunk.sequence()), chunk.first + row, ptx::hidden(head)) +
                    2 * (first + ptx::hidden(PanelWords::column()));
    const int rows = chunk.left - row;
#pragma unroll
    for (int i = 0; i < PanelWords::kCount; ++i) {
      visit(i, address, i * PanelWords::kRowStep < rows);
      address += PanelWords::kRowStep * view.token_stride;
    }
  }

  // Starts the copies. What the chunk or the tensor lacks becomes zero.
  template <int kPanels>
  LATHE_INLINE void fetch(Panel to, const Chunk& chunk) const {
    for_each_word(chunk, [&](int i, const char* from, bool has_row) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy_async_past_l1(PanelWords::in(to, i, panel), from + panel * kPanelRowBytes,
                                has_row && has_word(panel));
      }
    });
  }

  // The group must have published the panels.
  template <int kPanels>
  LATHE_INLINE void store_panels(Panel from, const Chunk& chunk) const {
    for_each_word(chunk, [&](int i, char* to, bool has_row) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (has_row && has_word(panel))
          ptx::store_word(to + panel * kPanelRowBytes, *PanelWords::in(from, i, panel));
      }
    });
  }

  template <class WordAt>
  LATHE_INLINE void store(const Chunk& chunk, const WordAt& word_at) const {
    for_each_word(chunk, [&](int i, char* to, bool has_row) {
      if (has_row && has_word(0)) ptx::store_word(to, word_at(i));
    });
  }
};

// With a decay for each channel, each head has prepared queries and keys of its own.
template <PrefillConfig C>
LATHE_INLINE Columns queries_of(const PrefillParams& p, u32 head, bool ready = C.prepared != 0) {
  const u32 count = ready && C.shape.channel_decay != 0 ? C.shape.heads() : C.shape.query_heads;
  return {ready ? p.ready_q : p.rule.q, p.q_map, p.rule.head_in(count, head, C.shape.heads()), 0,
          C.shape.key_dim};
}

template <PrefillConfig C>
LATHE_INLINE Columns keys_of(const PrefillParams& p, u32 head, bool ready = C.prepared != 0) {
  const u32 count = ready && C.shape.channel_decay != 0 ? C.shape.heads() : C.shape.key_heads;
  return {ready ? p.ready_k : p.rule.k, ready ? p.ready_k_map : p.k_map,
          p.rule.head_in(count, head, C.shape.heads()), 0, C.shape.key_dim};
}

// They follow the others, as further heads.
template <PrefillConfig C>
LATHE_INLINE Columns lasting_keys_of(const PrefillParams& p, u32 head) {
  return {p.ready_k, p.ready_k_map, C.shape.heads() + head, 0, C.shape.key_dim};
}

// How many of V's columns, or of a state's rows, there are from a block's panel on. It may be
// negative, and need not be exact past the block's own.
template <PrefillConfig C>
LATHE_INLINE int values_from(u32 panel) {
  constexpr int kBlock = (C.sums_values() ? C.summed_panels() : C.groups) * kChunk;
  if (C.shape.value_dim % kBlock == 0 && C.scans == 0) return kBlock;
  return C.shape.value_dim - static_cast<int>(panel * kChunk);
}

template <PrefillConfig C>
LATHE_INLINE Columns values_of(const PrefillParams& p, u32 head, u32 panel) {
  return {p.rule.v, p.v_map, p.rule.head_in(C.shape.value_heads, head, C.shape.heads()),
          static_cast<int>(panel * kChunk), values_from<C>(panel)};
}

template <PrefillConfig C>
LATHE_INLINE Columns outputs_of(const PrefillParams& p, u32 head, u32 panel) {
  return {p.rule.out, p.out_map, head, static_cast<int>(panel * kChunk), values_from<C>(panel)};
}

// A group's use of the copy engine. Batches of loads alternate between two barriers, so the leader
// may start one before every warp has seen the last one end.
template <PrefillConfig C>
class BoxMover {
 public:
  LATHE_INLINE BoxMover(const PrefillParams& p, GroupPlace place)
      : p_(p),
        group_(place.group),
        leads_(place.warp == (place.group < C.groups ? 1 : kFirstWithoutGates)),
        least_(p.mapped != 0 ? kChunk : ~0U) {}

  LATHE_INLINE bool takes(const Chunk& chunk) const {
    return C.moves_boxes() && static_cast<u32>(chunk.left) >= least_;
  }

  // `start` calls load() for this many panels, which the leader's stores may still be reading.
  template <class Start>
  LATHE_INLINE void start_loads(int panels, const Start& start) {
    ++batch_;
    as_leader([&] {
      if (group_ < C.groups) ptx::wait_for_stored_boxes();
      ptx::expect_bytes(barrier(), panels * kPanelBytes);
      start();
    });
  }

  template <int kPanels>
  LATHE_INLINE void load(Panel to, const Columns& columns, const Chunk& chunk) const {
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      ptx::load_box((to + i).start(), columns.map, columns.corner(p_.rule.sequences, chunk, i),
                    barrier());
  }

  // Waits for the batch that was started last.
  LATHE_INLINE void wait_for_loads() const {
    if constexpr (C.moves_boxes()) ptx::wait_for_phase(barrier(), batch_ / 2 % 2);
  }

  // The panel must have been published.
  LATHE_INLINE void store(Panel from, const Columns& columns, const Chunk& chunk) const {
    as_leader([&] {
      ptx::store_box(from.start(), columns.map, columns.corner(p_.rule.sequences, chunk));
    });
  }

  // Lets all threads write to panels that were stored.
  LATHE_INLINE void finish_stores() const {
    if constexpr (C.moves_boxes()) {
      as_leader([] { ptx::wait_for_stored_boxes(); });
      sync_group(group_);
    }
  }

  // Lets all threads overwrite what was stored, or tell other blocks that they may.
  LATHE_INLINE void land_stores() const {
    as_leader([] { ptx::wait_for_landed_boxes(); });
    sync_group(group_);
  }

 private:
  static constexpr int kFirstWithoutGates = 2;  // of a helper's warps

  template <class Do>
  LATHE_INLINE void as_leader(const Do& act) const {
    if constexpr (C.moves_boxes()) {
      if (leads_ && ptx::is_elected()) act();
    }
  }

  LATHE_INLINE u64* barrier() const { return Barriers<C>::get().loads[group_] + batch_ % 2; }

  const PrefillParams& p_;
  u32 group_;
  bool leads_;
  u32 least_;        // tokens of a chunk that it takes
  u32 batch_ = ~0U;  // the phase before the first counts as over
};

}  // namespace lathe::delta
