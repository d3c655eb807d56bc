#include "ops/tooling/floor.h"

#include "jit/error.h"

namespace lathe::tooling {
namespace {

using lathe::bench::FloorConfig;
using lathe::bench::FloorParams;

jit::Specialisation specialise(const jit::Kernel& kernel) {
  const auto [threads, items, copies] = kernel.config<FloorConfig>();
  return {
      "floor", concat(copies != 0 ? "floor_copy_t" : "floor_read_t", threads, "_i", items),
      jit::Initializer().add("threads", threads).add("items", items).add("copies", copies).text()};
}

constexpr jit::KernelTemplate kTemplate{"bench/floor.cuh",    "bench::copy_words",
                                        "bench::FloorConfig", "bench::FloorParams",
                                        sizeof(FloorParams),  specialise};

u32 block_words(const FloorConfig& config) { return config.threads * config.items; }

}  // namespace

std::array<FloorConfig, 4> floor_configs(bool copies) {
  return {{{128, 1, copies}, {256, 1, copies}, {256, 2, copies}, {256, 4, copies}}};
}

jit::Launch floor_launch(const FloorConfig& config, u64 words) {
  return {{kTemplate, config, config.threads, 1, 0},
          static_cast<std::uint32_t>(ceil_div<u64>(words, block_words(config)))};
}

FloorParams floor_params(const FloorConfig& config, u64 words, const void* source,
                         void* destination) {
  return {static_cast<const Word*>(source), static_cast<Word*>(destination), words,
          static_cast<u32>(kPrefetchBytes / (block_words(config) * kWordBytes))};
}

}  // namespace lathe::tooling
