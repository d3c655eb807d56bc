#include "ops/delta/decode.h"

namespace lathe::delta {
namespace {

using namespace fields;

// clang-format off
constexpr auto kProblemFields = LATHE_FIELDS(DecodeProblem,
    nested(LATHE_MEMBER(batch), ops::kBatchFields<ops::Counted::sequences, 1>),
    nested(LATHE_MEMBER(shape), kShapeFields));
// clang-format on

}  // namespace

const ops::Tables Decode::kTables{rule_arguments(), kProblemFields, kDecodeFields};

const jit::KernelTemplate Decode::kKernel{.op = "gated_delta_decode",
                                          .header = "delta/decode.cuh",
                                          .function = "delta::decode",
                                          .config_type = "delta::DecodeConfig",
                                          .fields = kDecodeFields,
                                          .params_type = "delta::RuleParams",
                                          .params_bytes = sizeof(RuleParams)};

DecodeProblem Decode::check(ops::Call& call, const Args& args, Params& params) {
  const CheckedRule rule = check_rule(call, args, params);
  return {rule.batch.problem(), rule.shape};
}

void Decode::settle(Problem& problem) {
  problem.batch.settle();
  check_heads(problem.shape);
}

}  // namespace lathe::delta
