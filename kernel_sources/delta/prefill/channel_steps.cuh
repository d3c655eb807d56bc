// A chunk's decays for each channel, as panels of log2 alpha in fp16, and their sums over tokens.
//
// A decay between two tokens is exp2 of the sum of the steps between them. All steps have one sign,
// so such a sum is as precise as they are. The tensor cores add them up, with a mask of zeros and
// ones for the left operand.
#pragma once

#include "common/packed.cuh"
#include "delta/prefill/convert.cuh"
#include "delta/prefill/gates.cuh"

namespace lathe::delta {

// Steps are stored times this, which brings kLeastLog2 to the edge of fp16's range.
constexpr float kStepScale = 512;

// Eight neighbouring numbers of a gate, as they were loaded.
struct GateWords {
  Word words[2];

  LATHE_INLINE static GateWords at(const GateView& gate, const char* row, u32 column, bool exists) {
    const bool is_wide = gate.dtype == DType::f32;
    const char* address = row + column * (is_wide ? 4 : 2);
    GateWords loaded{};
    if (exists) loaded.words[0] = ptx::load_word(address);
    if (exists && is_wide) loaded.words[1] = ptx::load_word(address + kWordBytes);
    return loaded;
  }

  template <DType T>
  LATHE_INLINE void widen_from(float* values) const {
    constexpr int kEach = kWordBytes / size_of(T);
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] = unpack<T>(words[e / kEach].part, e % kEach);
  }

  template <int kCount>
  LATHE_INLINE static void widen(const GateWords* all, DType dtype, float* values) {
    if (dtype == DType::f32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) all[i].template widen_from<DType::f32>(values + 8 * i);
    } else if (dtype == DType::bf16) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) all[i].template widen_from<DType::bf16>(values + 8 * i);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) all[i].template widen_from<DType::f16>(values + 8 * i);
    }
  }
};

template <PrefillConfig C>
LATHE_INLINE void prefetch_channel_gates(const Gates& gates, const Chunk& chunk) {
  const GateView& g = gates.views[Gates::kG];
  const int thread = static_cast<int>(ptx::hidden(ptx::thread_index()) % kGroupThreads);
  if (thread / 2 >= chunk.left) return;
  const char* row = g.view.at(chunk.sequence(), chunk.first + thread / 2, chunk.head());
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int byte = (2 * i + thread % 2) * 128;
    if (byte < C.shape.key_dim * (g.dtype == DType::f32 ? 4 : 2)) ptx::prefetch_line(row + byte);
  }
}

// A thread's PanelWords of one panel of g. Loading and using them are two steps, so that other work
// fits between them.
template <PrefillConfig C>
class ChannelSteps {
 public:
  LATHE_INLINE ChannelSteps(const Gates& gates, const Chunk& chunk, u32 panel)
      : gates_(gates), column_(panel * kPanelSide + ptx::hidden(PanelWords::column())) {
    const GateView& g = gates.views[Gates::kG];
    const int row = static_cast<int>(ptx::hidden(PanelWords::row(0)));
    rows_ = column_ < C.shape.key_dim ? chunk.left - row : 0;
    const char* first = g.view.at(chunk.sequence(), chunk.first + row, chunk.head());
#pragma unroll
    for (int i = 0; i < PanelWords::kCount; ++i)
      g_[i] =
          GateWords::at(g, first + i * PanelWords::kRowStep * g.view.token_stride, column_, has(i));
    const GateView& bias = gates.views[Gates::kDtBias];
    bias_ = GateWords::at(bias, bias.view.at(0, 0, chunk.head()), column_,
                          bias.dtype != DType::none && column_ < C.shape.key_dim);
    a_log_ = GateValue::at(gates.views[Gates::kALog], 0, 0, chunk.head());
  }

  LATHE_INLINE bool has(int word) const { return word * PanelWords::kRowStep < rows_; }
  LATHE_INLINE u32 column() const { return column_; }
  LATHE_INLINE float rate() const { return ptx::exp(a_log_.value(gates_.views[Gates::kALog])); }

