// What the host and the kernel that finishes dw and db agree on.
#pragma once

#include "common/types.h"

namespace lathe::norm {

struct SumConfig {
  static constexpr int kWordsPerBlock = 8;
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = kThreads * kWordBytes;

  DType accumulator;
  DType first;  // of the gradients; `second` is none if there is only one
  DType second;
};

struct SumParams {
  const Word* partials;  // [gradient][part][word]
  char* first;
  char* second;
  u32 parts;
  u32 words;          // in one partial row, over all heads
  u32 hidden;         // columns of one head in the gradients
  u32 padded_hidden;  // and in the partial rows
};

}  // namespace lathe::norm
