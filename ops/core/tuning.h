// Measured configs that take the place of a rule's. They do not change once a context serves.
#pragma once

#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "ops/core/problem.h"

namespace lathe::ops {

struct Tuned {
  struct Range {
    const Field* size;
    std::int64_t least;
    std::int64_t most;
  };

  std::vector<Range> ranges;  // one for each of the problem's sizes
  std::string config;

  bool serves(const Problem& problem) const;
};

class Tuning {
 public:
  // The problem's sizes do not matter here.
  void add(const Problem& problem, const jit::Architecture& architecture, Tuned tuned);

  // For any sizes. Where the problem has no entries, it takes those of a twin that is as fast: with
  // bf16 for fp16, and with the default for each key that does not affect the speed.
  std::span<const Tuned> entries(const Problem& problem,
                                 const jit::Architecture& architecture) const;

  // The first entry that serves the problem's sizes, or null. It allocates nothing.
  const Tuned* find(const Problem& problem, const jit::Architecture& architecture) const;

 private:
  using Key = std::tuple<const Op*, const jit::Architecture*, Box>;

  std::map<Key, std::vector<Tuned>> entries_;
};

struct Tunings {
  Tuning own;             // from the user's file; it goes first
  const Tuning& shipped;  // from config/tuning
};

}  // namespace lathe::ops
