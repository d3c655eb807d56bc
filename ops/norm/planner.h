// The norms' planners. They are pure: no GPU and no I/O.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "jit/error.h"
#include "ops/common/planning.h"
#include "ops/norm/problem.h"

namespace lathe::norm {

const char* forward_name(Kind kind);
ForwardConfig choose(const ForwardProblem& problem, const jit::Architecture& architecture);
std::vector<std::int64_t> edges(const ForwardProblem& problem);
std::vector<ForwardConfig> candidates(const ForwardProblem& problem);
const char* objection(const ForwardConfig& config, const jit::Architecture& architecture);
std::array<ops::Knob, 5> knobs(ForwardConfig& config);
ops::Plan plan(const ForwardProblem& problem, const ForwardConfig& config,
               const jit::Target& target);

// How far ahead of its own a row's block prefetches.
std::uint32_t rows_ahead(const ForwardProblem& problem);

const char* backward_name(Kind kind);
BackwardConfig choose(const BackwardProblem& problem, const jit::Architecture& architecture);
std::vector<std::int64_t> edges(const BackwardProblem& problem);
std::vector<BackwardConfig> candidates(const BackwardProblem& problem);
const char* objection(const BackwardConfig& config, const jit::Architecture& architecture);
std::array<ops::Knob, 6> knobs(BackwardConfig& config);
ops::Plan plan(const BackwardProblem& problem, const BackwardConfig& config,
               const jit::Target& target);

// The length of one part's partial row of dw or db, over all weight heads.
inline std::int64_t partial_words(const BackwardProblem& problem) {
  return problem.weight_heads * problem.bare_layout().padded_hidden() *
         size_of(accumulator_of(problem.dtype)) / kWordBytes;
}

// How many blocks or clusters share the rows of one weight head.
std::uint32_t count_parts(const BackwardProblem& problem, const BackwardConfig& config,
                          const jit::Target& target);

// SumParams::block_bits.
std::uint32_t sum_block_bits(const BackwardProblem& problem, std::int64_t parts,
                             const jit::Target& target);

ops::Spec spec_of(const ForwardProblem& problem);
ops::Spec spec_of(const BackwardProblem& problem);

}  // namespace lathe::norm
