// What the emulated driver keeps in a TensorMap. It knows only boxes that are panels.
#pragma once

#include <array>
#include <cstring>

#include "common/types.h"

namespace lathe::emulator {

struct MappedTensor {
  static constexpr u32 kRows = 64;
  static constexpr u32 kRowWords = 8;
  static constexpr u32 kWordElements = 8;

  char* data;
  std::array<u64, 4> sizes;
  std::array<u64, 4> strides;  // in bytes
  u32 row_axis;

  static MappedTensor in(const TensorMap& map) {
    MappedTensor tensor{};
    std::memcpy(&tensor, &map, sizeof(tensor));
    return tensor;
  }

  // Calls visit(offset in the panel, address or null) for each word of a box.
  template <class Visit>
  void for_each_word(Corner corner, const Visit& visit) const {
    for (u32 i = 0; i < kRows * kRowWords; ++i) {
      const u32 row = i / kRowWords;
      Corner place = corner;
      place.at[0] += i % kRowWords * kWordElements;
      place.at[row_axis] += row;
      u64 offset = 0;
      bool inside = true;
      for (int axis = 0; axis < 4; ++axis) {
        inside = inside && place.at[axis] < sizes[axis];
        offset += place.at[axis] * strides[axis];
      }
      visit((i ^ row % kRowWords) * kWordBytes, inside ? data + offset : nullptr);
    }
  }
};

}  // namespace lathe::emulator
