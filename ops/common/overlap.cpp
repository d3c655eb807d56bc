#include "ops/common/overlap.h"

#include <numeric>

#include "jit/error.h"

namespace lathe::ops {
namespace {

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

void OverlapCheck::add(const Region& region) {
  if (region.run_bytes == 0 || region.outer_count == 0) return;
  if (region.written && overlaps_itself(region)) {
    reject(region.name, " is an output, but its strides make its rows overlap");
  }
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

}  // namespace lathe::ops
