// Reduces a warp's 32 columns of a tile to its tokens' sums. Lane 4g + q has columns 8q to 8q + 7:
// of token g, and of row g in each group of fn's rows. A sum does not care for the order of its
// terms, so both serve as the tensor cores' operands in the order that they are loaded.
//
// For the tensor cores, each weight is split into two numbers of the streams' dtype, which become
// the upper and lower half of the left operand. That is more exact than TF32, and needs no
// unpacking.
#pragma once

#include "common/packed.cuh"
#include "mhc/mix.cuh"

namespace lathe::mhc {

// A thread's place in its tile and among the columns.
template <ProjectConfig C>
struct Place {
  u32 thread = ptx::thread_index();
  u32 warp = thread / kWarpSize;
  u32 g = thread % kWarpSize / 4;
  u32 q = thread % 4;
  u32 split = ptx::block_index() % C.splits;
  u32 warp_column = split * C.columns() + warp * kWarpColumns;
  u32 column = warp_column + q * kWordColumns;

  LATHE_INLINE static bool exists(u32 column) {
    return C.splits * C.columns() == C.shape.hidden || column < C.shape.hidden;
  }
};

LATHE_INLINE Word* shared_words(int first) {
  return reinterpret_cast<Word*>(ptx::shared_memory()) + first;
}

template <ProjectConfig C>
class Projector {
  static constexpr Shape kShape = C.shape;
  static constexpr int kGroups = kShape.row_groups();
  static constexpr int kHeld = C.held_groups();
  static constexpr int kN = kShape.streams;
  static constexpr bool kScales = kShape.dtype == DType::f16;

 public:
  // What goes to shared memory is left in copies that the caller commits.
  LATHE_INLINE void load(const char* fn, const Place<C>& place) {
    const auto start = [&](int group, int stream) {
      return reinterpret_cast<const Select<kShape.fn == DType::f32, float, u16>*>(fn) +
             ((group * kGroupRows + place.g) * kN + stream) * kShape.hidden;
    };
#pragma unroll
    for (int group = kGroups - 1; group >= 0; --group) {
      const bool has_row = kShape.rows() % kGroupRows == 0 || place.g < kShape.rows();
#pragma unroll
      for (int i = 0; i < 2 * kN; ++i) {
        if constexpr (kShape.fn != DType::f32) {
          (group < kHeld ? held_[group][i] : stored(group, i)[place.thread]) =
              widened(start(group, i / 2) + place.column + i % 2 * 4,
                      has_row && place.exists(place.column));
        } else if (group < kHeld) {
          held_[group][i] = {};
          if (has_row && place.exists(place.column))
            held_[group][i] = ptx::load_word(start(group, i / 2) + place.column + i % 2 * 4);
        } else {
          // Lanes copy for each other, so that each request covers whole sectors.
          const u32 word = i % 2 * 4 + place.q;
          const u32 column = place.warp_column + 4 * word;
          Word* slot = stored(group, i / 2 * 2 + word % 2) + place.thread - place.q + word / 2;
          ptx::copy_async_past_l1(slot, start(group, i / 2) + column, place.exists(column));
        }
      }
    }
  }

