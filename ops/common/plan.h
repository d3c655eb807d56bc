// What a planner decides.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "jit/kernel.h"

namespace lathe::ops {

struct Plan {
  static constexpr std::size_t kMaxLaunches = 4;

  std::array<jit::Launch, kMaxLaunches> slots;
  std::size_t count = 0;
  std::size_t workspace_bytes = 0;

  // A count past the grid's limit stays past it, for the driver to refuse.
  void add(const jit::Kernel& kernel, std::int64_t blocks, bool persistent = false) {
    constexpr std::int64_t kMost = std::numeric_limits<std::uint32_t>::max();
    slots.at(count++) = {kernel, static_cast<std::uint32_t>(std::min(blocks, kMost)), persistent};
  }
  std::span<const jit::Launch> launches() const { return {slots.data(), count}; }
};

}  // namespace lathe::ops
