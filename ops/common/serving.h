// From a problem to launches that are ready, with the context's tuning and recording.
#pragma once

#include "jit/runtime.h"
#include "ops/common/planning.h"
#include "ops/common/record.h"

namespace lathe::ops {

// Null if the tuning has none. The spec must be canonical.
inline const char* tuned_config(const jit::Tuning& tuning, const Spec& spec,
                                const jit::Target& target) {
  const auto [first, end] = tuning.equal_range(spec.entry());
  const std::vector<std::int64_t> sizes = spec.rounded_sizes();
  for (auto at = first; at != end; ++at) {
    if (at->second.architecture == target.architecture && at->second.sizes == sizes)
      return at->second.config.c_str();
  }
  return nullptr;
}

// The config that the caller forces, or else a tuned one, or else null.
template <class Problem>
const char* wanted_config(const jit::Runtime& runtime, const Problem& problem,
                          const jit::Target& target, const char* forced) {
  if (forced != nullptr || runtime.tuning().empty()) return forced;
  return tuned_config(runtime.tuning(), spec_of(problem), target);
}

using ReadyLaunches = std::array<jit::ReadyLaunch, Plan::kMaxLaunches>;

// `config` is what the plan was made with.
template <class Problem>
void make_ready(jit::Runtime& runtime, const jit::DeviceScope& scope, const Problem& problem,
                const char* config, const Plan& plan, std::span<jit::ReadyLaunch> ready) {
  const auto entry = [&] {
    Spec spec = spec_of(problem);
    // In full, since what it leaves out is chosen anew at other sizes.
    auto whole = config_for(problem, *scope.device().architecture, config);
    if (config != nullptr) spec.config = knobs_text(knobs(whole));
    return spec.entry();
  };
  with_manifest_entry(runtime, scope, "ops", entry, [&] {
    for (std::size_t i = 0; i < plan.count; ++i) ready[i] = runtime.ready(plan.slots[i], scope);
  });
}

// As sweep_plans, with the plans that tuning may put in their place. It calls visit(plan, config).
template <class Problem, class Visit>
void sweep_served_plans(const jit::Runtime& runtime, const Problem& problem, std::int64_t max_count,
                        const jit::Target& target, const char* forced, const Visit& visit) {
  const auto sweep = [&](const Problem& swept, std::int64_t most, const char* config) {
    sweep_plans(swept, most, target, config, [&](const Plan& plan) { visit(plan, config); });
  };
  sweep(problem, max_count, forced);
  if (forced != nullptr || runtime.tuning().empty()) return;
  const auto [first, end] = runtime.tuning().equal_range(spec_of(problem).entry());
  for (auto at = first; at != end; ++at) {
    std::int64_t most = 1;
    for (const std::int64_t size : at->second.sizes) most *= size;
    if (at->second.architecture == target.architecture)
      sweep(problem, std::min(most, max_count), at->second.config.c_str());
  }
}

}  // namespace lathe::ops
