// R'[d] = post[d] x + sum over s of comb[s][d] R[s]. Without comb, that sum is R[d]. Every kernel
// that gives R' does it here, so they agree bit for bit.
#pragma once

#include "common/packed.cuh"
#include "mhc/mhc.h"

namespace lathe::mhc {

// The same eight columns of each stream of one token.
template <Shape S>
struct Streams {
  Word words[S.streams];

  LATHE_INLINE float at(int stream, int column) const {
    return unpack<S.dtype>(words[stream].part, column);
  }

  LATHE_INLINE static Streams load(const Tokens& from, u32 token, u32 column) {
    Streams result;
#pragma unroll
    for (int s = 0; s < S.streams; ++s)
      result.words[s] = ptx::load_word(from.at(token, s) + 2 * column);
    return result;
  }

  LATHE_INLINE void store(const Tokens& to, u32 token, u32 column) const {
#pragma unroll
    for (int s = 0; s < S.streams; ++s) ptx::store_word(to.at(token, s) + 2 * column, words[s]);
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
    for (int column = 0; column < kWordColumns; column += 2) {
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
