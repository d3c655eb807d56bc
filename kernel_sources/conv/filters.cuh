// The convolution's weights, in registers.
#pragma once

#include "common/packed.cuh"
#include "conv/conv.h"

namespace lathe::conv {

// The filters of N neighbouring channels.
template <ConvConfig C, int N>
class Filters {
  static constexpr ConvShape kShape = C.shape;
  // NVRTC 12.4 to 12.6 reject a conditional between an enumerator and a template argument's member.
  static constexpr DType kGivenBias = kShape.bias;
  static constexpr DType kBias = kGivenBias == DType::none ? DType::f32 : kGivenBias;

 public:
  LATHE_INLINE void load(const ConvParams& p, int channel) {
    const int count = kShape.channels - channel;
    weights_ = weights_.load(p.weight + channel * (kShape.width * size_of(kShape.weight)),
                             count * kShape.width);
    if (kShape.bias != DType::none) bias_ = bias_.load(p.bias + channel * size_of(kBias), count);
  }

  // input(j) is the j-th oldest input of channel i.
  template <class Input>
  LATHE_INLINE float apply(int i, const Input& input) const {
    float sum = bias_[i];
#pragma unroll
    for (int j = 0; j < kShape.width; ++j) {
      sum = ptx::fma(weights_[i * kShape.width + j], input(j), sum);
    }
    return kShape.silu != 0 ? sum * sigmoid(sum) : sum;
  }

 private:
  Packed<kShape.weight, N * kShape.width, C.aligned != 0> weights_;
  Packed<kBias, N, C.aligned != 0> bias_;
};

// How far a channel lies from a token's first one.
template <ConvConfig C>
LATHE_INLINE auto channel_offset(const TokenView& view, int channel) {
  if constexpr (C.shape.channels_first != 0) {
    return channel * view.head_stride;
  } else {
    return channel * size_of(C.shape.dtype);
  }
}

}  // namespace lathe::conv
