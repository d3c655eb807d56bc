#include "ops/norm/partial_sums.h"

namespace lathe::norm {
namespace {

// clang-format off
constexpr auto kFields = LATHE_FIELDS(SumConfig,
    fields::derived(LATHE_MEMBER(accumulator)),
    fields::derived(LATHE_MEMBER(first)),
    fields::derived(LATHE_MEMBER(second)));
// clang-format on

constexpr jit::KernelTemplate kKernel{.op = "norm_backward",
                                      .stage = "_sum",
                                      .header = "norm/sum_partials.cuh",
                                      .function = "norm::sum_partials",
                                      .config_type = "norm::SumConfig",
                                      .fields = kFields,
                                      .params_type = "norm::SumParams",
                                      .params_bytes = sizeof(SumParams)};

// With few parts, narrow blocks would leave most threads idle, and fill the SMs that the next
// launch needs (a quarter of the time at 3x11008).
u32 block_bits(const PartialSums& sums, const jit::Target& target) {
  u32 bits = SumConfig::kLeastBits;
  while (bits < SumConfig::kMostBits &&
         sums.words * sums.gradients() >> bits > target.sm_count / 2 &&
         sums.parts <= std::int64_t{SumConfig::kInFlight} * SumConfig::shares(bits + 1)) {
    ++bits;
  }
  return bits;
}

}  // namespace

void PartialSums::add_launch(ops::Plan& plan, const jit::Target& target,
                             std::size_t params_offset) const {
  const std::int64_t block_words = std::int64_t{1} << block_bits(*this, target);
  const jit::Kernel adding(
      kKernel, config, {.threads = SumConfig::kThreads, .shared_bytes = SumConfig::kSharedBytes});
  plan.add(adding, gradients() * ceil_div(words, block_words)).params_offset = params_offset;
}

void PartialSums::bind(SumParams& params, const jit::Target& target, int columns,
                       int padded) const {
  params.parts = static_cast<u32>(parts);
  params.block_bits = block_bits(*this, target);
  params.words = static_cast<u32>(words);
  params.hidden = columns;
  params.padded_hidden = padded;
}

}  // namespace lathe::norm
