#include "ops/delta/decode.h"

namespace lathe::delta {
namespace {

using namespace fields;

// clang-format off
constexpr auto kProblemFields = LATHE_FIELDS(DecodeProblem,
    nested(LATHE_MEMBER(batch), ops::kBatchFields<ops::Counted::sequences, 1>),
    nested(LATHE_MEMBER(shape), kShapeFields),
    record_key(LATHE_MEMBER(record)).or_none().by_default(DType::none));
// clang-format on

}  // namespace

const ops::Tables Decode::kTables{rule_arguments(), kProblemFields, kDecodeFields};

const jit::KernelTemplate Decode::kKernel{.op = "gated_delta_decode",
                                          .header = "delta/decode.cuh",
                                          .function = "delta::decode",
                                          .config_type = "delta::DecodeConfig",
                                          .fields = kDecodeFields,
                                          .params_type = "delta::DecodeParams",
                                          .params_bytes = sizeof(DecodeParams)};

DecodeProblem Decode::check(ops::Call& call, const Args& args, Params& params) {
  CheckedRule rule = check_rule(call, args, params.rule);
  const DType record =
      take_replay(call, RingTensors::of(call, args), FlushRule::of(call, args), rule, params.ring);
  if (record != DType::none) {
    if (args.gate_form == LATHE_GATES_LINEAR)
      reject("a record has log alpha, so replay needs the gate_form log, raw or bounded");
    if (args.checkpoint_interval != 0) reject("checkpoint_interval does not go with replay");
  }
  return {rule.batch.problem(), rule.shape, record};
}

void Decode::settle(Problem& problem) {
  problem.batch.settle();
  check_heads(problem.shape);
  if (problem.record != DType::none) check_replayable(problem.shape);
}

}  // namespace lathe::delta
