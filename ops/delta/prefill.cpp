#include "ops/delta/prefill.h"

#include "ops/delta/panel_maps.h"

namespace lathe::delta {
namespace {

using namespace fields;

// clang-format off
constexpr auto kProblemFields = LATHE_FIELDS(PrefillProblem,
    nested(LATHE_MEMBER(batch), ops::kBatchFields<ops::Counted::tokens, ops::kMaxTokens>),
    nested(LATHE_MEMBER(shape), kShapeFields),
    key(LATHE_MEMBER(batch_invariant), kInvariantHelp).flag());

constexpr auto kChunkedFields = LATHE_FIELDS(PrefillConfig,
    nested(LATHE_MEMBER(shape), kShapeFields),
    knob(LATHE_MEMBER(wgmma)).flag(),
    knob(LATHE_MEMBER(groups)),
    knob(LATHE_MEMBER(helpers)),
    knob(LATHE_MEMBER(stages)),
    knob(LATHE_MEMBER(ahead)),
    knob(LATHE_MEMBER(prepared)).flag(),
    derived(LATHE_MEMBER(summarises)).flag());

constexpr auto kConfigFields = LATHE_FIELDS(Prefill::Config,
    nested(LATHE_MEMBER(chunked), kChunkedFields),
    derived(LATHE_MEMBER(recurrent)),
    knob(LATHE_MEMBER(split)),
    knob(LATHE_MEMBER(persistent)));

constexpr auto kScheduleFields = LATHE_FIELDS(ScheduleConfig,
    derived(LATHE_MEMBER(shortest_segment)));

constexpr auto kChainFields = LATHE_FIELDS(ChainConfig,
    nested(LATHE_MEMBER(shape), kShapeFields));
// clang-format on

constexpr jit::KernelTemplate kernel(const char* stage, const char* header, const char* function,
                                     const char* config_type, std::span<const Field> list) {
  return {.op = "gated_delta_prefill",
          .stage = stage,
          .header = header,
          .function = function,
          .config_type = config_type,
          .fields = list,
          .params_type = "delta::PrefillParams",
          .params_bytes = sizeof(PrefillParams)};
}

}  // namespace

const ops::Tables Prefill::kTables{rule_arguments(), kProblemFields, kConfigFields};

const jit::KernelTemplate Prefill::kScheduleKernel =
    kernel("_schedule", "delta/prefill/schedule.cuh", "delta::schedule", "delta::ScheduleConfig",
           kScheduleFields);
const jit::KernelTemplate Prefill::kPrepareKernel =
    kernel("_prepare", "delta/prefill/prepare.cuh", "delta::prepare", "delta::PrefillConfig",
           kChunkedFields);
const jit::KernelTemplate Prefill::kChainKernel =
    kernel("_chain", "delta/prefill/chain.cuh", "delta::chain", "delta::ChainConfig", kChainFields);
const jit::KernelTemplate Prefill::kChunkedKernel = kernel(
    "", "delta/prefill/prefill.cuh", "delta::prefill", "delta::PrefillConfig", kChunkedFields);

// Decode's kernel takes just the first member of the params.
PrefillProblem Prefill::check(ops::Call& call, const Args& args, Params& params) {
  auto [batch, shape] = check_rule(call, args, params.rule);
  if (args.indices.rank > 1 || args.write_indices.rank > 1)
    reject("indices and write_indices must have one axis: drafts belong to gated_delta_decode");
  if (args.q.rank == 3 && !ops::is_present(args.cu_seqlens))
    reject("q must have the axes [sequences, length, heads, K], or come with cu_seqlens");
  batch.needs_alignment(call[args.v]);
  batch.needs_alignment(call[args.out]);
  return {batch.problem(), shape, args.batch_invariant != 0};
}

void Prefill::settle(Problem& problem) {
  problem.batch.settle_packed();
  check_heads(problem.shape);
}

void Prefill::launch(Params& params, ops::Launches launches, CUstream stream) {
  if (params.mapped != 0) move_panel_maps(params);
  ops::launch_in_turn(params, launches, stream);
}

}  // namespace lathe::delta