  // Once, after the loads.
  LATHE_INLINE void settle(const Place<C>& place) {
    if constexpr (C.fma == 0) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float scale = kScales ? choose_scale(group, place) : 1;
#pragma unroll
        for (int word = 0; word < 2 * kN; ++word) {
          (group < kHeld ? held_[group][word] : stored(group, word)[place.thread]) =
              in_halves(weights(group, word, place), scale);
        }
      }
    }
  }

  // `partials` is the warp's [sum words, tokens]. The tile has `count` tokens.
  LATHE_INLINE void reduce(const Streams<kShape>& streams, u32 count, const Place<C>& place,
                           Word* partials) const {
    Word* rows = partials + kShape.gram_words() * kTile;
    if constexpr (C.fma != 0) {
#pragma unroll 1
      for (u32 token = 0; token < count; ++token) project_token(streams, token, place, rows);
    } else {
      project_tile(streams, place, rows);
    }
    multiply_streams(streams, place, partials);
  }

 private:
  LATHE_INLINE static Word* stored(int group, u32 word) {
    return shared_words(C.weights_at()) + ((group - kHeld) * 2 * kN + word) * C.threads();
  }

  // Four weights of 16 bits, as fp32.
  LATHE_INLINE static Word widened(const u16* first, bool exists) {
    const auto four =
        Packed<kShape.fn, 4>::load(reinterpret_cast<const char*>(first), exists ? 4 : 0);
    Word word;
#pragma unroll
    for (int i = 0; i < 4; ++i) word.part[i] = ptx::bits_of(four[i]);
    return word;
  }

  LATHE_INLINE Word weights(int group, int word, const Place<C>& place) const {
    return group < kHeld ? held_[group][word] : stored(group, word)[place.thread];
  }

  // A power of two that puts the row's largest weight near the top of fp16's range.
  LATHE_INLINE float choose_scale(int group, const Place<C>& place) {
    float most = 0;
#pragma unroll
    for (int word = 0; word < 2 * kN; ++word) {
      const Word four = weights(group, word, place);
#pragma unroll
      for (const u32 bits : four.part) most = ptx::max_size(most, ptx::float_from_bits(bits));
    }
    most = ptx::max_size(most, ptx::shuffle_xor(most, 1));
    most = ptx::max_size(most, ptx::shuffle_xor(most, 2));
    const u32 exponent = larger(ptx::bits_of(most) >> 23, 16U) - 14;
    unscale_[group] = ptx::float_from_bits(exponent << 23);
    return ptx::float_from_bits((254 - exponent) << 23);
  }

  LATHE_INLINE static Word in_halves(const Word& four, float scale) {
    Word halves;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float a = ptx::float_from_bits(four.part[i]) * scale;
      const float b = ptx::float_from_bits(four.part[i + 1]) * scale;
      u32* upper = halves.part + i;
      pack_pair<kShape.dtype>(upper, 0, a, b);
      pack_pair<kShape.dtype>(upper + 1, 0, a - unpack<kShape.dtype>(upper, 0),
                              b - unpack<kShape.dtype>(upper, 1));
    }
    return halves;
  }

  LATHE_INLINE static void put(Word* rows, int group, u32 token, const Place<C>& place, float sum) {
    if (kShape.rows() >= kGroupRows || place.g < 4)
      rows[(2 * group + place.g / 4) * kTile + token].part[place.g % 4] = ptx::bits_of(sum);
  }

  // The diagonal of each product holds a token with itself.
  LATHE_INLINE static void multiply_streams(const Streams<kShape>& streams, const Place<C>& place,
                                            Word* partials) {
    Word gram[kShape.gram_words()];
    int at = 0;
#pragma unroll
    for (int a = 0; a < kN; a += 2) {
#pragma unroll
      for (int b = a; b < kN; ++b, at += 2) {
        const u32* upper = streams.words[a].part;
        const u32* lower = streams.words[a + 1].part;
        const u32* other = streams.words[b].part;
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          ptx::multiply_add<kShape.dtype>(sums, {upper[i], lower[i], upper[i + 1], lower[i + 1]},
                                          other[i], other[i + 1]);
        }
        gram[at / 4].part[at % 4] = ptx::bits_of(place.g % 2 == 0 ? sums[0] : sums[1]);
        gram[at / 4].part[at % 4 + 1] = ptx::bits_of(place.g % 2 == 0 ? sums[2] : sums[3]);
      }
    }
    if (place.q != place.g / 2) return;
#pragma unroll
    for (int i = 0; i < kShape.gram_words(); ++i) partials[i * kTile + place.g] = gram[i];
  }

  LATHE_INLINE void project_tile(const Streams<kShape>& streams, const Place<C>& place,
                                 Word* rows) const {
    float sums[kGroups][4] = {};
#pragma unroll
    for (int word = 0; word < 2 * kN; ++word) {
      const u32* pairs = streams.words[word / 2].part + word % 2 * 2;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        ptx::multiply_add<kShape.dtype>(sums[group], weights(group, word, place).part, pairs[0],
                                        pairs[1]);
      }
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        put(rows, group, 2 * place.q + i, place,
            (sums[group][i] + sums[group][2 + i]) * (kScales ? unscale_[group] : 1));
      }
    }
  }

  LATHE_INLINE void project_token(const Streams<kShape>& streams, u32 token, const Place<C>& place,
                                  Word* rows) const {
    float sums[kGroups] = {};
#pragma unroll
    for (int word = 0; word < 2 * kN; ++word) {
      u32 values[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        values[i] = ptx::shuffle(streams.words[word / 2].part[word % 2 * 2 + i],
                                 static_cast<int>(4 * token + place.q));
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Word row = weights(group, word, place);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[group] = ptx::fma(ptx::float_from_bits(row.part[i]), unpack<kShape.dtype>(values, i),
                                 sums[group]);
        }
      }
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float sum = sum_over_lanes<4>(sums[group]);
      if (place.q == 0) put(rows, group, token, place, sum);
    }
  }

  Word held_[kHeld][2 * kN];
  float unscale_[kGroups] = {};
};

}  // namespace lathe::mhc
