#include "ops/common/overlap.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "jit/error.h"

namespace lathe::ops {
namespace {

[[noreturn]] void reject_output(const char* name) {
  reject(name, " is an output, but its strides make its rows overlap");
}

bool overlaps_itself(const Region& r) {
  const auto nests = [&](std::int64_t count, std::int64_t stride, std::int64_t other_count,
                         std::int64_t other_stride) {
    return (count == 1 || stride >= r.run_bytes) &&
           (other_count == 1 || other_stride >= (count - 1) * stride + r.run_bytes);
  };
  return !nests(r.inner_count, r.inner_stride, r.outer_count, r.outer_stride) &&
         !nests(r.outer_count, r.outer_stride, r.inner_count, r.inner_stride);
}

// Whether runs of these lengths, each repeated with this period, never meet.
bool interleave(const Region& a, std::int64_t a_bytes, const Region& b, std::int64_t b_bytes,
                std::int64_t period) {
  if (period == 0) return false;
  const std::int64_t gap =
      (static_cast<std::int64_t>(b.start - a.start) % period + period) % period;
  return gap >= a_bytes && gap + b_bytes <= period;
}

bool clash(const Region& a, const Region& b) {
  if ((!a.written && !b.written) || a.end() <= b.start || b.end() <= a.start) return false;
  if (a.in_place && b.in_place && a.written != b.written && a.start == b.start &&
      a.outer_stride == b.outer_stride && a.inner_stride == b.inner_stride) {
    return false;
  }
  const std::int64_t outer = std::gcd(a.outer_stride, b.outer_stride);
  const std::int64_t any = std::gcd(outer, std::gcd(a.inner_stride, b.inner_stride));
  return !interleave(a, a.token_bytes(), b, b.token_bytes(), outer) &&
         !interleave(a, a.run_bytes, b, b.run_bytes, any);
}

}  // namespace

Region Region::of(const Argument& argument, Access access) {
  struct Axis {
    std::int64_t stride;
    std::int64_t count;
  };
  const lathe_tensor& tensor = argument.tensor;
  const bool written = access == Access::write;
  Region region = dense(argument.name, tensor.data, size_of(argument.dtype()), written);
  std::array<Axis, LATHE_MAX_RANK> axes{};
  int count = 0;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 0) return dense(argument.name, tensor.data, 0, written);
    if (tensor.shape[axis] == 1 || (tensor.strides[axis] == 0 && !written)) continue;
    const Axis added{tensor.strides[axis] * region.run_bytes, tensor.shape[axis]};
    int place = count++;
    for (; place > 0 && axes[place - 1].stride > added.stride; --place)
      axes[place] = axes[place - 1];
    axes[place] = added;
  }
  for (const Axis& axis : std::span(axes).first(count)) {
    if (region.outer_count == 1 && axis.stride == region.run_bytes) {
      region.run_bytes *= axis.count;
    } else if (region.outer_count > 1 && axis.stride == region.outer_count * region.outer_stride) {
      region.outer_count *= axis.count;
    } else {
      if (written && overlaps_itself(region)) reject_output(region.name);
      region.run_bytes = region.token_bytes();
      region.inner_count = std::exchange(region.outer_count, axis.count);
      region.inner_stride = std::exchange(region.outer_stride, axis.stride);
    }
  }
  return region;
}

void OverlapCheck::add(const Region& region) {
  if (data_ == Data::ignored || region.run_bytes == 0 || region.outer_count == 0) return;
  if (region.written && overlaps_itself(region)) reject_output(region.name);
  for (std::size_t i = 0; i < count_; ++i) {
    const Region& other = regions_[i];
    if (clash(other, region)) {
      reject(region.name, " overlaps ", other.name,
             region.in_place && other.in_place && region.written != other.written
                 ? "; to work in place they must be the very same view"
                 : "; they must be apart");
    }
  }
  regions_.at(count_++) = region;
}

void require_workspace(const void* workspace, std::size_t given, std::size_t needed) {
  if (needed == 0) return;
  if (workspace == nullptr || given < needed) {
    reject("workspace must have ", needed, " bytes, got ",
           workspace == nullptr ? "a null pointer" : std::to_string(given));
  }
  if (reinterpret_cast<std::uintptr_t>(workspace) % kWordBytes != 0) {
    reject("workspace must be aligned to ", kWordBytes, " bytes, got the address ", workspace);
  }
}

lathe_tensor workspace_view(void* workspace, std::size_t bytes) {
  constexpr std::size_t kMost = std::size_t{1} << 48;
  if (workspace == nullptr) return {};
  return lathe_vector(workspace, LATHE_BOOL, static_cast<std::int64_t>(std::min(bytes, kMost)));
}

void OverlapCheck::add_workspace(void* workspace, std::size_t given, std::size_t needed) {
  require_workspace(workspace, given, needed);
  add(Region::dense("workspace", workspace, static_cast<std::int64_t>(needed), true));
}

}  // namespace lathe::ops
