#include "jit/spread.h"

#include "common/types.h"

namespace lathe::jit {
namespace {

// The most that each block may have, for this many to fit on an SM.
unsigned bytes_for(const Architecture& architecture, unsigned resident) {
  constexpr unsigned kGrain = 128;
  const unsigned sm_bytes = architecture.max_shared_bytes + kSystemSharedBytes;
  return sm_bytes / resident / kGrain * kGrain - kSystemSharedBytes;
}

}  // namespace

unsigned spreading_bytes(const Target& target, unsigned blocks, unsigned resident) {
  const u64 room = u64{resident} * target.sm_count;
  // With room for two grids, both lie evenly. With little more than one, no SM can take many extra.
  if (room >= u64{2} * blocks || 4 * room <= u64{5} * blocks) return 0;
  const unsigned share = ceil_div<unsigned>(blocks, target.sm_count);
  return share < resident ? bytes_for(*target.architecture, share) : 0;
}

// With a share of one, there is room for two grids or for no extra block.
unsigned most_spreading_bytes(const Architecture& architecture) {
  return bytes_for(architecture, 2);
}

}  // namespace lathe::jit
