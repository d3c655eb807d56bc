// The family's planner, as ops/common/planning.h describes it. It is pure.
#pragma once

#include <array>
#include <vector>

#include "ops/common/planning.h"
#include "ops/mhc/problem.h"

namespace lathe::mhc {

// mhc_post has one kernel, and takes no notice of this.
struct Choice {
  ProjectConfig project;
  int tile;   // tokens that are worth another set of splits; not compiled in
  int words;  // for each thread of the second launch
};

Choice choose(const Problem& problem, const jit::Architecture& architecture);
std::vector<Choice> candidates(const Problem& problem);
const char* objection(const Choice& choice, const jit::Architecture& architecture);
std::array<ops::Knob, 6> knobs(Choice& choice);
ops::Plan plan(const Problem& problem, const Choice& choice, const jit::Target& target);
ops::Spec spec_of(const Problem& problem);

void adopt(Params& params, const Problem& problem, const Choice& choice);

inline bool next_pass(Params& params) {
  params.first_token += params.pass_tokens;
  return params.first_token < params.tokens;
}

}  // namespace lathe::mhc
