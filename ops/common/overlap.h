// Refuses calls whose outputs would overwrite each other or an input.
#pragma once

#include <array>
#include <cstdint>

#include "ops/common/tensor.h"

namespace lathe::ops {

// Runs of bytes at [outer, inner] positions. An axis of one position has the stride 0.
struct Region {
  const char* name;
  std::uintptr_t start;
  std::int64_t run_bytes;
  std::int64_t outer_count;
  std::int64_t outer_stride;
  std::int64_t inner_count;
  std::int64_t inner_stride;
  bool written;
  bool in_place;  // it may be the very same view as an opposite region that says so too

  static Region dense(const char* name, const void* data, std::int64_t bytes, bool written) {
    return {name, reinterpret_cast<std::uintptr_t>(data), bytes, 1, 0, 1, 0, written, false};
  }

  // Of a well-formed tensor. If it has more than two strides, the runs take in the narrowest gaps.
  static Region of(const Argument& argument, Access access);

  std::int64_t token_bytes() const { return (inner_count - 1) * inner_stride + run_bytes; }
  std::uintptr_t end() const { return start + (outer_count - 1) * outer_stride + token_bytes(); }
};

// Fails if it is too small or misaligned.
void require_workspace(const void* workspace, std::size_t given, std::size_t needed);

// As a tensor of bytes, or an absent one.
lathe_tensor workspace_view(void* workspace, std::size_t bytes);

class OverlapCheck {
 public:
  // Without data, there is nothing to check.
  explicit OverlapCheck(Data data) : data_(data) {}

  // Fails if this region clashes with itself or with one added before. Views that interleave, such
  // as q and k in one packed buffer, do not clash.
  void add(const Region& region);
  // The same for a well-formed tensor, which may be absent.
  void add(const Argument& argument, Access access) {
    if (data_ == Data::needed && argument.present()) add(Region::of(argument, access));
  }

  // Also fails if it is too small or misaligned.
  void add_workspace(void* workspace, std::size_t given, std::size_t needed);
  // All of it, for ops that check before they plan.
  void add_workspace(const lathe_tensor& view) {
    add(Region::dense("workspace", view.data, view.shape[0], true));
  }

 private:
  Data data_;
  std::array<Region, 24> regions_;
  std::size_t count_ = 0;
};

}  // namespace lathe::ops
