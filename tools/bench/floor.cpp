#include "tools/bench/floor.h"

#include "base/error.h"

namespace lathe::tools {
namespace {

using lathe::bench::FloorConfig;
using lathe::bench::FloorParams;

// clang-format off
constexpr auto kFields = LATHE_FIELDS(FloorConfig,
    fields::knob(LATHE_MEMBER(threads)),
    fields::knob(LATHE_MEMBER(items)),
    fields::derived(LATHE_MEMBER(copies)).flag(),
    fields::derived(LATHE_MEMBER(overlaps)).flag());
// clang-format on

constexpr jit::KernelTemplate kTemplate{.op = "floor",
                                        .header = "bench/floor.cuh",
                                        .function = "bench::copy_words",
                                        .config_type = "bench::FloorConfig",
                                        .fields = kFields,
                                        .params_type = "bench::FloorParams",
                                        .params_bytes = sizeof(FloorParams)};

u32 block_words(const FloorConfig& config) { return config.threads * config.items; }

}  // namespace

std::array<FloorConfig, 4> floor_configs(bool copies) {
  return {{{128, 1, copies}, {256, 1, copies}, {256, 2, copies}, {256, 4, copies}}};
}

jit::Launch floor_launch(const FloorConfig& config, u64 words) {
  return {{kTemplate, config, {.threads = config.threads}},
          static_cast<std::uint32_t>(ceil_div<u64>(words, block_words(config)))};
}

FloorParams floor_params(const FloorConfig& config, u64 words, const void* source,
                         void* destination) {
  return {static_cast<const Word*>(source), static_cast<Word*>(destination), words,
          static_cast<u32>(kPrefetchBytes / (block_words(config) * kWordBytes))};
}

}  // namespace lathe::tools
