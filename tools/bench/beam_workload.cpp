// A step has one end id, every output and the indirection table. The second step is the one that is
// checked, since all beams are live in it.
#include "ops/beam/search.h"
#include "ops/beam/slots.h"
#include "tools/bench/beam_reference.h"
#include "tools/bench/workload.h"

namespace lathe::tools {
namespace {

using namespace beam;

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
int end_of(const SearchProblem& problem) { return problem.scan.vocabulary / 2; }

Buffer logits_of(const SearchProblem& problem) {
  Buffer buffer{problem.scan.dtype, problem.requests * problem.rows * problem.scan.vocabulary,
                false, 0, 3};
  if (problem.logits == Logits::flat) buffer.pattern = {1.5};
  for (int token = 0; problem.logits == Logits::ascending && token < problem.scan.vocabulary;
       ++token)
    buffer.pattern.push_back(20.0 * token / problem.scan.vocabulary - 10);
  return buffer;
}

template <class Args>
Args search_args(const SearchProblem& problem, const Views& views) {
  Args args{};
  args.logits = problem.goal == Goal::step ? views(kLogits, {problem.rows, problem.scan.vocabulary})
                                           : views(kLogits, {problem.scan.vocabulary});
  args.bias = views(kBias);
  args.tokens = views(kTokens, {problem.k});
  args.log_probs = views(kLogProbs, {problem.k});
  return args;
}

template <class Args>
Args with_state(Args args, const Views& views, std::size_t state, int beams) {
  args.state = views(state, {SlotLayout{beams, kLength}.bytes() / 4});
  args.beams = beams;
  args.max_length = kLength;
  return args;
}

Buffer state_buffer(std::int64_t requests, int beams) {
  return {DType::i32, requests * SlotLayout{beams, kLength}.bytes() / 4, true};
}

Invocation reset_call(const lathe_beam_reset_args& args) {
  return {*ops::find_op("beam_reset"), args};
}

// Only the sums are expected of a step: near ties may swap its tokens.
std::vector<Expectation> expect(const SearchProblem& problem, const InputReader& read) {
  const std::int64_t width = problem.scan.vocabulary;
  std::vector<Expectation> expected;
  for (const std::int64_t request : {std::int64_t{0}, problem.requests - 1}) {
    std::vector<Values> rows;
    rows.reserve(problem.rows);
    for (int row = 0; row < problem.rows; ++row) {
      rows.push_back(
          reference_log_probs(read(kLogits, (request * problem.rows + row) * width, width),
                              read(kBias, 0, width), problem.scan.bias));
    }
    Values values;
    if (problem.goal == Goal::step) {
      const ReferenceSearch::Options options{problem.k, kLength, {end_of(problem)}};
      ReferenceSearch search{options};
      search.step(rows);
      search.step(rows);
      for (const ReferenceSearch::Path& path : search.beams) values.push_back(path.cum);
    } else {
      for (const int token : reference_top(rows[0], problem.k)) values.push_back(rows[0][token]);
    }
    expected.push_back(
        {problem.goal == Goal::step ? kCums : kLogProbs, request * problem.k, values});
  }
  return expected;
}

Workload search_workload(const SearchProblem& problem) {
  const std::int64_t beams = problem.requests * problem.k;
  Workload workload;
  workload.buffers = {
      logits_of(problem),
      problem.scan.bias == Bias::none ? Buffer{} : Buffer{DType::f32, problem.scan.vocabulary},
      {DType::i32, beams, true},
      {DType::f32, beams, true}};
  workload.least_bytes = workload.buffers[kLogits].count * size_of(problem.scan.dtype);
  workload.only_reads = true;
  workload.expect = [=](const InputReader& read) { return expect(problem, read); };
  return workload;
}

// For beam_reset and beam_finalize, whose first output is then all zero.
enum : std::size_t { kSlotOutput, kSlotState, kSlotTokens };
constexpr int kSlotBeams = 4;

Workload slot_workload(const SlotProblem& problem, std::int64_t output_size) {
  const std::int64_t count = problem.requests * output_size;
  Workload workload;
  workload.buffers = {{DType::i32, count, true}, state_buffer(problem.requests, kSlotBeams)};
  workload.least_bytes = count * size_of(DType::i32);
  workload.expect = [=](const InputReader& /*read*/) {
    return std::vector<Expectation>{{kSlotOutput, 0, Values(count)}};
  };
  return workload;
}

}  // namespace

template <>
Workload workload_for<TopK>(const ops::Problem& whole, const SearchProblem& problem) {
  Workload workload = search_workload(problem);
  workload.call = [=](const Views& views) {
    return Invocation(whole.op(), search_args<lathe_log_softmax_topk_args>(problem, views))
        .complete(whole, views);
  };
  return workload;
}

template <>
Workload workload_for<Step>(const ops::Problem& whole, const SearchProblem& problem) {
  const std::int64_t beams = problem.requests * problem.k;
  Workload workload = search_workload(problem);
  workload.buffers.insert(
      workload.buffers.end(),
      {{DType::i32, beams, true},
       {DType::f32, beams, true},
       {DType::flag, problem.requests, true},
       state_buffer(problem.requests, problem.k),
       {.dtype = DType::i32, .count = problem.requests, .pattern = {1.0 * end_of(problem)}},
       {DType::i32, beams * kLength, true}});
  workload.call = [=](const Views& views) {
    auto args =
        with_state(search_args<lathe_beam_step_args>(problem, views), views, kState, problem.k);
    args.parents = views(kParents, {problem.k});
    args.cum_log_probs = views(kCums, {problem.k});
    args.done = views(kDone);
    args.indirection = views(kTable, {problem.k, kLength});
    return Invocation(whole.op(), args).complete(whole, views);
  };
  workload.restart = [=, step = workload.call](const Views& views) {
    auto args = with_state(lathe_beam_reset_args{}, views, kState, problem.k);
    args.end_ids = views(kEnds, {1});
    return std::vector{reset_call(args), step(views)};
  };
  return workload;
}

template <>
Workload workload_for<Reset>(const ops::Problem& /*whole*/, const SlotProblem& problem) {
  Workload workload = slot_workload(problem, kSlotBeams * kLength);
  workload.call = [](const Views& views) {
    auto args = with_state(lathe_beam_reset_args{}, views, kSlotState, kSlotBeams);
    args.indirection = views(kSlotOutput, {kSlotBeams, kLength});
    return reset_call(args);
  };
  return workload;
}

// A search that has taken no step has no hypotheses.
template <>
Workload workload_for<Finalize>(const ops::Problem& whole, const SlotProblem& problem) {
  Workload workload = slot_workload(problem, 1);
  workload.buffers.push_back({DType::i32, problem.requests * kLength, true});
  workload.call = [=](const Views& views) {
    auto args = with_state(lathe_beam_finalize_args{}, views, kSlotState, kSlotBeams);
    args.counts = views(kSlotOutput);
    args.tokens = views(kSlotTokens, {1, kLength});
    return Invocation(whole.op(), args);
  };
  workload.restart = [](const Views& views) {
    return std::vector{
        reset_call(with_state(lathe_beam_reset_args{}, views, kSlotState, kSlotBeams))};
  };
  return workload;
}

}  // namespace lathe::tools