  // Calls visit(first word, its values of g plus any dt_bias) for kCount words at a time, and uses
  // them up. Fewer make less code, for a kernel that would outgrow the instruction cache.
  template <int kCount, class Visit>
  LATHE_INLINE void for_each_word(const Visit& visit) {
    float bias[8];
    GateWords::widen<1>(&bias_, gates_.views[Gates::kDtBias].dtype, bias);
#pragma unroll 1
    for (int first = 0; first < PanelWords::kCount; first += kCount) {
      float values[8 * kCount];
      GateWords::widen<kCount>(g_, gates_.views[Gates::kG].dtype, values);
#pragma unroll
      for (int i = 0; i < 8 * kCount; ++i) values[i] += bias[i % 8];
      visit(first, values);
#pragma unroll
      for (int later = kCount; later < PanelWords::kCount; ++later) g_[later - kCount] = g_[later];
    }
  }

  // Tokens and channels that are missing do not decay.
  template <int kCount = PanelWords::kCount>
  LATHE_INLINE FiniteCheck store(Panel to) {
    FiniteCheck check;
    for_each_word<kCount>([&](int first, float(&values)[8 * kCount]) {
      make_steps(values);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Word steps = has(first + i) ? pack<DType::f16>(values + 8 * i) : Word{};
        *PanelWords::in(to, first + i) = steps;
        check.add(steps.part);
      }
    });
    return check;
  }

 private:
  template <int kValues>
  LATHE_INLINE void make_steps(float (&values)[kValues]) const {
    const auto change = [&](const auto& step_for) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] = step_for(values[i]);
    };
    constexpr float kLargest = -kLeastLog2 * kStepScale;
    if (gates_.form == GateForm::bounded) {
      const float slope = -kLog2E * rate();
      const float bound = kLog2E * kStepScale * gates_.lower_bound;
      change([&](float a) {
        return ptx::clamp_size(bound * ptx::reciprocal(1 + ptx::exp2(slope * a)), kLargest);
      });
    } else if (gates_.form == GateForm::raw) {
      const float factor = -kLog2E * kStepScale * rate();
      change([&](float a) { return ptx::clamp_size(factor * quick_softplus(a), kLargest); });
    } else {
      if (gates_.form == GateForm::linear) change([](float alpha) { return ptx::log(alpha); });
      change([](float g) { return kStepScale * checked_log2(kLog2E * g); });
    }
  }

  const Gates& gates_;
  u32 column_;
  int rows_;  // from the thread's first on
  GateWords g_[PanelWords::kCount];
  GateWords bias_;
  GateValue a_log_;
};

// The masks that add up steps would spread a NaN to earlier tokens. In its token's key, it stays.
LATHE_INLINE void move_nan_to_keys(Panel steps, Panel keys) {
  ptx::sync_warp();  // other lanes have converted these keys
#pragma unroll 1
  for (int i = 0; i < PanelWords::kCount; ++i) {
    if (FiniteCheck::clear(PanelWords::in(steps, i)->part)) PanelWords::in(keys, i)->part[0] = ~0U;
  }
}

// Converts Q and K while g is on its way.
template <PrefillConfig C>
LATHE_INLINE void convert_keys_and_steps(const RuleParams& p, Stage<C> stage, const Chunk& chunk) {
  ptx::sync_warp();
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    ChannelSteps<C> steps(p.gates, chunk, i);
    if (i == 0 || !C.sums_values()) convert<C>(stage.k() + i * C.key_panels(), p.l2norm != 0);
    if (i < C.key_panels() && steps.store(stage.lasting_k() + i).fails()) [[unlikely]]
      move_nan_to_keys(stage.lasting_k() + i, stage.k() + i);
  }
}

// The lane's part of an 8x8 mask. It adds up the steps of the tokens j for which takes(i, j).
template <class Takes>
LATHE_INLINE u32 step_mask(const Takes& takes) {
  const u32 row = ptx::hidden(lane_index()) / 4;
  const u32 column = Sums::column(0);
  return ptx::round_to_f16_pair(takes(row, column) ? 1 / kStepScale : 0,
                                takes(row, column + 1) ? 1 / kStepScale : 0);
}

// Tokens meet where a run of 2 `half` tokens is halved. Those of its second half decay from there
// up to themselves, and those of the first from themselves up to there. So no factor is above 1,
// and none depends on a token later than both.
constexpr bool lies_towards_middle(u32 half, u32 token, u32 other) {
  return (token ^ other) < half && ((token & half) != 0 ? other <= token : other > token);
}

}  // namespace lathe::delta
