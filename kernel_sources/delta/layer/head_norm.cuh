// The gated norm of one head of one token, by a team of lanes.
#pragma once

#include "common/packed.cuh"
#include "common/quantiser.cuh"
#include "delta/layer/layer.h"

namespace lathe::delta {

template <HeadNormConfig C>
class HeadNorm {
  static constexpr RuleShape kShape = C.shape;
  static constexpr QuantConfig kQuant = C.options.quant;

 public:
  using Row = Packed<kShape.dtype, kQuantColumns>;

  LATHE_INLINE explicit HeadNorm(const LayerParams& p) : p_(p), quantiser_(p.quant) {}

  // This many threads of every block call it, once.
  LATHE_INLINE void write_padding(u32 threads) const { quantiser_.write_padding(threads); }

  LATHE_INLINE static u32 column() { return ptx::thread_index() % C.lanes() * kQuantColumns; }
  LATHE_INLINE static bool has_columns() { return column() < kShape.value_dim; }

  LATHE_INLINE void load_weights() {
    weights_ =
        weights_.load(p_.norm_weight + column() * size_of(C.options.norm_weight), has_columns());
  }

  LATHE_INLINE Row normalised(const Row& results, const Row& gates) const {
    const Activations activations[] = {activations_of(gates)};
    const float factors[] = {factor_of(results)};
    Row rows[] = {results};
    scale_all(rows, factors, activations);
    return rows[0];
  }

  // In place. All rows' shuffles and exponentials come before any branch, so that they overlap.
  template <int kCount>
  LATHE_INLINE void normalise_prompts(Row (&results)[kCount], const Row (&gates)[kCount]) const {
    float factors[kCount];
    Activations activations[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      factors[i] = factor_of(results[i]);
      // Padding has results of zero, and gates that may hold anything.
      u32 bits = 0;
      for (const u32 pair : results[i].part) bits |= pair;
      activations[i] = activations_of(bits == 0 ? Row() : gates[i]);
    }
    scale_all(results, factors, activations);
  }

  // All lanes call it.
  LATHE_INLINE void store(const Row& result, u32 sequence, u32 token, u32 head, bool exists) const {
    const TokenView& out = p_.decode.rule.out;
    if (out.data != nullptr)
      result.store(out.at(sequence, token, head) + column() * size_of(kShape.dtype), exists);
    if constexpr (kQuant.is_on()) {
      const Word word{{result.part[0], result.part[1], result.part[2], result.part[3]}};
      const u32 largest =
          largest_over_lanes<larger(kQuant.group_lanes(), 1)>(largest_size_in<kShape.dtype>(word));
      const Sequences& all = p_.decode.rule.sequences;
      const u32 before = all.cu_seqlens.columns != 0 ? 0 : sequence * all.tokens;
      if (exists)
        quantiser_.store(word, largest, before + token, head * kShape.value_dim + column());
    }
  }

 private:
  struct Activations {
    float values[kQuantColumns];
  };

  LATHE_INLINE Activations activations_of(const Row& gates) const {
    Activations activations;
#pragma unroll
    for (int i = 0; i < kQuantColumns; ++i)
      activations.values[i] = (p_.sigmoid_gate != 0 ? 1 : gates[i]) * sigmoid(gates[i]);
    return activations;
  }

  LATHE_INLINE float factor_of(const Row& results) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kQuantColumns; ++i) squares = ptx::fma(results[i], results[i], squares);
    return ptx::rsqrt(sum_over_lanes<C.lanes()>(squares) * (1.0F / kShape.value_dim) + p_.eps);
  }

  template <int kCount>
  LATHE_INLINE void scale_all(Row (&rows)[kCount], const float (&factors)[kCount],
                              const Activations (&activations)[kCount]) const {
    if (p_.round_twice != 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) rows[i] = scaled<true>(rows[i], factors[i], activations[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) rows[i] = scaled<false>(rows[i], factors[i], activations[i]);
    }
  }

  template <bool kRoundsTwice>
  LATHE_INLINE Row scaled(const Row& results, float factor, const Activations& activations) const {
    float values[kQuantColumns];
#pragma unroll
    for (int i = 0; i < kQuantColumns; ++i) values[i] = results[i] * factor;
    if constexpr (kRoundsTwice) round_in_place(values);
#pragma unroll
    for (int i = 0; i < kQuantColumns; ++i) values[i] *= weights_[i];
    if constexpr (kRoundsTwice) round_in_place(values);
#pragma unroll
    for (int i = 0; i < kQuantColumns; ++i) values[i] *= activations.values[i];
    return Row::round(values);
  }

  LATHE_INLINE static void round_in_place(float (&values)[kQuantColumns]) {
    const Row rounded = Row::round(values);
#pragma unroll
    for (int i = 0; i < kQuantColumns; ++i) values[i] = rounded[i];
  }

  const LayerParams& p_;
  Quantiser<kQuant, kShape.dtype> quantiser_;
  Packed<C.options.norm_weight, kQuantColumns> weights_;
};

}  // namespace lathe::delta
