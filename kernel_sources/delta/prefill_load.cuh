// Brings each chunk's Q, K and gates into shared memory, ready for the tensor cores.
#pragma once

#include "delta/prefill_gates.cuh"

namespace lathe::delta {

// To fp16, in place. A thread takes the words that it fetched, and eight lanes have a row.
template <PrefillConfig C, bool kNormalises>
LATHE_INLINE void convert_keys(Panel keys) {
  constexpr int kPanels = C.key_panels();
  constexpr int kRows = kPanels <= 2 && !kNormalises ? 2 : 1;  // at a time
#pragma unroll
  for (int first = 0; first < PanelWords::kCount; first += kRows) {
    Word words[kRows * kPanels];
#pragma unroll
    for (int i = 0; i < kRows * kPanels; ++i)
      words[i] = *PanelWords::in(keys + i % kPanels, first + i / kPanels);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float values[8 * kPanels];
#pragma unroll
      for (int e = 0; e < 8 * kPanels; ++e)
        values[e] = unpack<C.shape.dtype>(words[row * kPanels + e / 8].part, e % 8);
      if constexpr (kNormalises) {
        float squares = 0;
#pragma unroll
        for (const float value : values) squares = ptx::fma(value, value, squares);
        const float norm = ptx::rsqrt(sum_over_lanes<8>(squares) + kL2NormEps);
#pragma unroll
        for (float& value : values) value *= norm;
      }
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        *PanelWords::in(keys + panel, first + row) = pack<DType::f16>(values + 8 * panel);
      }
    }
  }
}

// Walks the chunks of all of a block's work.
template <PrefillConfig C>
class Loader {
 public:
  LATHE_INLINE explicit Loader(const PrefillParams& p) : p_(p), count_(Work<C>::count(p)) {
    if constexpr (C.ahead != 0) fetch_next({});
  }

  // The stages from this one on must be free. Returns whether there was another chunk.
  LATHE_INLINE bool load_next(Stage<C> stage) {
    if constexpr (C.ahead == 0) fetch_next(stage);
    const bool exists = newest_.left > 0;
    const ChunkGates gates(p_.rule.gates, newest_);
    if constexpr (C.ahead != 0) fetch_next(stage.after(1));
    if (ptx::thread_index() % kGroupThreads == 0) stage.vectors().exists = exists;
    if (!exists) return false;

    ptx::wait_for_copies<C.ahead>();
#pragma unroll 1
    for (int i = 0; i < 2 - C.summarises; ++i) {
      if (p_.rule.l2norm != 0) {
        convert_keys<C, true>(stage.k() + i * C.key_panels());
      } else if (C.shape.dtype != DType::f16) {
        convert_keys<C, false>(stage.k() + i * C.key_panels());
      }
    }
    gates.finish(stage.vectors());
    Products<C.wgmma != 0>::publish();
    return true;
  }

 private:
  LATHE_INLINE void fetch_next(Stage<C> stage) {
    newest_.first += kChunk;
    newest_.left = larger(newest_.left - kChunk, 0);
#pragma unroll 1
    for (; newest_.left == 0 && number_ < count_; number_ += p_.blocks) begin({p_, number_});
    const auto fetch = [&](Panel to, char*& from, const TokenView& view) {
      PanelWords::fetch<C.key_panels()>(to, from, view.token_stride, newest_.left, C.shape.key_dim);
    };
    if (newest_.left > 0) {
      fetch(stage.k(), k_, p_.rule.k);
      if (C.summarises == 0) fetch(stage.q(), q_, p_.rule.q);
    }
    ptx::commit_copies();
  }

  LATHE_INLINE void begin(const Work<C>& work) {
    const Segment& segment = work.segment;
    newest_ = {uniform(segment.sequence * Chunk::kHeads + work.head), uniform(segment.first),
               uniform(work.runs() ? segment.length : 0)};
    const auto own = [&](const TokenView& view, u32 heads) {
      const u32 head = p_.rule.head_in(heads, work.head, C.shape.heads());
      return PanelWords::own(view, segment, head, 0);
    };
    k_ = own(p_.rule.k, C.shape.key_heads);
    q_ = own(p_.rule.q, C.shape.query_heads);
    if (C.prefetch != 0 && C.summarises == 0 && number_ != ptx::block_index()) prefetch_state(work);
  }

  LATHE_INLINE void prefetch_state(const Work<C>& work) const {
    if (ptx::thread_index() % kGroupThreads != 0 || work.segment.source == kNoSlot ||
        is_cut(work.segment))
      return;
    const u32 row = work.first_panel * kChunk;
    ptx::prefetch_to_l2(
        state_row<C.shape>(p_.rule.sequences.source, work.segment.source, work.head, row),
        smaller<u32>(C.groups * kChunk, C.shape.value_dim - row) * C.shape.state_row_bytes());
  }

  const PrefillParams& p_;
  u32 count_;
  u32 number_ = ptx::block_index();
  Chunk newest_{};
  char* k_ = nullptr;
  char* q_ = nullptr;
};

}  // namespace lathe::delta
