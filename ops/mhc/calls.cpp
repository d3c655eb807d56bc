#include "ops/mhc/calls.h"

#include <bit>
#include <cfloat>

#include "ops/common/remembered_launch.h"

namespace lathe::mhc {
namespace {

using ops::Argument;
using Sizes = std::initializer_list<std::int64_t>;

using ops::Access;

// Checks each tensor against the residual, and all against each other.
class Tensors {
 public:
  Tensors(Kind kind, const lathe_tensor& residual, ops::Data data) : overlaps(data), data_(data) {
    const Argument argument{"residual", residual, ops::kHalves};
    ops::check_required(argument, data);
    ops::require_rank(argument, 2, LATHE_MAX_RANK, "[tokens..., streams, hidden]");
    token_axes_ = argument.shape().first(residual.rank - 2);
    shape = checked_shape(kind, argument.shape().back(), residual.shape[residual.rank - 2],
                          argument.dtype());
    tokens = ops::count_positions(argument, residual.rank - 2);
    if (tokens > Problem::kMaxCount)
      reject("there may be up to ", Problem::kMaxCount, " tokens, got ", tokens);
  }

  // The last `dense` of a token's own axes must be contiguous. `partner` may be the same view.
  Tokens per_token(const Argument& argument, bool used, Sizes own, int dense, Access access,
                   const lathe_tensor& partner) {
    if (!admit(argument, used)) return {};
    ops::require_shape(argument, token_axes_, own, "from residual");
    if (tokens == 0) return {};
    ops::require_contiguous(argument, dense);
    const lathe_tensor& tensor = argument.tensor;
    const int element = size_of(argument.dtype());
    const std::int64_t stride =
        ops::merged_stride(argument, static_cast<int>(token_axes_.size())) * element;
    if (stride > UINT32_MAX) reject(argument.name, " must have its tokens less than 4 GiB apart");
    const Tokens view{static_cast<char*>(tensor.data),
                      std::ssize(own) > dense ? tensor.strides[token_axes_.size()] * element : 0,
                      static_cast<u32>(stride)};
    ops::require_aligned(argument, dense,
                         own.size() == 1 && element == 4 ? 4 * shape.streams : kWordBytes);
    ops::Region region = ops::Region::of(argument, access);
    region.in_place = tensor.data == partner.data;
    overlaps.add(region);
    return view;
  }

  void parameter(const Argument& argument, bool used, Sizes sizes, int alignment) {
    if (!admit(argument, used)) return;
    ops::require_shape(argument, sizes, "from residual");
    ops::require_contiguous(argument, argument.tensor.rank);
    ops::require_aligned(argument, argument.tensor.rank, alignment);
    overlaps.add(argument, Access::read);
  }

  Shape shape{};
  std::int64_t tokens = 0;
  ops::OverlapCheck overlaps;

 private:
  bool admit(const Argument& argument, bool used) const {
    ops::check_optional(argument, data_);
    if (!used && argument.present()) reject(argument.name, " must be absent: this op has none");
    if (!used) return false;
    ops::require(argument);
    if (&argument.accepted == &ops::kHalves)
      ops::require_dtype(argument, shape.dtype, "that of residual");
    return true;
  }

