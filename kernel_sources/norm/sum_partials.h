// What the host and the kernel that finishes dw and db agree on.
#pragma once

#include "common/types.h"

namespace lathe::norm {

struct SumConfig {
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = kThreads * kWordBytes;
  static constexpr u32 kLeastBits = 3;  // one 128-byte line
  static constexpr u32 kMostBits = 6;   // one column for each thread
  static constexpr u32 kInFlight = 9;   // one round for two parts on each of an H100's SMs

  // How many threads share the parts of one word.
  static constexpr u32 shares(u32 block_bits) { return u32{kThreads} >> block_bits; }

  DType accumulator;
  DType first;  // of the gradients; `second` is none if there is only one
  DType second;
};

struct SumParams {
  const Word* partials;  // [gradient][part][word]
  char* first;
  char* second;
  u32 parts;
  u32 block_bits;     // a block takes 2^block_bits words
  u32 words;          // in one partial row, over all heads
  u32 hidden;         // columns of one head in the gradients
  u32 padded_hidden;  // and in the partial rows
};

}  // namespace lathe::norm
