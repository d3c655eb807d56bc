// Everything that the family's planners may look at.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "delta/conv.h"
#include "delta/decode.h"
#include "delta/prefill.h"

namespace lathe::delta {

constexpr std::int64_t kMaxSequences = 1 << 20;
constexpr std::int64_t kMaxTokens = 1 << 30;
constexpr std::int64_t kMaxSlots = (std::int64_t{1} << 31) - 1;
constexpr std::int64_t kMaxHeads = 1024;
constexpr std::int64_t kMaxKeyDim = 512;
constexpr std::int64_t kMaxValueDim = 4096;
constexpr std::int64_t kMaxStateRows = (std::int64_t{1} << 31) - 1;  // of one call
constexpr std::int64_t kMaxChannels = 1 << 20;
constexpr std::int64_t kMaxWidth = 4;

struct BatchProblem {
  std::int64_t sequences;
  std::int64_t rows;    // of the token axes: 1 with cu_seqlens, else the sequences
  std::int64_t tokens;  // in each row
  bool aligned;         // pointers and strides of what moves in vectors are multiples of 16 bytes

  static constexpr std::int64_t kMaxCount = kMaxSequences;
  std::int64_t& count() { return sequences; }
};

struct DecodeProblem : BatchProblem {
  RuleShape shape;
};

// Its token axes are flattened, since only the device looks at the lengths.
struct PrefillProblem : BatchProblem {
  RuleShape shape;
  bool batch_invariant;

  static constexpr std::int64_t kMaxCount = kMaxTokens;
  std::int64_t& count() { return tokens; }

  // With one sequence, with one wave of whole states, and with more than any card has SMs.
  std::array<PrefillProblem, 3> extremes() const;
};

struct ConvProblem : BatchProblem {
  ConvShape shape;
  bool per_token;

  // Whether any token can lie past its sequence's start.
  bool tiled() const { return !per_token && tokens > shape.window(); }

  // With one token in each sequence, and with a count from each range that needs tiles.
  std::vector<ConvProblem> extremes() const;
};

// These fail on what no kernel serves, and name the field.
void check_shape(const RuleShape& shape);
void check_shape(const ConvShape& shape);

}  // namespace lathe::delta
