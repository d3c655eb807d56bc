// The launch that adds up the partial rows of one or two parameters' gradients.
#pragma once

#include "norm/sum_partials.h"
#include "ops/core/description.h"

namespace lathe::norm {

struct PartialSums {
  SumConfig config;
  std::int64_t words;  // in one partial row
  std::int64_t parts;

  int gradients() const { return config.second == DType::none ? 1 : 2; }

  void add_launch(ops::Plan& plan, const jit::Target& target, std::size_t params_offset) const;

  // Leaves the pointers to the caller. A row has heads of `columns`, which lie `padded` apart.
  void bind(SumParams& params, const jit::Target& target, int columns, int padded) const;
};

}  // namespace lathe::norm