  ops::Data data_;
  std::span<const std::int64_t> token_axes_;
};

float checked_number(const char* name, double value) {
  if (!(value >= 0 && value <= FLT_MAX))
    reject(name, " must be a finite number that is not negative, got ", value);
  return static_cast<float>(value);
}

void take_options(const lathe_mhc_args& args, Params& params) {
  constexpr int kMaxIterations = 1000;
  params.rms_eps = checked_number("rms_eps", args.rms_eps);
  params.pre_eps = checked_number("pre_eps", args.pre_eps);
  params.sinkhorn_eps = checked_number("sinkhorn_eps", args.sinkhorn_eps);
  params.norm_eps = checked_number("norm_eps", args.norm_eps);
  params.post_mult = args.post_mult == 0 ? 2 : checked_number("post_mult", args.post_mult);
  if (args.sinkhorn_iters < 0 || args.sinkhorn_iters > kMaxIterations)
    reject("sinkhorn_iters must be from 0 to ", kMaxIterations, ", got ", args.sinkhorn_iters);
  params.sinkhorn_iters = args.sinkhorn_iters == 0 ? 20 : args.sinkhorn_iters;
}

Problem examine(Kind kind, const lathe_mhc_args& a, ops::Data data, Params& params) {
  using ops::kHalves;
  using ops::kSingles;
  using enum Access;
  Tensors all(kind, a.residual, data);
  const Shape& shape = all.shape;
  const std::int64_t n = shape.streams;
  const std::int64_t h = shape.hidden;
  const bool mixes = shape.mixes();
  const bool projects = kind != Kind::post;
  const bool gates = shape.has_gates();

  params.residual =
      all.per_token({"residual", a.residual, kHalves}, true, {n, h}, 1, read, a.residual_out);
  params.x = all.per_token({"x", a.x, kHalves}, mixes, {h}, 1, read, a.out);
  params.post = all.per_token({"post", a.post, kSingles}, mixes, {n}, 1, read, a.post_out);
  params.comb = all.per_token({"comb", a.comb, kSingles}, mixes, {n, n}, 2, read, a.comb_out);
  all.parameter({"fn", a.fn, kSingles}, projects, {shape.rows(), n * h}, kWordBytes);
  all.parameter({"base", a.base, kSingles}, projects, {shape.rows()}, 4);
  all.parameter({"scale", a.scale, kSingles}, projects, {gates ? 3 : 1}, 4);
  all.parameter({"weight", a.weight, kHalves}, projects && ops::is_present(a.weight), {h},
                kWordBytes);
  params.residual_out =
      all.per_token({"residual_out", a.residual_out, kHalves}, mixes, {n, h}, 1, write, a.residual);
  params.out = all.per_token({"out", a.out, kHalves}, projects, {h}, 1, write, a.x);
  params.post_out = all.per_token({"post_out", a.post_out, kSingles}, gates, {n}, 1, write, a.post);
  params.comb_out =
      all.per_token({"comb_out", a.comb_out, kSingles}, gates, {n, n}, 2, write, a.comb);
  all.overlaps.add_workspace(ops::workspace_view(a.workspace, a.workspace_bytes));
  take_options(a, params);
  params.tokens = static_cast<u32>(all.tokens);
  return {shape, all.tokens, a.batch_invariant != 0};
}

ops::Signature signature_of(Kind kind, const lathe_mhc_args& a, const lathe_tensor& workspace) {
  const auto bits = [](double value) { return std::bit_cast<std::int64_t>(value); };
  return {{static_cast<int>(kind), bits(a.rms_eps), bits(a.pre_eps), bits(a.sinkhorn_eps),
           bits(a.norm_eps), bits(a.post_mult), a.sinkhorn_iters, a.batch_invariant},
          {&a.residual, &a.x, &a.post, &a.comb, &a.residual_out, &a.fn, &a.base, &a.scale,
           &a.weight, &a.out, &a.post_out, &a.comb_out, &workspace}};
}

void point_at(const lathe_mhc_args& args, Params& params) {
  params.residual.data = static_cast<char*>(args.residual.data);
  params.x.data = static_cast<char*>(args.x.data);
  params.post.data = static_cast<char*>(args.post.data);
  params.comb.data = static_cast<char*>(args.comb.data);
  params.residual_out.data = static_cast<char*>(args.residual_out.data);
  params.out.data = static_cast<char*>(args.out.data);
  params.post_out.data = static_cast<char*>(args.post_out.data);
  params.comb_out.data = static_cast<char*>(args.comb_out.data);
  params.fn = static_cast<const float*>(args.fn.data);
  params.base = static_cast<const float*>(args.base.data);
  params.scale = static_cast<const float*>(args.scale.data);
  params.weight = static_cast<const char*>(args.weight.data);
  params.partials = static_cast<Word*>(args.workspace);
}

}  // namespace

Problem describe(Kind kind, const lathe_mhc_args& args) {
  Params unused{};
  return examine(kind, args, ops::Data::ignored, unused);
}

void launch(jit::Runtime& runtime, Kind kind, const lathe_mhc_args& args, CUstream stream) {
  const lathe_tensor workspace = ops::workspace_view(args.workspace, args.workspace_bytes);
  ops::launch_remembered<Problem, Params>(
      runtime, signature_of(kind, args, workspace),
      {args.config, stream, args.residual.data, &workspace},
      [&](Params& params) { return examine(kind, args, ops::Data::needed, params); },
      [&](Params& params) { point_at(args, params); });
}

}  // namespace lathe::mhc
