#include "ops/core/planning.h"

#include <algorithm>
#include <optional>

#include "ops/core/config_text.h"

namespace lathe::ops {
namespace {

Box rule_config(const Problem& problem, const jit::Architecture& architecture, bool portable) {
  const int limit = portable ? jit::kPortableCluster : architecture.max_cluster;
  return problem.op().choose(problem.box(),
                             {architecture, std::min(limit, architecture.max_cluster)});
}

Box config_from_text(const Problem& problem, const jit::Architecture& architecture,
                     std::string_view text) {
  Box config = rule_config(problem, architecture, true);
  set_knobs(problem.op(), config, text);
  return config;
}

// An entry that names only some knobs may not be legal at all of its sizes.
std::optional<Box> tuned_config(const Problem& problem, const jit::Architecture& architecture,
                                const Tuned* tuned) {
  if (tuned == nullptr) return std::nullopt;
  const Box config = config_from_text(problem, architecture, tuned->config);
  if (problem.op().objection(config, architecture) != nullptr) return std::nullopt;
  return config;
}

Decision with_config(const Problem& problem, const jit::Target& target, Origin origin,
                     const Box& config) {
  Decision decision{origin, config, problem.op().plan(problem.box(), config, target)};
  if (decision.has_fallback()) {
    std::size_t& bytes = decision.plan.workspace_bytes;
    bytes = std::max(bytes, fallback_for(problem, target).plan.workspace_bytes);
  }
  return decision;
}

Decision by_rule(const Problem& problem, const jit::Target& target) {
  return with_config(problem, target, Origin::rule,
                     rule_config(problem, *target.architecture, false));
}

class Sweep {
 public:
  Sweep(const Problem& problem, std::int64_t most, const jit::Target& target,
        const DecisionVisitor& visit)
      : problem_(problem), most_(most), target_(target), visit_(visit) {}

  void over_forced(const char* text) const {
    over_counts(most_, [&](const Problem& at) { visit_(at, forced_decision(at, target_, text)); });
  }

  // It leaves out the counts at which `shipped` takes the rule's place whatever the other sizes.
  void over_rule(const Tuning& shipped) const {
    const auto visit_rule = [&](const Problem& at) {
      const Tuned* tuned = shipped.find(at, architecture());
      if (!tuned_config(at, architecture(), tuned) || tuned->ranges.size() > 1)
        visit_with_fallback(at, by_rule(at, target_));
    };
    over_counts(most_, visit_rule);
    for (const Tuned& tuned : shipped.entries(problem_, architecture())) {
      const std::int64_t before = least_count(tuned) - 1;
      if (before > 0 && before < most_) at_count(before, visit_rule);
    }
  }

  void over_tuned(const Tuning& tuning, Origin origin) const {
    for (const Tuned& tuned : tuning.entries(problem_, architecture())) {
      if (least_count(tuned) > most_) continue;
      // The count is one of the sizes, or their product.
      std::int64_t largest = 1;
      for (const Tuned::Range& range : tuned.ranges)
        largest = std::min(largest * range.most, most_);
      over_counts(largest, [&](const Problem& at) {
        const std::optional<Box> config = tuned_config(at, architecture(), &tuned);
        if (config && at.count() >= least_count(tuned))
          visit_with_fallback(at, with_config(at, target_, origin, *config));
      });
    }
  }

 private:
  const jit::Architecture& architecture() const { return *target_.architecture; }

  static std::int64_t least_count(const Tuned& tuned) {
    return tuned.ranges.size() == 1 ? tuned.ranges.front().least : 1;
  }

  void visit_with_fallback(const Problem& at, const Decision& decision) const {
    visit_(at, decision);
    if (decision.has_fallback()) visit_(at, fallback_for(at, target_));
  }

  template <class Visit>
  void at_count(std::int64_t count, const Visit& visit) const {
    const Op& op = problem_.op();
    const Problem at = problem_.with(op.count, count);
    visit(at);
    for (const Box& extreme : op.extremes(at.box())) visit(Problem(op, extreme));
  }

  template <class Visit>
  void over_counts(std::int64_t largest, const Visit& visit) const {
    for (std::int64_t count = 1; count < 2 * largest; count *= 2)
      at_count(std::min(count, largest), visit);
  }

