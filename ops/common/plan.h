// What a planner decides.
#pragma once

#include <array>
#include <span>

#include "jit/kernel.h"

namespace lathe::ops {

struct Plan {
  std::array<jit::Launch, 2> slots;
  std::size_t count = 0;
  std::size_t workspace_bytes = 0;

  void add(const jit::Kernel& kernel, std::uint32_t blocks) {
    slots.at(count++) = {kernel, blocks};
  }
  std::span<const jit::Launch> launches() const { return {slots.data(), count}; }
};

}  // namespace lathe::ops
