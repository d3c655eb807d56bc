// What the host and the benchmark's floor kernel agree on.
#pragma once

#include "common/types.h"

namespace lathe::bench {

struct FloorConfig {
  int threads;
  int items;         // words for each thread
  int copies;        // or else only reads
  int overlaps = 1;  // with the next launch
};

struct FloorParams {
  const Word* source;
  Word* destination;
  u64 words;
  u32 blocks_ahead;  // how far ahead a block prefetches for another
};

}  // namespace lathe::bench
