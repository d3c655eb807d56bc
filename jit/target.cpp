#include "jit/target.h"

#include <array>

#include "base/error.h"
#include "base/text.h"

namespace lathe::jit {
namespace {

constexpr int kKiB = 1024;

constexpr std::array<Architecture, 6> kArchitectures{{
    {"sm_80", 8, 0, 1, 163 * kKiB, 2048, 108},
    {"sm_86", 8, 6, 1, 99 * kKiB, 1536, 84},
    {"sm_89", 8, 9, 1, 99 * kKiB, 1536, 128},
    {"sm_90", 9, 0, 16, 227 * kKiB, 2048, 132},
    {"sm_100", 10, 0, 16, 227 * kKiB, 2048, 148},
    {"sm_120", 12, 0, 8, 99 * kKiB, 1536, 170},
}};

}  // namespace

std::span<const Architecture> architectures() { return kArchitectures; }

const Architecture& architecture_named(std::string_view name) {
  const std::string wanted = folded(name);
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (wanted == architecture.name) return architecture;
    append_item(known, architecture.name);
  }
  reject("unknown target '", name, "'; the targets are ", known);
}

const Architecture* architecture_for(int major, int minor) {
  const Architecture* best = nullptr;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.major == major && architecture.minor <= minor) best = &architecture;
  }
  return best;
}

}  // namespace lathe::jit
