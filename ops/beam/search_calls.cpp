// log_softmax_topk and beam_step.
#include "ops/beam/calls.h"
#include "ops/beam/tables.h"
#include "ops/common/remembered_launch.h"

namespace lathe::beam {
namespace {

using ops::kFlags;
using ops::kIndices;
using ops::kSingles;
using enum Access;

// The first `merged` axes of the logits count the requests.
template <class Args>
void take_logits(Tables& tables, const Args& a, int merged, SearchProblem& problem,
                 StepParams& params) {
  // The scan counts its warps in 32 bits.
  constexpr std::int64_t kMaxLogits = std::int64_t{1} << 38;
  const ops::Argument logits{"logits", a.logits, ops::kFloats};
  const ops::Argument bias{"bias", a.bias, kSingles};
  if (a.bias_place != LATHE_BIAS_BEFORE_SOFTMAX && a.bias_place != LATHE_BIAS_AFTER_SOFTMAX)
    reject("bias_place must be a lathe_bias_place, got ", a.bias_place);
  if (a.bias_place != LATHE_BIAS_BEFORE_SOFTMAX && !bias.present()) reject("bias_place needs bias");
  if (a.reserved != 0) reject("reserved must be zero");
  problem.vocabulary = checked_size("the vocabulary's size", logits.shape().back(), kMaxVocabulary);
  if (problem.requests > Requests::kMaxCount ||
      problem.requests * problem.rows * problem.vocabulary > kMaxLogits) {
    reject("logits may have up to ", Requests::kMaxCount,
           " rows or requests and 2^38 elements, got ", ops::shape_text(logits.shape()));
  }
  problem.dtype = logits.dtype();
  problem.bias = !bias.present() ? Bias::none : static_cast<Bias>(1 + a.bias_place);

  // Only the axes before the vocabulary keep their strides.
  const auto rows_of = [&](const ops::Argument& argument, bool is_vector) {
    const Table table = is_vector ? tables.view(argument, logits.shape().last(1), read, 0)
                                  : tables.view(argument, logits.shape(), read, merged);
    if (argument.present()) ops::require_contiguous(argument, 1);
    return Table{
        table.data, {table.strides[0], is_vector || problem.rows == 1 ? 0 : table.strides[1]}, 0};
  };
  params.logits = rows_of(logits, false);
  params.bias = rows_of(bias, a.bias.rank == 1);
  params.requests = static_cast<u32>(problem.requests);
  params.rows = problem.rows;
  tables.overlaps.add_workspace(ops::workspace_view(a.workspace, a.workspace_bytes));
}

SearchProblem examine(const lathe_log_softmax_topk_args& a, ops::Data data, StepParams& params) {
  Tables tables(data);
  const ops::Argument logits{"logits", a.logits, ops::kFloats};
  const ops::Argument log_probs{"log_probs", a.log_probs, kSingles};
  const ops::Argument tokens{"tokens", a.tokens, kIndices};
  tables.require(logits, 1, LATHE_MAX_RANK, "[rows..., vocabulary]");
  tables.require(log_probs, 1, LATHE_MAX_RANK, "[rows..., k]");
  tables.require(tokens, 1, LATHE_MAX_RANK, "[rows..., k]");
  const int merged = a.logits.rank - 1;
  SearchProblem problem{};
  problem.requests = ops::count_positions(logits, merged);
  problem.rows = 1;
  problem.k = checked_size("k", log_probs.shape().back(), kMaxBeams);
  take_logits(tables, a, merged, problem, params);

  std::array<std::int64_t, LATHE_MAX_RANK> sizes{};
  std::ranges::copy(logits.shape(), sizes.begin());
  sizes.at(merged) = problem.k;
  const auto shape = std::span(sizes).first(merged + 1);
  params.log_probs = tables.view(log_probs, shape, write, merged);
  params.tokens = tables.view(tokens, shape, write, merged);
  params.log_sum_exp =
      tables.view({"log_sum_exp", a.log_sum_exp, kSingles}, shape.first(merged), write, merged);
  return problem;
}

SearchProblem examine(const lathe_beam_step_args& a, ops::Data data, StepParams& params) {
  Tables tables(data);
  tables.require({"logits", a.logits, ops::kFloats}, 2, 3, "[requests, beams, vocabulary]");
  SearchProblem problem{};
  problem.steps = true;
  problem.requests = a.logits.shape[0];
  params.slots = tables.slots(a, problem.requests, write);
  problem.k = a.beams;
  const std::int64_t rows = a.logits.rank == 2 ? 1 : a.logits.shape[1];
  if (rows != 1 && rows != a.beams)
    reject("logits must have 1 or ", a.beams, " rows for each request, got ", rows);
  problem.rows = static_cast<int>(rows);
  take_logits(tables, a, 1, problem, params);

  const std::int64_t n = problem.requests;
  params.stop = tables.view({"stop", a.stop, kFlags}, {n}, read);
  params.tokens = tables.view({"tokens", a.tokens, kIndices}, {n, a.beams}, write);
  params.parents = tables.view({"parents", a.parents, kIndices}, {n, a.beams}, write);
  params.log_probs = tables.view({"log_probs", a.log_probs, kSingles}, {n, a.beams}, write);
  params.cum_log_probs =
      tables.view({"cum_log_probs", a.cum_log_probs, kSingles}, {n, a.beams}, write);
  params.done = tables.view({"done", a.done, kFlags}, {n}, write);
  params.indirection = tables.indirection(a.indirection, params.slots, params.positions);
  return problem;
}

template <class Args, class Point>
void launch_search(jit::Runtime& runtime, const Args& args, const ops::Signature& signature,
                   const lathe_tensor& workspace, CUstream stream, const Point& point_rest) {
  ops::launch_remembered<SearchProblem, StepParams>(
      runtime, signature, {args.config, stream, args.logits.data, &workspace},
      [&](StepParams& params) { return examine(args, ops::Data::needed, params); },
      [&](StepParams& p) {
        p.summaries = static_cast<Summary*>(args.workspace);
        point({{&p.logits, &args.logits},
               {&p.bias, &args.bias},
               {&p.tokens, &args.tokens},
               {&p.log_probs, &args.log_probs}});
        point_rest(p);
      });
}

}  // namespace

SearchProblem describe(const lathe_log_softmax_topk_args& args) {
  StepParams unused{};
  return examine(args, ops::Data::ignored, unused);
}

SearchProblem describe(const lathe_beam_step_args& args) {
  StepParams unused{};
  return examine(args, ops::Data::ignored, unused);
}

void launch(jit::Runtime& runtime, const lathe_log_softmax_topk_args& a, CUstream stream) {
  const lathe_tensor workspace = ops::workspace_view(a.workspace, a.workspace_bytes);
  launch_search(runtime, a,
                {{0, a.bias_place, a.reserved},
                 {&a.logits, &a.bias, &a.log_probs, &a.tokens, &a.log_sum_exp, &workspace}},
                workspace, stream, [&](StepParams& p) {
                  point({{&p.log_sum_exp, &a.log_sum_exp}});
                });
}

void launch(jit::Runtime& runtime, const lathe_beam_step_args& a, CUstream stream) {
  const lathe_tensor workspace = ops::workspace_view(a.workspace, a.workspace_bytes);
  launch_search(runtime, a,
                {{1, a.bias_place, a.reserved, a.beams, a.max_length},
                 {&a.state, &a.slots, &a.logits, &a.bias, &a.stop, &a.tokens, &a.parents,
                  &a.log_probs, &a.cum_log_probs, &a.done, &a.indirection, &workspace}},
                workspace, stream, [&](StepParams& p) {
                  point({{&p.slots.state, &a.state},
                         {&p.slots.slots, &a.slots},
                         {&p.stop, &a.stop},
                         {&p.parents, &a.parents},
                         {&p.cum_log_probs, &a.cum_log_probs},
                         {&p.done, &a.done},
                         {&p.indirection, &a.indirection}});
                });
}

}  // namespace lathe::beam
