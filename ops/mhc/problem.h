// What the mHC planner is given.
#pragma once

#include <cstdint>

#include "mhc/mhc.h"

namespace lathe::mhc {

inline constexpr int kMaxHidden = 1 << 16;

struct Problem {
  static constexpr std::int64_t kMaxCount = 1 << 25;

  Shape shape;
  std::int64_t tokens;
  bool batch_invariant;
  bool aligned = true;    // no other views are served
  bool portable = false;  // see ops/common/planning.h

  std::int64_t& count() { return tokens; }
};

const char* name_of(Kind kind);

// Fails on sizes and dtypes that no kernel takes.
Shape checked_shape(Kind kind, std::int64_t hidden, std::int64_t streams, DType dtype);

}  // namespace lathe::mhc
