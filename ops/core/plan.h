// What a planner decides.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "base/error.h"
#include "jit/kernel.h"

namespace lathe::ops {

class Plan {
 public:
  // They lie in place, so that planning needs no heap.
  static constexpr std::size_t kMaxLaunches = 8;

  // A count past the grid's limit stays past it, for the driver to refuse.
  jit::Launch& add(const jit::Kernel& kernel, std::int64_t blocks) {
    constexpr std::int64_t kMost = std::numeric_limits<std::uint32_t>::max();
    if (count_ == kMaxLaunches) fail(LATHE_ERROR_INTERNAL, "a plan needs more than kMaxLaunches");
    return launches_[count_++] = {kernel, static_cast<std::uint32_t>(std::min(blocks, kMost))};
  }
  // Another op's launches, whose Params lie this far into this one's.
  void add_all(const Plan& other, std::size_t params_offset) {
    for (const jit::Launch& launch : other.launches()) {
      jit::Launch& added = add(launch.kernel, launch.blocks) = launch;
      added.params_offset += params_offset;
    }
  }
  std::span<const jit::Launch> launches() const { return {launches_.data(), count_}; }

  std::size_t workspace_bytes = 0;

 private:
  std::array<jit::Launch, kMaxLaunches> launches_;
  std::size_t count_ = 0;
};

}  // namespace lathe::ops
