#include "ops/mhc/ops.h"

#include "ops/common/make_op.h"
#include "ops/mhc/planner.h"
#include "ops/mhc/workloads.h"

namespace lathe::mhc {
namespace {

template <Kind kKind>
Problem problem_of(const ops::Spec& spec) {
  return {checked_shape(kKind, spec["hidden"], spec["streams"], spec.dtype("dtype")),
          spec["tokens"], spec["batch_invariant"] != 0};
}

template <Kind kKind>
ops::Op make(const char* summary) {
  using enum ops::Field::Kind;
  return ops::make_op<problem_of<kKind>>(
      name_of(kKind), summary,
      {{"hidden", integer, ops::Field::kRequired, "elements in a row", kMaxHidden},
       {"dtype", dtype, ops::Field::kRequired, "dtype of the inputs"},
       {"streams", integer, 4, "residual streams: 2 or 4", 4},
       {"batch_invariant", flag, 0, "a token's bits do not depend on the batch"},
       {"tokens", integer, 1, "token count", Problem::kMaxCount, {}, true}});
}

}  // namespace

ops::Spec spec_of(const Problem& p) {
  return ops::make_spec(name_of(p.shape.kind), {{"hidden", p.shape.hidden},
                                                {"dtype", p.shape.dtype},
                                                {"streams", p.shape.streams},
                                                {"batch_invariant", p.batch_invariant},
                                                {"tokens", p.tokens}});
}

ops::Op op(Kind kind) {
  if (kind == Kind::pre) return make<Kind::pre>("mHC: the gates and a sub-layer's input");
  if (kind == Kind::post) return make<Kind::post>("mHC: mixes the streams, and adds x");
  if (kind == Kind::fused) return make<Kind::fused>("mHC: post and the next pre in one pass");
  return make<Kind::head>("mHC: collapses the streams after the last layer");
}

}  // namespace lathe::mhc
