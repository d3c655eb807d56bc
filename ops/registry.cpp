#include "ops/registry.h"

namespace lathe::ops {

std::span<const Op* const> registry() {
#define LATHE_DESCRIBE(name, Description, variant, summary) \
  new DescribedOp<Description>(                             \
      {static_cast<std::size_t>(OpIndex::name), #name, static_cast<int>(variant), summary}),
  // Never freed, since other threads may still launch while the process exits.
  static const auto& ops = *new std::vector<const Op*>{LATHE_OPS(LATHE_DESCRIBE)};
#undef LATHE_DESCRIBE
  return ops;
}

}  // namespace lathe::ops
