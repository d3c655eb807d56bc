// The family's planners, as ops/common/planning.h describes them. They are pure.
#pragma once

#include <array>
#include <vector>

#include "ops/common/planning.h"
#include "ops/delta/problem.h"

namespace lathe::delta {

// Of a block of decode or of the convolution.
inline constexpr int kMaxThreads = 256;

inline const char* objection_to_threads(int threads) {
  if (threads < kWarpSize || threads > kMaxThreads || threads % kWarpSize != 0) {
    return "threads must be a multiple of 32 up to 256";
  }
  return nullptr;
}

DecodeConfig choose(const DecodeProblem& problem, const jit::Architecture& architecture);
std::vector<DecodeConfig> candidates(const DecodeProblem& problem);
const char* objection(const DecodeConfig& config, const jit::Architecture& architecture);
std::array<ops::Knob, 4> knobs(DecodeConfig& config);
ops::Plan plan(const DecodeProblem& problem, const DecodeConfig& config, const jit::Target& target);

// How a prefill runs. Of this, only `chunked` is compiled in.
struct PrefillChoice {
  PrefillConfig chunked;
  int recurrent;   // the recurrent kernel serves in its place
  int split;       // long sequences may be cut into segments
  int persistent;  // one block for each SM, rather than for each piece of work
};

PrefillChoice choose(const PrefillProblem& problem, const jit::Architecture& architecture);
std::vector<PrefillChoice> candidates(const PrefillProblem& problem);
const char* objection(const PrefillChoice& choice, const jit::Architecture& architecture);
std::array<ops::Knob, 8> knobs(PrefillChoice& choice);
ops::Plan plan(const PrefillProblem& problem, const PrefillChoice& choice,
               const jit::Target& target);

struct WorkspaceLayout {
  int split_limit;      // how many segments long sequences may be cut into, all together; or zero
  int share_limit;      // how many segments run at once, where sequences may be shared; or zero
  std::size_t carries;  // these three are offsets
  std::size_t records;
  std::size_t end;
};

WorkspaceLayout lay_out(const PrefillProblem& problem, const PrefillChoice& choice,
                        const jit::Target& target);

ConvConfig choose(const ConvProblem& problem, const jit::Architecture& architecture);
std::array<std::int64_t, 2> edges(const ConvProblem& problem);
std::vector<ConvConfig> candidates(const ConvProblem& problem);
const char* objection(const ConvConfig& config, const jit::Architecture& architecture);
std::array<ops::Knob, 5> knobs(ConvConfig& config);
ops::Plan plan(const ConvProblem& problem, const ConvConfig& config, const jit::Target& target);

ops::Spec spec_of(const DecodeProblem& problem);
ops::Spec spec_of(const PrefillProblem& problem);
ops::Spec spec_of(const ConvProblem& problem);

// The shape's part of a kernel's name, and its initializer.
std::string shape_name(const RuleShape& shape);
jit::Initializer initializer_of(const RuleShape& shape);

}  // namespace lathe::delta
