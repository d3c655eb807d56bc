#include "ops/core/overlap.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace lathe::ops {
namespace {

void refuse_self_overlap(const char* name, const Region& r) {
  const auto nests = [&](std::int64_t count, std::int64_t stride, std::int64_t other_count,
                         std::int64_t other_stride) {
    return (count == 1 || stride >= r.run_bytes) &&
           (other_count == 1 || other_stride >= (count - 1) * stride + r.run_bytes);
  };
  if (!nests(r.inner_count, r.inner_stride, r.outer_count, r.outer_stride) &&
      !nests(r.outer_count, r.outer_stride, r.inner_count, r.inner_stride)) {
    reject(name, " is an output, but its strides make its rows overlap");
  }
}

// Whether runs of these lengths, each repeated with this period, never meet.
bool interleave(const Region& a, std::int64_t a_bytes, const Region& b, std::int64_t b_bytes,
                std::int64_t period) {
  if (period == 0) return false;
  const std::int64_t gap =
      (static_cast<std::int64_t>(b.start - a.start) % period + period) % period;
  return gap >= a_bytes && gap + b_bytes <= period;
}

bool overlap(const Region& a, const Region& b) {
  if (a.end() <= b.start || b.end() <= a.start) return false;
  const std::int64_t outer = std::gcd(a.outer_stride, b.outer_stride);
  const std::int64_t any = std::gcd(outer, std::gcd(a.inner_stride, b.inner_stride));
  return !interleave(a, a.outer_bytes(), b, b.outer_bytes(), outer) &&
         !interleave(a, a.run_bytes, b, b.run_bytes, any);
}

void check_pair(const Claim& written, const Claim& other, const void* args) {
  if (!overlap(other.region, written.region)) return;
  const Argument& output = *written.argument;
  const bool may_be_same = !other.argument->is_written() && output.in_place_group != 0 &&
                           output.in_place_group == other.argument->in_place_group;
  if (may_be_same && is_same_view(output.tensor_in(args), other.argument->tensor_in(args))) return;
  reject(
      output.member.name, " overlaps ", other.argument->member.name,
      may_be_same ? "; to work in place they must be the very same view" : "; they must be apart");
}

// Calls visit(claim) for the tensors that are written, or for the others.
template <class Visit>
void for_each_claim(const Op& op, const void* args, bool written, const Visit& visit) {
  for (const Argument& argument : op.arguments) {
    if (!argument.is_tensor() || argument.is_written() != written) continue;
    const Tensor tensor{argument.member.name, argument.tensor_in(args)};
    if (count_elements(tensor) > 0) visit(Claim{&argument, Region::of(tensor, written)});
  }
}

}  // namespace

Region Region::of(const Tensor& tensor, bool is_written) {
  struct Axis {
    std::int64_t stride;
    std::int64_t count;
  };
  const lathe_tensor& view = tensor.view;
  Region region{tensor.address(), size_of(tensor.dtype())};
  std::array<Axis, LATHE_MAX_RANK> axes{};
  int count = 0;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (view.shape[axis] == 1 || (view.strides[axis] == 0 && !is_written)) continue;
    const Axis added{view.strides[axis] * region.run_bytes, view.shape[axis]};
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
      if (is_written) refuse_self_overlap(tensor.name, region);
      region.run_bytes = region.outer_bytes();
      region.inner_count = std::exchange(region.outer_count, axis.count);
      region.inner_stride = std::exchange(region.outer_stride, axis.stride);
    }
  }
  if (is_written) refuse_self_overlap(tensor.name, region);
  return region;
}

void check_overlaps(const Op& op, const void* args, std::vector<Claim>& claims) {
  claims.clear();
  for_each_claim(op, args, false, [&](const Claim& input) { claims.push_back(input); });
  for_each_claim(op, args, true, [&](const Claim& written) {
    for (const Claim& other : claims) check_pair(written, other, args);
    claims.push_back(written);
  });
}

void check_workspace_overlap(const Op& op, const void* args, const Region& workspace) {
  const Claim written{op.find_argument(Argument::Role::workspace), workspace};
  for (const bool is_written : {false, true}) {
    for_each_claim(op, args, is_written,
                   [&](const Claim& other) { check_pair(written, other, args); });
  }
}

}  // namespace lathe::ops
