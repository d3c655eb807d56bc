#include "ops/beam/search.h"

#include <algorithm>

namespace lathe::beam {
namespace {

using namespace fields;
using namespace ops::arguments;

constexpr std::array kNames{"log_softmax_topk", "beam_step"};
constexpr std::array kBiasPlaces{"before", "after"};
constexpr std::array kBiases{"none", "before", "after"};
constexpr std::array kLogits{"random", "flat", "ascending"};
constexpr std::array kStepCompanions{"beam_reset", "beam_finalize"};

// clang-format off
constexpr auto kTopArguments = LATHE_ARGUMENTS(lathe_log_softmax_topk_args,
    input(LATHE_MEMBER(logits), kFloats).required(),
    input(LATHE_MEMBER(bias), kSingles),
    output(LATHE_MEMBER(log_probs), kSingles).required(),
    output(LATHE_MEMBER(tokens), kIndices).required(),
    output(LATHE_MEMBER(log_sum_exp), kSingles),
    choice(LATHE_MEMBER(bias_place), kBiasPlaces),
    reserved(LATHE_MEMBER(reserved)),
    config(LATHE_MEMBER(config)),
    workspace(LATHE_MEMBER(workspace)),
    workspace_bytes(LATHE_MEMBER(workspace_bytes)),
    number(LATHE_MEMBER(k)).zero_for_default(),
    flag(LATHE_MEMBER(batch_invariant)));

constexpr auto kStepArguments = LATHE_ARGUMENTS(lathe_beam_step_args,
    updated(LATHE_MEMBER(state), kInts).required(),
    input(LATHE_MEMBER(slots), kIndices),
    number(LATHE_MEMBER(beams)),
    number(LATHE_MEMBER(max_length)),
    input(LATHE_MEMBER(logits), kFloats).required(),
    input(LATHE_MEMBER(bias), kSingles),
    input(LATHE_MEMBER(stop), kFlags),
    output(LATHE_MEMBER(tokens), kIndices),
    output(LATHE_MEMBER(parents), kIndices),
    output(LATHE_MEMBER(log_probs), kSingles),
    output(LATHE_MEMBER(cum_log_probs), kSingles),
    output(LATHE_MEMBER(done), kFlags),
    updated(LATHE_MEMBER(indirection), kInts),
    choice(LATHE_MEMBER(bias_place), kBiasPlaces),
    reserved(LATHE_MEMBER(reserved)),
    config(LATHE_MEMBER(config)),
    workspace(LATHE_MEMBER(workspace)),
    workspace_bytes(LATHE_MEMBER(workspace_bytes)));

constexpr auto kScanFields = LATHE_FIELDS(ScanConfig,
    key(LATHE_MEMBER(vocabulary), "logits in a row").up_to(kMaxVocabulary),
    key(LATHE_MEMBER(dtype), "dtype of the inputs").of(kFloats),
    key(LATHE_MEMBER(bias), "where a bias meets the softmax").named("bias_place")
        .choice(kBiases, "beam::Bias"),
    knob(LATHE_MEMBER(runs)));
// clang-format on

constexpr Field count(Member member, const char* help) {
  return size(member, help).up_to(kMaxRequests).tuned_up_to(256).as_count();
}

// clang-format off
constexpr auto kProblemFields = LATHE_FIELDS(SearchProblem,
    count(LATHE_MEMBER(requests), "row count").named("rows").only(Goal::top),
    count(LATHE_MEMBER(requests), "request count").only(Goal::step),
    variant(LATHE_MEMBER(goal), kNames, "beam::Goal"),
    nested(LATHE_MEMBER(scan), kScanFields),
    key(LATHE_MEMBER(k), "results for each row").up_to(kMaxBeams).only(Goal::top),
    key(LATHE_MEMBER(k), "beams of each request").named("beams").up_to(kMaxBeams).only(Goal::step),
    derived(LATHE_MEMBER(rows)),
    key(LATHE_MEMBER(batch_invariant), kInvariantHelp).flag().only(Goal::top),
    size(LATHE_MEMBER(logits), "what a benchmark's rows hold").choice(kLogits, "beam::Logits"));

constexpr auto kConfigFields = LATHE_FIELDS(SearchConfig,
    nested(LATHE_MEMBER(scan), kScanFields),
    derived(LATHE_MEMBER(k)),
    derived(LATHE_MEMBER(beams)),
    knob(LATHE_MEMBER(threads)));
// clang-format on

constexpr jit::KernelTemplate selecting(Goal goal, const char* header, const char* function) {
  return {.op = kNames[static_cast<int>(goal)],
          .header = header,
          .function = function,
          .config_type = "beam::SearchConfig",
          .fields = kConfigFields,
          .params_type = "beam::StepParams",
          .params_bytes = sizeof(StepParams)};
}

// The first `merged` axes of the logits count the requests.
template <class Args>
void take_logits(ops::Call& call, const Args& args, int merged, SearchProblem& problem,
                 StepParams& params) {
  // The scan counts its warps in 32 bits.
  constexpr std::int64_t kMaxLogits = std::int64_t{1} << 38;
  const ops::Tensor logits = call[args.logits];
  const ops::Tensor bias = call[args.bias];
  if (args.bias_place != LATHE_BIAS_BEFORE_SOFTMAX && !bias.present())
    reject("bias_place needs bias");
  ScanConfig& scan = problem.scan;
  scan.vocabulary = checked_size("the vocabulary's size", logits.shape().back(), kMaxVocabulary);
  if (problem.requests > kMaxRequests ||
      problem.requests * problem.rows * scan.vocabulary > kMaxLogits) {
    reject("logits may have up to ", kMaxRequests, " rows or requests and 2^38 elements, got ",
           ops::shape_text(logits.shape()));
  }
  scan.dtype = logits.dtype();
  scan.bias = !bias.present() ? Bias::none : static_cast<Bias>(1 + args.bias_place);

  // Only the axes before the vocabulary keep their strides.
  const auto take_rows = [&](Table& table, const ops::Tensor& tensor, bool is_vector) {
    Checker(call).take(table, tensor.view, is_vector ? logits.shape().last(1) : logits.shape(),
                       is_vector ? 0 : merged);
    if (tensor.present()) ops::require_contiguous(tensor, 1);
    if (is_vector || problem.rows == 1) table.strides[1] = 0;
    table.strides[2] = 0;
  };
  take_rows(params.logits, logits, false);
  take_rows(params.bias, bias, bias.rank() == 1);
  params.requests = static_cast<u32>(problem.requests);
  params.rows = problem.rows;
}

int count_row_axes(const ops::Tensor& logits) {
  ops::require_rank(logits, 1, LATHE_MAX_RANK, "[rows..., vocabulary]");
  return logits.rank() - 1;
}

void check_step_axes(const ops::Tensor& logits) {
  ops::require_rank(logits, 2, 3, "[requests, beams, vocabulary]");
}

}  // namespace

const ops::Tables TopK::kTables{kTopArguments, kProblemFields, kConfigFields};
const ops::Tables Step::kTables{kStepArguments, kProblemFields, kConfigFields, kStepCompanions};

const jit::KernelTemplate Search::kScanKernel{.op = "log_softmax_topk",
                                              .stage = "_scan",
                                              .header = "beam/scan.cuh",
                                              .function = "beam::scan",
                                              .config_type = "beam::ScanConfig",
                                              .fields = kScanFields,
                                              .params_type = "beam::StepParams",
                                              .params_bytes = sizeof(StepParams)};
const jit::KernelTemplate TopK::kKernel = selecting(Goal::top, "beam/top.cuh", "beam::top");
const jit::KernelTemplate Step::kKernel = selecting(Goal::step, "beam/step.cuh", "beam::step");

SearchProblem TopK::check(ops::Call& call, const Args& args, Params& params) {
  const ops::Tensor logits = call[args.logits];
  const int merged = count_row_axes(logits);
  for (const ops::Tensor& best : {call[args.log_probs], call[args.tokens]})
    ops::require_rank(best, 1, LATHE_MAX_RANK, "[rows..., k]");
  SearchProblem problem{};
  problem.goal = Goal::top;
  problem.requests = ops::count_positions(logits, merged);
  problem.rows = 1;
  problem.batch_invariant = args.batch_invariant != 0;
  problem.k =
      checked_size("k", args.k != 0 ? args.k : call[args.log_probs].shape().back(), kMaxBeams);
  take_logits(call, args, merged, problem, params);

  std::array<std::int64_t, LATHE_MAX_RANK> sizes{};
  std::ranges::copy(logits.shape(), sizes.begin());
  sizes.at(merged) = problem.k;
  const auto shape = std::span(sizes).first(merged + 1);
  const Checker checker(call);
  checker.take(params.log_probs, args.log_probs, shape, merged);
  checker.take(params.tokens, args.tokens, shape, merged);
  checker.take(params.log_sum_exp, args.log_sum_exp, shape.first(merged), merged);
  call.skip_if(problem.requests == 0);
  return problem;
}

ops::Output TopK::shape_output(const ops::Tensors& call, const Args& args,
                               const lathe_tensor& output) {
  const ops::Tensor logits = call[args.logits];
  ops::Output rows(logits, count_row_axes(logits));
  if (&output != &args.log_sum_exp) rows.then_size(checked_size("k", args.k, kMaxBeams));
  return rows.of(&output == &args.tokens ? DType::i64 : DType::f32);
}

SearchProblem Step::check(ops::Call& call, const Args& args, Params& params) {
  check_step_axes(call[args.logits]);
  const Checker checker(call);
  SearchProblem problem{};
  problem.goal = Goal::step;
  problem.requests = checker.take_slots(params.slots, args, args.logits.shape[0]);
  problem.k = args.beams;
  const std::int64_t rows = args.logits.rank == 2 ? 1 : args.logits.shape[1];
  if (rows != 1 && rows != args.beams)
    reject("logits must have 1 or ", args.beams, " rows for each request, got ", rows);
  problem.rows = static_cast<int>(rows);
  take_logits(call, args, 1, problem, params);

  const std::int64_t n = problem.requests;
  checker.take(params.stop, args.stop, {n});
  checker.take(params.tokens, args.tokens, {n, args.beams});
  checker.take(params.parents, args.parents, {n, args.beams});
  checker.take(params.log_probs, args.log_probs, {n, args.beams});
  checker.take(params.cum_log_probs, args.cum_log_probs, {n, args.beams});
  checker.take(params.done, args.done, {n});
  params.positions = checker.take_indirection(params.indirection, args.indirection, params.slots);
  return problem;
}

ops::Output Step::shape_output(const ops::Tensors& call, const Args& args,
                               const lathe_tensor& output) {
  check_step_axes(call[args.logits]);
  ops::Output requests(call[args.logits], 1);
  if (&output == &args.done) return requests.of(DType::flag);
  const bool has_indices = call.argument_of(output).dtypes.holds(DType::i64);
  return requests.then_size(checked_size("beams", args.beams, kMaxBeams))
      .of(has_indices ? DType::i64 : DType::f32);
}

void Search::settle(Problem& problem) {
  const Packing packing = Packing::for_beams(problem.beams());
  if (problem.scan.vocabulary > 1 << packing.token_bits) {
    reject("with over ", kFewBeams, " beams, the vocabulary's size may be up to ",
           1 << packing.token_bits, ", got ", problem.scan.vocabulary);
  }
  // Only a call can have one row for all beams.
  if (problem.rows == 0) problem.rows = problem.beams();
}

}  // namespace lathe::beam
