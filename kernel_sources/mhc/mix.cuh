// R'[d] = post[d] x + sum over s of comb[s][d] R[s]. Without comb, that sum is R[d]. Every kernel
// that gives R' does it here, so they agree bit for bit.
#pragma once

#include "common/packed.cuh"
#include "mhc/mhc.h"

namespace lathe::mhc {

// The same word of each stream of one token.
template <Shape S>
struct Streams {
  static constexpr int kColumns = kWordBytes / size_of(S.dtype);

  Word words[S.streams];

  LATHE_INLINE float at(int stream, int column) const {
    return unpack<S.dtype>(words[stream].part, column);
  }

  LATHE_INLINE static Streams load(const Tokens& from, u32 token, u32 column) {
    Streams result;
#pragma unroll
    for (int s = 0; s < S.streams; ++s)
      result.words[s] = ptx::load_word(from.at(token, s) + size_of(S.dtype) * column);
    return result;
  }

  LATHE_INLINE void store(const Tokens& to, u32 token, u32 column) const {
    char* place = to.at(token) + size_of(S.dtype) * column;
#pragma unroll
    for (int s = 0; s < S.streams; ++s, place += to.stream_stride) ptx::store_word(place, words[s]);
  }

  LATHE_INLINE Word collapse(const float (&pre)[S.streams]) const {
    float u[kColumns];
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      u[column] = pre[0] * at(0, column);
#pragma unroll
      for (int s = 1; s < S.streams; ++s) u[column] = ptx::fma(pre[s], at(s, column), u[column]);
    }
    return pack<S.dtype>(u);
  }
};

template <Shape S>
struct Mixer {
  static constexpr int kN = S.streams;

  Packed<DType::f32, kN> post;
  Packed<DType::f32, kN * kN> comb;

  LATHE_INLINE Streams<S> mix(const Word& x, const Streams<S>& before) const {
    Streams<S> after;
#pragma unroll
    for (int column = 0; column < after.kColumns; column += 2) {
#pragma unroll
      for (int d = 0; d < kN; ++d) {
        float pair[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if constexpr (!S.has_comb()) {
            pair[i] =
                ptx::fma(post[d], unpack<S.dtype>(x.part, column + i), before.at(d, column + i));
            continue;
          }
          pair[i] = post[d] * unpack<S.dtype>(x.part, column + i);
#pragma unroll
          for (int s = 0; s < kN; ++s)
            pair[i] = ptx::fma(comb[s * kN + d], before.at(s, column + i), pair[i]);
        }
        pack_pair<S.dtype>(after.words[d].part, column, pair[0], pair[1]);
      }
    }
    return after;
  }
};

}  // namespace lathe::mhc
