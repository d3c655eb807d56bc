// A problem's config is forced, or else tuned, or else the rule's. All of this is pure.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/core/tuning.h"

namespace lathe::ops {

enum class Origin { forced, own_tuning, shipped_tuning, rule, fallback };

struct Decision {
  Origin origin;
  Box config;
  Plan plan;  // where there is a fallback, the workspace is enough for that too

  // Whether some cards have no room for its clusters, and need the fallback in its place.
  bool has_fallback() const;
};

// The text's knobs replace those of the fallback's config. The result must be legal as it stands.
Decision forced_decision(const Problem& problem, const jit::Target& target, const char* text);

// `forced` may be null.
Decision decide(const Problem& problem, const jit::Target& target, const Tunings& tunings,
                const char* forced);

// By the rule, with clusters that every card of the architecture can run.
Decision fallback_for(const Problem& problem, const jit::Target& target);

// What a manifest needs to hold for warm-up to bake the decision's kernels.
std::string manifest_entry(const Problem& problem, const Decision& decision);

// The rule's comes first.
std::vector<std::string> legal_configs(const Problem& problem,
                                       const jit::Architecture& architecture,
                                       const Tunings& tunings);

// Visits enough decisions that a call with any count up to `most` has the kernels of one of them,
// and no more workspace. A misaligned problem also gets those of its aligned twin, since a view of
// a single row may be aligned.
using DecisionVisitor = std::function<void(const Problem&, const Decision&)>;
void sweep(const Problem& problem, std::int64_t most, const jit::Target& target,
           const Tunings& tunings, const char* forced, const DecisionVisitor& visit);

// What the problem and its op's companions need at any size, each once.
std::vector<jit::Kernel> kernels_of(const Problem& problem, const jit::Architecture& architecture,
                                    const Tunings& tunings, const char* forced);

}  // namespace lathe::ops
