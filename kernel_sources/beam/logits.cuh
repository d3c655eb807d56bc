// Loads runs of a row. Rows need only their elements' alignment, and nothing outside one is read.
#pragma once

#include "beam/state.cuh"
#include "common/packed.cuh"

namespace lathe::beam {

// The loads and the shift are apart, so that several runs can be on their way at once.
template <DType T, int kVocabulary>
class RawRun {
 public:
  LATHE_INLINE void load(const char* row, u32 first) {
    const char* start = row + first * size_of(T);
    const u32 offset = reinterpret_cast<u64>(row) % kWordBytes;
    const bool inside = offset == 0
                            ? first + kRun <= kVocabulary
                            : size_of(T) == 2 && first > 0 && first + 2 * kRun <= kVocabulary;
    shift_ = inside ? offset : 0;
    if (inside) {
      words_[0] = ptx::load_word(start - offset);
      if (size_of(T) == 4 || offset != 0) words_[1] = ptx::load_word(start - offset + kWordBytes);
      return;
    }
    const auto run = Packed<T, kRun, false>::load(start, kVocabulary - static_cast<int>(first));
#pragma unroll
    for (int i = 0; i < 2 * size_of(T); ++i) words_[i / 4].part[i % 4] = run.part[i];
  }

  LATHE_INLINE void widen(float (&values)[kRun]) const {
    u32 parts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) parts[i] = words_[i / 4].part[i % 4];
    if (size_of(T) == 2 && shift_ != 0) {
#pragma unroll
      for (int i = 0; i < 6; ++i) parts[i] = pick(shift_ & 8, parts[i + 2], parts[i]);
#pragma unroll
      for (int i = 0; i < 5; ++i) parts[i] = pick(shift_ & 4, parts[i + 1], parts[i]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        parts[i] = ptx::funnel_right(parts[i], parts[i + 1], shift_ % 4 * 8);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = unpack<T>(parts, i);
  }

 private:
  // Between values, not between indices, which would move the array to the stack.
  LATHE_INLINE static u32 pick(u32 condition, u32 yes, u32 no) { return condition != 0 ? yes : no; }

  Word words_[2] = {};
  u32 shift_ = 0;
};

struct Row {
  const char* logits;
  const char* bias;

  LATHE_INLINE static Row of(const StepParams& p, u32 request, u32 row) {
    return {p.logits.at(request, row), p.bias.at(request, row)};
  }
};

template <ScanConfig C>
LATHE_INLINE void prefetch_segment(const Row& row, u32 first) {
  prefetch_within(row.logits + first * size_of(C.dtype),
                  smaller<u32>(C.vocabulary - first, C.segment_tokens()) * size_of(C.dtype));
}

template <ScanConfig C>
class Run {
 public:
  LATHE_INLINE void load(const Row& row, u32 first) {
    logits_.load(row.logits, first);
    if constexpr (C.bias != Bias::none) bias_.load(row.bias, first);
  }

  // `softmax` is what that takes, and `ranked` has any bias. Past the row's end both are -inf.
  LATHE_INLINE void widen(u32 first, float (&softmax)[kRun], float (&ranked)[kRun]) const {
    float bias[kRun];
    logits_.widen(softmax);
    if constexpr (C.bias != Bias::none) bias_.widen(bias);
    if (first + kRun > C.vocabulary) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i >= C.vocabulary % kRun || first >= C.vocabulary) softmax[i] = lowest();
      }
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      ranked[i] = C.bias == Bias::none ? softmax[i] : softmax[i] + bias[i];
      if (C.bias == Bias::before) softmax[i] = ranked[i];
    }
  }

 private:
  RawRun<C.dtype, C.vocabulary> logits_;
  RawRun<DType::f32, C.vocabulary> bias_;
};

// One token's ranked value. Reading and using it are two steps, so that other loads fit between.
template <ScanConfig C>
class TokenValue {
  using Logit = Packed<C.dtype, 1, false>;

 public:
  // It is -inf until it is read.
  LATHE_INLINE TokenValue() {
    const float none = lowest();
    logit_ = Logit::round(&none);
  }

  LATHE_INLINE void load(const Row& row, u32 token) {
    logit_ = Logit::load(row.logits + token * size_of(C.dtype));
    if constexpr (C.bias != Bias::none)
      bias_ = ptx::load(reinterpret_cast<const float*>(row.bias) + token);
  }

  LATHE_INLINE float ranked() const {
    const float logit = Logit{{ptx::hidden(logit_.part[0])}}[0];
    return C.bias == Bias::none ? logit : logit + bias_;
  }

 private:
  Logit logit_;
  float bias_ = 0;
};

LATHE_INLINE float max_over_warp(float value) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2)
    value = ptx::max(value, ptx::shuffle_xor(value, mask));
  return value;
}

}  // namespace lathe::beam
