// A step has one end id, every output and the indirection table. The second step is the one that is
// checked, since all beams are live in it.
#include "ops/beam/workloads.h"

#include "ops/beam/calls.h"
#include "ops/beam/reference.h"

namespace lathe::beam {
namespace {

enum : std::size_t {
  kLogits,
  kBias,
  kTokens,
  kLogProbs,
  kParents,
  kCums,
  kDone,
  kState,
  kEnds,
  kTable
};

// More steps than a benchmark takes.
constexpr int kLength = 256;

// It is among the best in no kind of row, so no request is done early.
int end_of(const BenchProblem& problem) { return problem.vocabulary / 2; }

ops::Buffer logits_of(const BenchProblem& problem) {
  ops::Buffer buffer{problem.dtype, problem.requests * problem.rows * problem.vocabulary, false, 0,
                     3};
  if (problem.logits == Logits::flat) buffer.pattern = {1.5};
  for (int token = 0; problem.logits == Logits::ascending && token < problem.vocabulary; ++token)
    buffer.pattern.push_back(20.0 * token / problem.vocabulary - 10);
  return buffer;
}

template <class Args>
Args search_args(const BenchProblem& problem, const ops::Views& views) {
  Args args{};
  args.logits = problem.steps ? views(kLogits, {problem.rows, problem.vocabulary})
                              : views(kLogits, {problem.vocabulary});
  args.bias = views(kBias);
  args.bias_place = problem.bias == Bias::after;
  args.tokens = views(kTokens, {problem.k});
  args.log_probs = views(kLogProbs, {problem.k});
  args.config = views.call.config;
  args.workspace = views.call.workspace;
  args.workspace_bytes = views.call.workspace_bytes;
  return args;
}

void run_step(const BenchProblem& problem, const ops::Views& views) {
  const SlotLayout layout{problem.k, kLength};
  auto args = search_args<lathe_beam_step_args>(problem, views);
  args.state = views(kState, {layout.bytes() / 4});
  args.beams = layout.beams;
  args.max_length = layout.max_length;
  args.parents = views(kParents, {problem.k});
  args.cum_log_probs = views(kCums, {problem.k});
  args.done = views(kDone);
  args.indirection = views(kTable, {problem.k, kLength});
  launch(views.call.runtime, args, views.call.stream);
}

// Only the sums are expected of a step: near ties may swap its tokens.
std::vector<ops::Expectation> expect(const BenchProblem& problem, const ops::InputReader& read) {
  const std::int64_t width = problem.vocabulary;
  std::vector<ops::Expectation> expected;
  for (const std::int64_t request : {std::int64_t{0}, problem.requests - 1}) {
    std::vector<Values> rows;
    rows.reserve(problem.rows);
    for (int row = 0; row < problem.rows; ++row) {
      rows.push_back(
          reference_log_probs(read(kLogits, (request * problem.rows + row) * width, width),
                              read(kBias, 0, width), problem.bias));
    }
    Values values;
    if (problem.steps) {
      const ReferenceSearch::Options options{problem.k, kLength, {end_of(problem)}};
      ReferenceSearch search{options};
      search.step(rows);
      search.step(rows);
      for (const ReferenceSearch::Path& path : search.beams) values.push_back(path.cum);
    } else {
      for (const int token : reference_top(rows[0], problem.k)) values.push_back(rows[0][token]);
    }
    expected.push_back({problem.steps ? kCums : kLogProbs, request * problem.k, values});
  }
  return expected;
}

}  // namespace

ops::Workload workload_for(const SlotProblem& /*problem*/) {
  reject("only beam_step and log_softmax_topk have a benchmark");
}

ops::Workload workload_for(const BenchProblem& problem) {
  const std::int64_t beams = problem.requests * problem.k;
  ops::Workload workload;
  workload.buffers = {
      logits_of(problem),
      problem.bias == Bias::none ? ops::Buffer{} : ops::Buffer{DType::f32, problem.vocabulary},
      {DType::i32, beams, true},
      {DType::f32, beams, true}};
  workload.least_bytes = workload.buffers[kLogits].count * size_of(problem.dtype);
  workload.only_reads = true;
  workload.expect = [=](const ops::InputReader& read) { return expect(problem, read); };
  if (!problem.steps) {
    workload.run = [=, buffers = workload.buffers](const ops::Call& call) {
      launch(call.runtime, search_args<lathe_log_softmax_topk_args>(problem, {buffers, call}),
             call.stream);
    };
    return workload;
  }

  const SlotLayout layout{problem.k, kLength};
  workload.buffers.insert(workload.buffers.end(),
                          {{DType::i32, beams, true},
                           {DType::f32, beams, true},
                           {DType::flag, problem.requests, true},
                           {DType::i32, problem.requests * layout.bytes() / 4, true},
                           {DType::i32, problem.requests, false, 0, 0, 0, {1.0 * end_of(problem)}},
                           {DType::i32, beams * kLength, true}});
  workload.run = [=, buffers = workload.buffers](const ops::Call& call) {
    run_step(problem, {buffers, call});
  };
  workload.restart = [=, buffers = workload.buffers](const ops::Call& call) {
    const ops::Views views{buffers, call};
    lathe_beam_reset_args args{};
    args.state = views(kState, {layout.bytes() / 4});
    args.beams = layout.beams;
    args.max_length = layout.max_length;
    args.end_ids = views(kEnds, {1});
    launch(call.runtime, args, call.stream);
    run_step(problem, views);
  };
  return workload;
}

}  // namespace lathe::beam
