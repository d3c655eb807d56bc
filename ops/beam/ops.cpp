#include "ops/beam/ops.h"

#include "ops/beam/planner.h"
#include "ops/beam/workloads.h"
#include "ops/common/make_op.h"

namespace lathe::beam {
namespace {

using ops::Field;
using ops::Spec;
using enum Field::Kind;

std::vector<Field> fields_with(const Field& width, const Field& count) {
  static constexpr std::array kPlaces{"none", "before", "after"};
  static constexpr std::array kLogits{"random", "flat", "ascending"};
  return {{"vocabulary", integer, Field::kRequired, "logits in a row", kMaxVocabulary},
          width,
          {"dtype", dtype, Field::kRequired, "dtype of the inputs"},
          {"bias_place", choice, 0, "where a bias meets the softmax", 0, kPlaces},
          count,
          {"logits", choice, 0, "what a benchmark's rows hold", 0, kLogits, true}};
}

template <bool kSteps>
BenchProblem problem_of(const Spec& spec) {
  const int k = spec.number(kSteps ? "beams" : "k");
  if (spec.dtype("dtype") == DType::f64) reject("the dtype must be fp16, bf16 or fp32, got fp64");
  return {{{spec[kSteps ? "requests" : "rows"]},
           kSteps,
           kSteps ? k : 1,
           k,
           spec.number("vocabulary"),
           spec.dtype("dtype"),
           static_cast<Bias>(spec["bias_place"])},
          static_cast<Logits>(spec["logits"])};
}

template <int kResults>
SlotProblem slot_problem(const Spec& /*spec*/) {
  return {{1}, kResults};
}

}  // namespace

ops::Spec spec_of(const SearchProblem& p) {
  return ops::make_spec(p.steps ? "beam_step" : "log_softmax_topk", {{"vocabulary", p.vocabulary},
                                                                     {"beams", p.k},
                                                                     {"k", p.k},
                                                                     {"dtype", p.dtype},
                                                                     {"bias_place", p.bias},
                                                                     {"requests", p.requests},
                                                                     {"rows", p.requests}});
}

ops::Spec spec_of(const SlotProblem& p) {
  return ops::make_spec(p.results == 0 ? "beam_reset" : "beam_finalize", {});
}

ops::Op reset_op() {
  return ops::make_op<slot_problem<0>>("beam_reset", "Starts beam searches", {});
}

ops::Op finalize_op() {
  return ops::make_op<slot_problem<1>>("beam_finalize", "Gives beam searches' results", {});
}

ops::Op top_op() {
  return ops::make_op<problem_of<false>>(
      "log_softmax_topk", "Log-softmax, and the k best of each row",
      fields_with({"k", integer, Field::kRequired, "results for each row", kMaxBeams},
                  {"rows", integer, 1, "row count", Requests::kMaxCount, {}, true, 256}));
}

ops::Op step_op() {
  ops::Op op = ops::make_op<problem_of<true>>(
      "beam_step", "One step of beam search",
      fields_with({"beams", integer, Field::kRequired, "beams of each request", kMaxBeams},
                  {"requests", integer, 1, "request count", Requests::kMaxCount, {}, true, 256}));
  op.kernels = [](const Spec& spec, const jit::Architecture& architecture) {
    std::vector<jit::Kernel> kernels =
        ops::kernels_of(problem_of<true>(spec), architecture, spec.config);
    for (const int results : {0, 1})
      kernels.push_back(ops::kernels_of(SlotProblem{{1}, results}, architecture).front());
    return kernels;
  };
  return op;
}

}  // namespace lathe::beam
