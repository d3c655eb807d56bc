// beam_reset and beam_finalize. They come once a request, so their calls are not remembered.
#include "ops/beam/calls.h"
#include "ops/beam/tables.h"
#include "ops/common/serving.h"

namespace lathe::beam {
namespace {

using ops::kIndices;
using ops::kSingles;
using enum Access;

SlotProblem examine(const lathe_beam_reset_args& a, ops::Data data, ResetParams& params) {
  Tables tables(data);
  std::int64_t n = -1;
  params.slots = tables.slots(a, n, write);
  const ops::Argument ends{"end_ids", a.end_ids, kIndices};
  if (ends.present()) {
    tables.require(ends, 2, 2, "[requests, end ids]");
    if (a.end_ids.shape[1] > kMaxEnds)
      reject("a request may have up to ", kMaxEnds, " end ids, got ", a.end_ids.shape[1]);
    params.end_count = static_cast<u32>(a.end_ids.shape[1]);
  }
  params.end_ids = tables.view(ends, {n, params.end_count}, read);
  params.max_new_tokens = tables.view({"max_new_tokens", a.max_new_tokens, kIndices}, {n}, read);
  params.length_penalty = tables.view({"length_penalty", a.length_penalty, kSingles}, {n}, read);
  params.early_stopping = tables.view({"early_stopping", a.early_stopping, kIndices}, {n}, read);
  params.diversity_rate = tables.view({"diversity_rate", a.diversity_rate, kSingles}, {n}, read);
  params.prompt_lengths = tables.view({"prompt_lengths", a.prompt_lengths, kIndices}, {n}, read);
  params.indirection = tables.indirection(a.indirection, params.slots, params.positions);
  params.pooled = a.without_pool == 0;
  return {{n}, 0};
}

SlotProblem examine(const lathe_beam_finalize_args& a, ops::Data data, FinalizeParams& params) {
  Tables tables(data);
  const ops::Argument tokens{"tokens", a.tokens, kIndices};
  tables.require(tokens, 3, 3, "[requests, results, positions]");
  std::int64_t n = a.tokens.shape[0];
  params.slots = tables.slots(a, n, read);
  const int results = checked_size("the number of results", a.tokens.shape[1], a.beams);
  params.results = results;
  params.positions = checked_size("the positions of tokens", a.tokens.shape[2], INT32_MAX);
  params.pad_id = a.pad_id;
  params.tokens = tables.view(tokens, tokens.shape(), write);
  params.log_probs = tables.view({"log_probs", a.log_probs, kSingles}, tokens.shape(), write);
  params.lengths = tables.view({"lengths", a.lengths, kIndices}, {n, results}, write);
  params.scores = tables.view({"scores", a.scores, kSingles}, {n, results}, write);
  params.cum_log_probs =
      tables.view({"cum_log_probs", a.cum_log_probs, kSingles}, {n, results}, write);
  params.counts = tables.view({"counts", a.counts, kIndices}, {n}, write);
  return {{n}, results};
}

template <class Params, class Args>
void launch_for_slots(jit::Runtime& runtime, const Args& args, CUstream stream) {
  Params params{};
  const SlotProblem problem = examine(args, ops::Data::needed, params);
  if (problem.requests == 0) return;
  const jit::DeviceScope scope(stream, args.state.data);
  ops::ReadyLaunches launches;
  ops::PlannedCall(runtime, scope, problem, args.config).make_ready(launches);
  launches[0](&params, stream);
}

}  // namespace

SlotProblem describe(const lathe_beam_reset_args& args) {
  ResetParams unused{};
  return examine(args, ops::Data::ignored, unused);
}

SlotProblem describe(const lathe_beam_finalize_args& args) {
  FinalizeParams unused{};
  return examine(args, ops::Data::ignored, unused);
}

void launch(jit::Runtime& runtime, const lathe_beam_reset_args& args, CUstream stream) {
  launch_for_slots<ResetParams>(runtime, args, stream);
}

void launch(jit::Runtime& runtime, const lathe_beam_finalize_args& args, CUstream stream) {
  launch_for_slots<FinalizeParams>(runtime, args, stream);
}

}  // namespace lathe::beam
