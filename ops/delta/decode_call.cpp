#include <bit>

#include "ops/common/remembered_launch.h"
#include "ops/delta/calls.h"
#include "ops/delta/rule_checks.h"

namespace lathe::delta {
namespace {

ops::Signature signature_of(const lathe_gated_delta_args& a) {
  return {{std::bit_cast<std::int64_t>(a.scale), a.first_valid_slot, a.gate_form, a.double_beta,
           a.l2norm, a.head_map, a.reserved, a.checkpoint_interval},
          {&a.q, &a.k, &a.v, &a.out, &a.g, &a.beta, &a.A_log, &a.dt_bias, &a.cu_seqlens,
           &a.initial_state, &a.final_state, &a.pool, &a.indices, &a.write_indices, &a.accepted,
           &a.has_initial_state, &a.checkpoint_cu_starts, &a.checkpoints, &a.checkpoint_indices}};
}

void point_at(const lathe_gated_delta_args& args, RuleParams& params) {
  params.q.data = static_cast<char*>(args.q.data);
  params.k.data = static_cast<char*>(args.k.data);
  params.v.data = static_cast<char*>(args.v.data);
  params.out.data = static_cast<char*>(args.out.data);
  params.gates.views[Gates::kG].view.data = static_cast<char*>(args.g.data);
  params.gates.views[Gates::kBeta].view.data = static_cast<char*>(args.beta.data);
  params.gates.views[Gates::kALog].view.data = static_cast<char*>(args.A_log.data);
  params.gates.views[Gates::kDtBias].view.data = static_cast<char*>(args.dt_bias.data);
  StateFields(args).point(params.sequences);
  Checkpoints& points = params.checkpoints;
  points.starts.data = static_cast<char*>(args.checkpoint_cu_starts.data);
  points.indices.data = static_cast<char*>(args.checkpoint_indices.data);
  points.states.data =
      static_cast<char*>(points.indices.columns != 0 ? args.pool.data : args.checkpoints.data);
}

DecodeProblem examine(const lathe_gated_delta_args& args, ops::Data data, RuleParams& params) {
  CheckedRule rule(args, data);
  params = rule.params();
  return {rule.batch().problem(), rule.shape()};
}

}  // namespace

DecodeProblem describe_decode(const lathe_gated_delta_args& args) {
  RuleParams unused{};
  return examine(args, ops::Data::ignored, unused);
}

void launch_decode(jit::Runtime& runtime, const lathe_gated_delta_args& args, CUstream stream) {
  ops::launch_remembered<DecodeProblem, RuleParams>(
      runtime, signature_of(args), {args.config, stream, args.q.data},
      [&](RuleParams& params) { return examine(args, ops::Data::needed, params); },
      [&](RuleParams& params) { point_at(args, params); });
}

}  // namespace lathe::delta
