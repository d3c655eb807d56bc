#include "ops/beam/search.h"

namespace lathe::beam {
namespace {

constexpr int kMaxThreads = 1024;

}  // namespace

// From sweeps on an H100. The runs set the order of the softmax's sum, and so its last bits.
// For log_softmax_topk they must not depend on the rows, which batch_invariant relies on.
SearchConfig Search::choose(const Problem& problem, const ops::Card& /*card*/) {
  const bool steps = problem.goal == Goal::step;
  ScanConfig scan = problem.scan;
  scan.runs = scan.dtype == DType::f32 ? 2 : 4;
  // A few requests of a small vocabulary leave SMs idle, while the rereading is all latency.
  const std::int64_t few_requests = scan.vocabulary <= 1 << 16 ? 16 : 8;
  if (steps && problem.k > 4 && problem.requests <= few_requests && scan.vocabulary <= 1 << 17)
    scan.runs = 2;
  // Shorter segments, until those that are read again are a small part of all.
  while (scan.runs > 1 && problem.beams() * scan.segments() < 8 * problem.k) scan.runs /= 2;
  const int usual = steps ? (problem.k <= 8 ? 512 : kMaxThreads) : problem.k <= 32 ? 256 : 512;
  const int threads = problem.k <= kFewBeams ? usual : kMaxThreads;
  return {scan, problem.k, problem.beams(), threads};
}

std::vector<SearchConfig> Search::candidates(const Problem& problem) {
  std::vector<SearchConfig> configs;
  for (const int runs : {1, 2, 4}) {
    ScanConfig scan = problem.scan;
    scan.runs = runs;
    for (const int threads : {128, 256, 512, kMaxThreads})
      configs.push_back({scan, problem.k, problem.beams(), threads});
  }
  return configs;
}

const char* Search::objection(const Config& config, const jit::Architecture& /*architecture*/) {
  if (config.scan.runs != 1 && config.scan.runs != 2 && config.scan.runs != 4)
    return "runs must be 1, 2 or 4";
  if (config.threads % kWarpSize != 0 || config.threads < smaller(2 * config.k, kMaxThreads))
    return "threads must be a multiple of 32, and 1024 or at least twice k";
  return nullptr;
}

ops::Plan Search::plan(const Problem& problem, const Config& config, const jit::Target& target) {
  const std::int64_t segments = problem.requests * problem.rows * config.scan.segments();
  const int scanning = config.scan.bias == Bias::none ? 8 : 4;  // a bias doubles the registers
  ops::Plan result;
  result.add({kScanKernel, config.scan, {.threads = kScanThreads, .resident_blocks = scanning}},
             ceil_div<std::int64_t>(segments, kScanThreads / kWarpSize));
  if (problem.goal == Goal::step) {
    const jit::Architecture& architecture = *target.architecture;
    if (config.step_bytes() > architecture.max_shared_bytes) {
      fail(LATHE_ERROR_UNSUPPORTED, config.beams, " beams need ", config.step_bytes(),
           " bytes of shared memory, and ", architecture.name, " has ",
           architecture.max_shared_bytes, ", which is enough for 512");
    }
    result.add(
        {Step::kKernel, config, {.threads = config.threads, .shared_bytes = config.step_bytes()}},
        problem.requests);
  } else {
    result.add({TopK::kKernel,
                config,
                {.threads = config.threads,
                 .shared_bytes = config.top_bytes(),
                 .resident_blocks = kMaxThreads / config.threads}},
               problem.requests);
  }
  result.workspace_bytes = segments * sizeof(Summary);
  return result;
}

void Search::bind(ops::Call& call, const Problem& /*problem*/, const Config& /*config*/,
                  const jit::Target& /*target*/, Params& params) {
  call.point_into_workspace(params.summaries);
}

}  // namespace lathe::beam
