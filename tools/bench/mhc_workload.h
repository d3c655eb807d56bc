// What the workloads of mHC's two passes share. They always have the fused norm, and parameters of
// the size that DeepSeek-V4 has.
#pragma once

#include "tools/bench/mhc_reference.h"
#include "tools/bench/workload.h"

namespace lathe::tools::mhc_workload {

using namespace mhc;

enum : std::size_t {
  kResidual,
  kX,
  kPost,
  kComb,
  kResidualOut,
  kFn,
  kBase,
  kScale,
  kWeight,
  kOut,
  kPostOut,
  kCombOut,
  kPre,
  kPreOut,
  kForwardBuffers
};

inline std::vector<Buffer> buffers_of(const Shape& shape, std::int64_t tokens) {
  const std::int64_t n = shape.streams;
  const std::int64_t h = shape.hidden;
  const bool projects = shape.projects();
  const bool collapses = shape.kind != Kind::post;
  const bool is_shifted = shape.pre_form == PreForm::shifted;
  const auto only = [](bool used, const Buffer& buffer) { return used ? buffer : Buffer{}; };
  return {{shape.dtype, tokens * n * h},
          only(shape.mixes(), {shape.dtype, tokens * h}),
          only(shape.mixes(), {DType::f32, tokens * n, false, 1, 0.3}),
          only(shape.mixes() && shape.has_comb(), {DType::f32, tokens * n * n, false, 0.25, 0.1}),
          only(shape.mixes(), {shape.dtype, tokens * n * h, true}),
          only(projects, {shape.fn, shape.rows() * n * h, false, 0, 0.05}),
          only(projects, {DType::f32, shape.rows(), false, 0, 2}),
          only(projects, {DType::f32, shape.scales(), false, 0, 0, 0, {0.1, 0.1, 0.3}}),
          only(collapses, {shape.dtype, h, false, 1, 0.2}),
          only(collapses && !shape.quant.is_on(), {shape.dtype, tokens * h, true}),
          only(shape.has_gates(), {DType::f32, tokens * n, true}),
          only(shape.has_gates() && shape.has_comb(), {DType::f32, tokens * n * n, true}),
          only(is_shifted, {DType::f32, tokens * n, false, 0.5, 0.1}),
          only(is_shifted && shape.has_gates(), {DType::f32, tokens * n, true})};
}

inline Site site_in(const Shape& shape, const InputReader& read) {
  Site site{read(kFn, 0, std::int64_t{shape.rows()} * shape.streams * shape.hidden),
            read(kBase, 0, shape.rows()), read(kScale, 0, shape.scales()),
            read(kWeight, 0, shape.hidden)};
  site.comb_form = shape.comb_form;
  site.eps_outside = shape.eps_outside != 0;
  return site;
}

// The members that both passes' structs have.
template <class Args>
Args site_args(const Shape& shape, const Views& views) {
  const std::int64_t n = shape.streams;
  const std::int64_t h = shape.hidden;
  Args args{};
  args.residual = views(kResidual, {n, h});
  args.x = views(kX, {h});
  args.post = views(kPost, {n});
  args.comb = views(kComb, {n, n});
  args.fn = views(kFn, {n * h});
  args.base = views(kBase);
  args.scale = views(kScale);
  args.weight = views(kWeight);
  args.pre = views(kPre, {n});
  args.rms_eps = args.pre_eps = args.sinkhorn_eps = args.norm_eps = Site().rms_eps;
  return args;
}

}  // namespace lathe::tools::mhc_workload
