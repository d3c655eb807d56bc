// Brings each chunk's Q, K and gates into shared memory, ready for the tensor cores.
#pragma once

#include "delta/gates.cuh"
#include "delta/prefill_pipeline.cuh"

namespace lathe::delta {

struct Chunk {
  static constexpr u32 kHeads = 1024;  // the most that there may be

  u32 stream;  // sequence and head, in one register
  int first;   // token
  int left;    // tokens in the segment from there on; zero past the block's last chunk

  LATHE_INLINE u32 sequence() const { return stream / kHeads; }
  LATHE_INLINE u32 head() const { return stream % kHeads; }
};

// Walks the chunks of all of a block's work.
template <PrefillConfig C>
class ChunkCursor {
 public:
  LATHE_INLINE explicit ChunkCursor(const PrefillParams& p) : p_(p), count_(Work<C>::count(p)) {}

  LATHE_INLINE Chunk after(Chunk chunk) {
    chunk.first += kChunk;
    chunk.left = larger(chunk.left - kChunk, 0);
#pragma unroll 1
    for (; chunk.left == 0 && number_ < count_; number_ += p_.blocks) {
      const Work<C> work(p_, number_);
      const Segment& segment = work.segment;
      chunk = {uniform(segment.sequence * Chunk::kHeads + work.head), uniform(segment.first),
               uniform(work.runs() ? segment.length : 0)};
      if (C.prefetch != 0 && C.summarises == 0 && number_ != ptx::block_index())
        prefetch_state(work);
    }
    return chunk;
  }

 private:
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
};

// One warp works out a chunk's gates, two tokens to a lane.
template <PrefillConfig C>
class ChunkGates {
 public:
  LATHE_INLINE void fetch(const Gates& gates, const Chunk& chunk) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 token = chunk.first + smaller(own_token(i), chunk.left - 1);
      g_[i] = GateValue::at(gates.views[Gates::kG], chunk.sequence(), token, chunk.head());
      beta_[i] = GateValue::at(gates.views[Gates::kBeta], chunk.sequence(), token, chunk.head());
    }
    parameter_ = GateValue::at(own_parameter(gates), 0, 0, chunk.head());
  }

  // Tokens past the end neither decay nor write.
  LATHE_INLINE void finish(const Gates& gates, const Chunk& chunk, ChunkVectors& vectors) const {
    // Far enough to forget a state, and near enough for sums to stay precise. NaN passes.
    constexpr float kLeastLog2 = -60;
    const u32 parameter = ptx::bits_of(parameter_.value(own_parameter(gates)));
    const float a_log = ptx::float_from_bits(ptx::shuffle(parameter, 0));
    const float dt_bias = ptx::float_from_bits(ptx::shuffle(parameter, 1));
    Pair steps;
    Pair beta;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const GateValues given{{g_[i].value(gates.views[Gates::kG]),
                              beta_[i].value(gates.views[Gates::kBeta]), a_log, dt_bias}};
      const float step = larger(given.log2_alpha(gates), kLeastLog2);
      steps.values[i] = own_token(i) < chunk.left ? step : 0;
      beta.values[i] = own_token(i) < chunk.left ? given.beta(gates) : 0;
    }
    const int lane = static_cast<int>(lane_index());
    const auto from_lane = [](float value, int source) {
      return ptx::float_from_bits(ptx::shuffle(ptx::bits_of(value), source));
    };
    float sum = steps.values[0] + steps.values[1];
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const float before = from_lane(sum, lane - step);
      sum += lane >= step ? before : 0;
    }
    const Pair c{{sum - steps.values[1], sum}};
    const float total = from_lane(sum, kWarpSize - 1);

    vectors.log2_decay.pairs[lane] = c;
    vectors.beta.pairs[lane] = beta;
    vectors.from_start.pairs[lane] = {{ptx::exp2(c.values[0]), ptx::exp2(c.values[1])}};
    vectors.to_end.pairs[lane] = {{ptx::exp2(total - c.values[0]), ptx::exp2(total - c.values[1])}};
  }

 private:
  LATHE_INLINE static int own_token(int i) { return 2 * static_cast<int>(lane_index()) + i; }
  LATHE_INLINE static const GateView& own_parameter(const Gates& gates) {
    return gates.views[Gates::kALog + lane_index() % 2];
  }

  GateValue g_[2];
  GateValue beta_[2];
  GateValue parameter_;
};

template <PrefillConfig C>
LATHE_INLINE void fetch_keys(const RuleParams& p, const Chunk& chunk, Stage<C> stage) {
  const auto fetch = [&](Panel to, const TokenView& view, u32 heads) {
    const char* first =
        view.at(chunk.sequence(), chunk.first, p.head_in(heads, chunk.head(), C.shape.heads()));
    PanelWords::fetch<C.key_panels()>(to, first, view.token_stride, chunk.left, C.shape.key_dim);
  };
  if (chunk.left > 0) {
    fetch(stage.k(), p.k, C.shape.key_heads);
    if (C.summarises == 0) fetch(stage.q(), p.q, C.shape.query_heads);
  }
  ptx::commit_copies();
}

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

template <PrefillConfig C>
class Loader {
 public:
  LATHE_INLINE explicit Loader(const PrefillParams& p) : rule_(p.rule), cursor_(p) {
    if constexpr (C.ahead != 0) {
      newest_ = cursor_.after(newest_);
      fetch_keys<C>(rule_, newest_, {});
    }
  }

  // The stages from this one on must be free. Returns whether there was another chunk.
  LATHE_INLINE bool load_next(Stage<C> stage) {
    const Chunk older = newest_;
    newest_ = cursor_.after(newest_);
    const Chunk chunk = C.ahead != 0 ? older : newest_;
    const bool has_gates = uniform(warp_in_group()) == 0 && chunk.left > 0;
    ChunkGates<C> gates;
    if (has_gates) gates.fetch(rule_.gates, chunk);
    fetch_keys<C>(rule_, newest_, stage.after(C.ahead));
    if (ptx::thread_index() % kGroupThreads == 0) stage.vectors().exists = chunk.left > 0;
    if (chunk.left == 0) return false;

    ptx::wait_for_copies<C.ahead>();
#pragma unroll 1
    for (int i = 0; i < 2 - C.summarises; ++i) {
      if (rule_.l2norm != 0) {
        convert_keys<C, true>(stage.k() + i * C.key_panels());
      } else if (C.shape.dtype != DType::f16) {
        convert_keys<C, false>(stage.k() + i * C.key_panels());
      }
    }
    if (has_gates) gates.finish(rule_.gates, chunk, stage.vectors());
    Products<C.wgmma != 0>::publish();
    return true;
  }

 private:
  const RuleParams& rule_;
  ChunkCursor<C> cursor_;
  Chunk newest_{};
};

}  // namespace lathe::delta
