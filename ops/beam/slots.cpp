#include "ops/beam/slots.h"

namespace lathe::beam {
namespace {

using namespace fields;
using namespace ops::arguments;

// clang-format off
constexpr auto kResetArguments = LATHE_ARGUMENTS(lathe_beam_reset_args,
    updated(LATHE_MEMBER(state), kInts).required(),
    input(LATHE_MEMBER(slots), kIndices),
    number(LATHE_MEMBER(beams)),
    number(LATHE_MEMBER(max_length)),
    input(LATHE_MEMBER(end_ids), kIndices),
    input(LATHE_MEMBER(max_new_tokens), kIndices),
    input(LATHE_MEMBER(length_penalty), kSingles),
    input(LATHE_MEMBER(early_stopping), kIndices),
    input(LATHE_MEMBER(diversity_rate), kSingles),
    input(LATHE_MEMBER(prompt_lengths), kIndices),
    flag(LATHE_MEMBER(without_pool)),
    reserved(LATHE_MEMBER(reserved)),
    config(LATHE_MEMBER(config)),
    updated(LATHE_MEMBER(indirection), kInts));

constexpr auto kFinalizeArguments = LATHE_ARGUMENTS(lathe_beam_finalize_args,
    input(LATHE_MEMBER(state), kInts).required(),
    input(LATHE_MEMBER(slots), kIndices),
    number(LATHE_MEMBER(beams)),
    number(LATHE_MEMBER(max_length)),
    output(LATHE_MEMBER(tokens), kIndices).required(),
    output(LATHE_MEMBER(log_probs), kSingles),
    output(LATHE_MEMBER(lengths), kIndices),
    output(LATHE_MEMBER(scores), kSingles),
    output(LATHE_MEMBER(cum_log_probs), kSingles),
    output(LATHE_MEMBER(counts), kIndices),
    number(LATHE_MEMBER(pad_id)),
    reserved(LATHE_MEMBER(reserved)),
    config(LATHE_MEMBER(config)),
    number(LATHE_MEMBER(results)).zero_for_default());

constexpr auto kSlotProblemFields = LATHE_FIELDS(SlotProblem,
    size(LATHE_MEMBER(requests), "request count").up_to(kMaxRequests).as_count(),
    derived(LATHE_MEMBER(results)));

constexpr auto kSlotConfigFields = LATHE_FIELDS(SlotConfig,
    derived(LATHE_MEMBER(threads)));
// clang-format on

// With a block for each request and result.
ops::Plan plan_blocks(const jit::KernelTemplate& kernel, const SlotProblem& problem,
                      const SlotConfig& config) {
  ops::Plan result;
  result.add({kernel, config, {.threads = config.threads}}, problem.requests * problem.results);
  return result;
}

}  // namespace

const ops::Tables Reset::kTables{kResetArguments, kSlotProblemFields, kSlotConfigFields};
const ops::Tables Finalize::kTables{kFinalizeArguments, kSlotProblemFields, kSlotConfigFields};

const jit::KernelTemplate Reset::kKernel{.op = "beam_reset",
                                         .header = "beam/reset.cuh",
                                         .function = "beam::reset",
                                         .config_type = "beam::SlotConfig",
                                         .fields = kSlotConfigFields,
                                         .params_type = "beam::ResetParams",
                                         .params_bytes = sizeof(ResetParams)};

const jit::KernelTemplate Finalize::kKernel{.op = "beam_finalize",
                                            .header = "beam/finalize.cuh",
                                            .function = "beam::finalize",
                                            .config_type = "beam::SlotConfig",
                                            .fields = kSlotConfigFields,
                                            .params_type = "beam::FinalizeParams",
                                            .params_bytes = sizeof(FinalizeParams)};

SlotProblem Reset::check(ops::Call& call, const Args& args, Params& params) {
  const Checker checker(call);
  const std::int64_t n = checker.take_slots(params.slots, args, -1);
  if (ops::is_present(args.end_ids)) {
    ops::require_rank(call[args.end_ids], 2, 2, "[requests, end ids]");
    if (args.end_ids.shape[1] > kMaxEnds)
      reject("a request may have up to ", kMaxEnds, " end ids, got ", args.end_ids.shape[1]);
    params.end_count = static_cast<u32>(args.end_ids.shape[1]);
  }
  checker.take(params.end_ids, args.end_ids, {n, params.end_count});
  checker.take(params.max_new_tokens, args.max_new_tokens, {n});
  checker.take(params.length_penalty, args.length_penalty, {n});
  checker.take(params.early_stopping, args.early_stopping, {n});
  checker.take(params.diversity_rate, args.diversity_rate, {n});
  checker.take(params.prompt_lengths, args.prompt_lengths, {n});
  params.positions = checker.take_indirection(params.indirection, args.indirection, params.slots);
  params.pooled = args.without_pool == 0;
  return {n, 1};
}

ops::Output Reset::shape_output(const ops::Tensors& call, const Args& /*args*/,
                                const lathe_tensor& output) {
  ops::refuse_to_shape(call[output]);
}

ops::Plan Reset::plan(const Problem& problem, const Config& config, const jit::Target& /*target*/) {
  return plan_blocks(kKernel, problem, config);
}

SlotProblem Finalize::check(ops::Call& call, const Args& args, Params& params) {
  const Checker checker(call);
  const std::int64_t* given = args.tokens.shape;
  ops::require_rank(call[args.tokens], 3, 3, "[requests, results, positions]");
  const std::int64_t n = checker.take_slots(params.slots, args, given[0]);
  const int results = checked_size("the number of results",
                                   args.results != 0 ? args.results : given[1], args.beams);
  params.results = results;
  params.positions = checked_size("the positions of tokens", given[2], INT32_MAX);
  params.pad_id = args.pad_id;
  checker.take(params.tokens, args.tokens, {n, results, params.positions});
  checker.take(params.log_probs, args.log_probs, {n, results, params.positions});
  checker.take(params.lengths, args.lengths, {n, results});
  checker.take(params.scores, args.scores, {n, results});
  checker.take(params.cum_log_probs, args.cum_log_probs, {n, results});
  checker.take(params.counts, args.counts, {n});
  return {n, results};
}

ops::Output Finalize::shape_output(const ops::Tensors& call, const Args& args,
                                   const lathe_tensor& output) {
  const SlotLayout layout = checked_layout(args.beams, args.max_length);
  const ops::Tensor counted = ops::is_present(args.slots) ? call[args.slots] : call[args.state];
  ops::Output shaped(counted, smaller(counted.rank(), 1));
  if (&output != &args.counts)
    shaped.then_size(checked_size("results", args.results == 0 ? 1 : args.results, layout.beams));
  if (&output == &args.tokens || &output == &args.log_probs) shaped.then_size(layout.max_length);
  return shaped.of(call.argument_of(output).dtypes.holds(DType::i64) ? DType::i64 : DType::f32);
}

ops::Plan Finalize::plan(const Problem& problem, const Config& config,
                         const jit::Target& /*target*/) {
  return plan_blocks(kKernel, problem, config);
}

}  // namespace lathe::beam
