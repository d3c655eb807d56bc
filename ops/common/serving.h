// From a problem to launches that are ready, with the context's tuning and recording.
#pragma once

#include "jit/runtime.h"
#include "ops/common/manifest_entry.h"
#include "ops/common/planning.h"

namespace lathe::ops {

// Null if the tuning has none. The spec must be canonical.
inline const char* tuned_config(const jit::Tuning& tuning, const Spec& spec,
                                const jit::Target& target) {
  const std::vector<std::int64_t> sizes = spec.rounded_sizes();
  const char* config = nullptr;
  jit::for_each_tuned(tuning, spec.entry(), *target.architecture, [&](const jit::Tuned& tuned) {
    if (config == nullptr && tuned.sizes == sizes) config = tuned.config.c_str();
  });
  return config;
}

using ReadyLaunches = std::array<jit::ReadyLaunch, Plan::kMaxLaunches>;

template <class Problem>
std::string entry_of(const Problem& problem, const jit::Target& target, const char* config) {
  Spec spec = spec_of(problem);
  // In full, since what it leaves out is chosen anew at other sizes.
  auto whole = config_for(problem, *target.architecture, config);
  if (config != nullptr) spec.config = knobs_text(knobs(whole));
  return spec.entry();
}

// `config` is what the plan was made with.
template <class Problem>
void make_ready(jit::Runtime& runtime, const jit::DeviceScope& scope, const Problem& problem,
                const char* config, const Plan& plan, std::span<jit::ReadyLaunch> ready) {
  const auto entry = [&] { return entry_of(problem, scope.device().target(), config); };
  with_manifest_entry(runtime, scope, "ops", entry, [&] {
    for (std::size_t i = 0; i < plan.count; ++i) ready[i] = runtime.ready(plan.slots[i], scope);
  });
}

// A call's plan for the scope's GPU: with the config that the caller forces, or else a tuned one,
// or else the planner's.
template <class Problem>
class PlannedCall {
 public:
  PlannedCall(jit::Runtime& runtime, const jit::DeviceScope& scope, const Problem& problem,
              const char* forced)
      : runtime_(runtime),
        scope_(scope),
        problem_(problem),
        target_(scope.device().target()),
        wanted_(forced != nullptr || runtime.tuning().empty()
                    ? forced
                    : tuned_config(runtime.tuning(), spec_of(problem), target_)),
        config_(config_for(problem, *target_.architecture, wanted_)),
        plan_(plan(problem, config_, target_)) {
    // A tuning file may come from a larger card.
    if (wanted_ != forced && !suits_card()) [[unlikely]]
      replan(problem);
    if (wanted_ == nullptr && has_fallback(problem, plan_) && !suits_card()) [[unlikely]]
      replan(as_portable(problem));
  }

  const jit::Target& target() const { return target_; }
  const auto& config() const { return config_; }
  std::size_t launch_count() const { return plan_.count; }
  std::size_t workspace_bytes() const { return plan_.workspace_bytes; }

  void make_ready(std::span<jit::ReadyLaunch> launches) const {
    ops::make_ready(runtime_, scope_, problem_, wanted_, plan_, launches);
  }

 private:
  // Clusters pay only if they reach at least half of the SMs. On some cards a large one has no
  // room.
  [[gnu::noinline]] bool suits_card() const {
    return std::ranges::all_of(plan_.launches(), [&](const jit::Launch& launch) {
      if (launch.kernel.cluster == 1) return true;
      unsigned clusters = 0;
      with_manifest_entry(
          runtime_, scope_, "ops", [&] { return entry_of(problem_, target_, wanted_); },
          [&] { clusters = runtime_.resident_clusters(launch.kernel, scope_); });
      return 2 * clusters * launch.kernel.cluster >= static_cast<unsigned>(target_.sm_count);
    });
  }

  [[gnu::noinline]] void replan(const Problem& problem) {
    wanted_ = nullptr;
    config_ = choose(problem, *target_.architecture);
    plan_ = plan(problem_, config_, target_);
  }

  jit::Runtime& runtime_;
  const jit::DeviceScope& scope_;
  const Problem& problem_;
  jit::Target target_;
  const char* wanted_;
  decltype(choose(problem_, *target_.architecture)) config_;
  Plan plan_;
};

// As sweep_plans, with the plans that tuning may put in their place. It calls visit(plan, config).
template <class Problem, class Visit>
void sweep_served_plans(const jit::Runtime& runtime, const Problem& problem, std::int64_t max_count,
                        const jit::Target& target, const char* forced, const Visit& visit) {
  const auto sweep = [&](const Problem& swept, std::int64_t most, const char* config) {
    sweep_plans(swept, most, target, config, [&](const Plan& plan) { visit(plan, config); });
  };
  sweep(problem, max_count, forced);
  if (forced != nullptr || runtime.tuning().empty()) return;
  const auto sweep_tuned = [&](const jit::Tuned& tuned) {
    std::int64_t most = 1;
    for (const std::int64_t size : tuned.sizes) most *= size;
    sweep(problem, std::min(most, max_count), tuned.config.c_str());
  };
  jit::for_each_tuned(runtime.tuning(), spec_of(problem).entry(), *target.architecture,
                      sweep_tuned);
}

}  // namespace lathe::ops
