#include "ops/beam/planner.h"

#include "ops/common/dtype.h"

namespace lathe::beam {
namespace {

constexpr int kMaxThreads = 1024;

std::string name_of(const ScanConfig& c) {
  constexpr std::array kBias{"", "_bias_before", "_bias_after"};
  return concat("_", ops::name_of(c.dtype), "_v", c.vocabulary, kBias.at(static_cast<int>(c.bias)),
                "_r", c.runs);
}

jit::Initializer initializer_of(const ScanConfig& c) {
  return jit::Initializer()
      .add("vocabulary", c.vocabulary)
      .add("dtype", "DType", c.dtype)
      .add("bias", "beam::Bias", c.bias)
      .add("runs", c.runs);
}

jit::Specialisation specialise_scan(const jit::Kernel& kernel) {
  const auto c = kernel.config<ScanConfig>();
  return {"log_softmax_topk", "logits_scan" + name_of(c), initializer_of(c).text(),
          c.bias == Bias::none ? 8 : 4};
}

template <bool kSteps>
jit::Specialisation specialise_search(const jit::Kernel& kernel) {
  const auto c = kernel.config<SearchConfig>();
  const char* op = kSteps ? "beam_step" : "log_softmax_topk";
  return {op, concat(op, name_of(c.scan), "_k", c.k, "_t", c.threads),
          jit::Initializer()
              .add("scan", initializer_of(c.scan))
              .add("k", c.k)
              .add("threads", c.threads)
              .text(),
          kSteps ? 1 : kMaxThreads / c.threads};
}

template <bool kResets>
jit::Specialisation specialise_slots(const jit::Kernel& kernel) {
  const char* op = kResets ? "beam_reset" : "beam_finalize";
  return {op, op, jit::Initializer().add("threads", kernel.config<SlotConfig>().threads).text()};
}

constexpr jit::KernelTemplate kScan{"beam/scan.cuh",    "beam::scan",       "beam::ScanConfig",
                                    "beam::StepParams", sizeof(StepParams), specialise_scan};
constexpr jit::KernelTemplate kTop{"beam/top.cuh",       "beam::top",
                                   "beam::SearchConfig", "beam::StepParams",
                                   sizeof(StepParams),   specialise_search<false>};
constexpr jit::KernelTemplate kStep{"beam/step.cuh",      "beam::step",
                                    "beam::SearchConfig", "beam::StepParams",
                                    sizeof(StepParams),   specialise_search<true>};
constexpr jit::KernelTemplate kReset{"beam/reset.cuh",    "beam::reset",
                                     "beam::SlotConfig",  "beam::ResetParams",
                                     sizeof(ResetParams), specialise_slots<true>};
constexpr jit::KernelTemplate kFinalize{"beam/finalize.cuh",    "beam::finalize",
                                        "beam::SlotConfig",     "beam::FinalizeParams",
                                        sizeof(FinalizeParams), specialise_slots<false>};

}  // namespace

// From sweeps on an H100. The runs set the order of the softmax's sum, and so its last bits.
SearchConfig choose(const SearchProblem& problem, const jit::Architecture& /*architecture*/) {
  ScanConfig scan{problem.vocabulary, problem.dtype, problem.bias,
                  problem.dtype == DType::f32 ? 2 : 4};
  // A few requests of a small vocabulary leave SMs idle, while the rereading is all latency.
  const std::int64_t few_requests = problem.vocabulary <= 1 << 16 ? 16 : 8;
  if (problem.steps && problem.k > 4 && problem.requests <= few_requests &&
      problem.vocabulary <= 1 << 17)
    scan.runs = 2;
  // Shorter segments, until those that are read again are a small part of all.
  const int rows = problem.steps ? problem.k : 1;
  while (scan.runs > 1 && rows * scan.segments() < 8 * problem.k) scan.runs /= 2;
  const int threads = problem.steps     ? (problem.k <= 8 ? 512 : kMaxThreads)
                      : problem.k <= 32 ? 256
                                        : 512;
  return {scan, problem.k, threads};
}

std::vector<SearchConfig> candidates(const SearchProblem& problem) {
  std::vector<SearchConfig> configs;
  for (const int runs : {1, 2, 4}) {
    for (const int threads : {128, 256, 512, kMaxThreads})
      configs.push_back(
          {{problem.vocabulary, problem.dtype, problem.bias, runs}, problem.k, threads});
  }
  return configs;
}

const char* objection(const SearchConfig& config, const jit::Architecture& /*architecture*/) {
  if (config.scan.runs != 1 && config.scan.runs != 2 && config.scan.runs != 4)
    return "runs must be 1, 2 or 4";
  if (config.threads % kWarpSize != 0 || config.threads < 2 * config.k)
    return "threads must be a multiple of 32, and at least twice k";
  return nullptr;
}

std::array<ops::Knob, 2> knobs(SearchConfig& config) {
  return {{{"runs", &config.scan.runs}, {"threads", &config.threads}}};
}

ops::Plan plan(const SearchProblem& problem, const SearchConfig& config,
               const jit::Target& /*target*/) {
  const std::int64_t segments = problem.requests * problem.rows * config.scan.segments();
  ops::Plan result;
  result.add({kScan, config.scan, kScanThreads, 1, 0},
             ceil_div<std::int64_t>(segments, kScanThreads / kWarpSize));
  result.add({problem.steps ? kStep : kTop, config, config.threads, 1,
              problem.steps ? config.step_bytes() : config.top_bytes()},
             problem.requests);
  result.workspace_bytes = segments * sizeof(Summary);
  return result;
}

ops::Plan plan(const SlotProblem& problem, const SlotConfig& config,
               const jit::Target& /*target*/) {
  ops::Plan result;
  result.add({problem.results == 0 ? kReset : kFinalize, config, config.threads, 1, 0},
             problem.requests * larger(problem.results, 1));
  return result;
}

}  // namespace lathe::beam
