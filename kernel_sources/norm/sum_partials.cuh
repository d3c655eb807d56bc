// Adds up the partial rows of dw and db in a fixed order, and rounds them. With no parts it writes
// zeros. A block takes 8 to 64 words of columns, and its threads share out the parts. The barrier
// hands their sums to the threads that write one column each.
#pragma once

#include "common/packed.cuh"
#include "norm/sum_partials.h"

namespace lathe::norm {

template <DType T, class Value>
LATHE_INLINE void store_rounded(char* array, u64 index, Value value) {
  Word word;
  pack_pair<T>(word.part, 0, static_cast<Real<T>>(value), 0);
  store_element<T>(word.part, 0, array + index * size_of(T));
}

template <SumConfig C>
LATHE_INLINE void sum_partials(const SumParams& p) {
  using T = Real<C.accumulator>;
  constexpr u32 kPerWord = kWordBytes / sizeof(T);
  constexpr u32 kInFlight = SumConfig::kInFlight;
  const u32 block_words = 1U << p.block_bits;
  const u32 columns = block_words * kPerWord;
  const u32 shares = SumConfig::shares(p.block_bits);

  const u32 thread = ptx::thread_index();
  const u32 blocks_per_gradient = ceil_div(p.words, block_words);
  const u32 gradient = ptx::block_index() / blocks_per_gradient;
  const u32 first_word = ptx::block_index() % blocks_per_gradient * block_words;
  const u32 word = first_word + thread % block_words;
  const Word* partials = p.partials + u64{gradient} * p.parts * p.words + word;
  const u32 head = (first_word * kPerWord + thread) / p.padded_hidden;
  const u32 column = (first_word * kPerWord + thread) % p.padded_hidden;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  T sums[kPerWord] = {};
  // A row's padding was never written, so its last word is read by the element.
  const int written =
      word < p.words ? static_cast<int>(p.hidden - word * kPerWord % p.padded_hidden) : 0;
  const auto add_up = [&]<bool kWhole>() {
    using Addend = Packed<C.accumulator, kPerWord, kWhole>;
    for (u32 first = thread >> p.block_bits; first < p.parts; first += kInFlight * shares) {
      Addend loaded[kInFlight];
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        const u64 part = first + i * shares;
        loaded[i] = Addend::load(reinterpret_cast<const char*>(partials + part * p.words),
                                 part < p.parts ? written : 0);
      }
#pragma unroll
      for (const Addend& addend : loaded) {
#pragma unroll
        for (u32 e = 0; e < kPerWord; ++e) sums[e] += addend[e];
      }
    }
  };
  if (written >= static_cast<int>(kPerWord)) {
    add_up.template operator()<true>();
  } else if (written > 0) {
    add_up.template operator()<false>();
  }
  T* shared = reinterpret_cast<T*>(ptx::shared_memory());
#pragma unroll
  for (u32 e = 0; e < kPerWord; ++e) shared[thread * kPerWord + e] = sums[e];
  ptx::sync_block();

  if (thread >= columns || first_word + thread / kPerWord >= p.words || column >= p.hidden) return;
  T total = 0;
#pragma unroll
  for (u32 share = 0; share < SumConfig::shares(SumConfig::kLeastBits); ++share) {
    total += share < shares ? shared[share * columns + thread] : T{0};
  }
  const u64 index = u64{head} * p.hidden + column;
  if (gradient == 0) {
    store_rounded<C.first>(p.first, index, total);
  } else if constexpr (C.second != DType::none) {
    store_rounded<C.second>(p.second, index, total);
  }
}

}  // namespace lathe::norm