  const Problem& problem_;
  std::int64_t most_;
  const jit::Target& target_;
  const DecisionVisitor& visit_;
};

}  // namespace

bool Decision::has_fallback() const {
  return origin != Origin::forced && origin != Origin::fallback &&
         std::ranges::any_of(plan.launches(), [](const jit::Launch& launch) {
           return launch.kernel.cluster > jit::kPortableCluster;
         });
}

Decision forced_decision(const Problem& problem, const jit::Target& target, const char* text) {
  const jit::Architecture& architecture = *target.architecture;
  const Box config = config_from_text(problem, architecture, text);
  if (const char* reason = problem.op().objection(config, architecture)) {
    const std::string whole = config_text(problem.op(), config);
    reject("config '", text, "' is not legal on ", architecture.name, ": ", reason,
           whole == text ? "" : concat(". With the rule's other knobs, it is '", whole, "'"));
  }
  return with_config(problem, target, Origin::forced, config);
}

Decision decide(const Problem& problem, const jit::Target& target, const Tunings& tunings,
                const char* forced) {
  if (forced != nullptr) return forced_decision(problem, target, forced);
  const jit::Architecture& architecture = *target.architecture;
  for (const auto& [tuning, origin] : {std::pair{&tunings.own, Origin::own_tuning},
                                       std::pair{&tunings.shipped, Origin::shipped_tuning}}) {
    if (const auto config =
            tuned_config(problem, architecture, tuning->find(problem, architecture)))
      return with_config(problem, target, origin, *config);
  }
  return by_rule(problem, target);
}

Decision fallback_for(const Problem& problem, const jit::Target& target) {
  return with_config(problem, target, Origin::fallback,
                     rule_config(problem, *target.architecture, true));
}

// The config is given in full, since the rule would fill in the rest anew at other sizes.
std::string manifest_entry(const Problem& problem, const Decision& decision) {
  const bool is_users = decision.origin == Origin::forced || decision.origin == Origin::own_tuning;
  return problem.entry(is_users ? config_text(problem.op(), decision.config) : "");
}

std::vector<std::string> legal_configs(const Problem& problem,
                                       const jit::Architecture& architecture,
                                       const Tunings& tunings) {
  const Op& op = problem.op();
  std::vector<Box> configs{
      rule_config(problem, architecture, false),
      decide(problem, jit::typical_target(architecture), tunings, nullptr).config};
  std::ranges::copy(op.candidates(problem.box()), std::back_inserter(configs));
  std::vector<std::string> texts;
  for (const Box& config : configs) {
    if (op.objection(config, architecture) != nullptr) continue;
    std::string text = config_text(op, config);
    if (std::ranges::count(texts, text) == 0) texts.push_back(std::move(text));
  }
  return texts;
}

void sweep(const Problem& problem, std::int64_t most, const jit::Target& target,
           const Tunings& tunings, const char* forced, const DecisionVisitor& visit) {
  const Sweep counts(problem, most, target, visit);
  if (forced != nullptr) {
    counts.over_forced(forced);
  } else {
    counts.over_rule(tunings.shipped);
    counts.over_tuned(tunings.shipped, Origin::shipped_tuning);
    counts.over_tuned(tunings.own, Origin::own_tuning);
  }
  if (problem.has_flag("aligned", false))
    sweep(problem.with(*problem.op().find_field("aligned"), 1), most, target, tunings, forced,
          visit);
}

std::vector<jit::Kernel> kernels_of(const Problem& problem, const jit::Architecture& architecture,
                                    const Tunings& tunings, const char* forced) {
  std::vector<jit::Kernel> kernels;
  const auto add_kernels = [&](const Problem& swept, const char* config) {
    sweep(swept, swept.op().count.most, jit::typical_target(architecture), tunings, config,
          [&](const Problem& /*at*/, const Decision& decision) {
            for (const jit::Launch& launch : decision.plan.launches()) {
              if (std::ranges::count(kernels, launch.kernel) == 0) kernels.push_back(launch.kernel);
            }
          });
  };
  add_kernels(problem, forced);
  for (const char* name : problem.op().companions) add_kernels(Problem(*find_op(name)), nullptr);
  return kernels;
}

}  // namespace lathe::ops
