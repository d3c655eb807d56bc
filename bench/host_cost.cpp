// What a call costs the host: time above a bare launch, heap allocations, the first call's delay
// and device memory. Prints JSON, and fails if a call allocates.
//
// Run it twice on one empty LATHE_CACHE_DIR: the first call is cold, and then from disk.
#include <algorithm>
#include <chrono>
#include <iostream>

#include "ops/norm/calls.h"
#include "ops/tooling/bench_data.h"
#include "tests/support/backend.h"
#include "tests/support/context.h"

namespace {

thread_local long allocations = 0;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
extern "C" void* __libc_malloc(std::size_t bytes);
extern "C" __attribute__((visibility("default"))) void* malloc(std::size_t bytes) noexcept {
  ++allocations;
  return __libc_malloc(bytes);
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

namespace lathe {
namespace {

using jit::check;
using jit::driver;
using test::Json;

constexpr int kHidden = 4096;
constexpr std::size_t kRowBytes = std::size_t{2} * kHidden;

struct Cost {
  std::vector<double> microseconds;
  long allocations = 0;

  // A burst is short enough that the GPU's queue never fills.
  template <class Work>
  void measure(int calls, const Work& work) {
    const long allocated = ::allocations;
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) work();
    const std::chrono::duration<double, std::micro> elapsed =
        std::chrono::steady_clock::now() - start;
    allocations += ::allocations - allocated;
    microseconds.push_back(elapsed.count() / calls);
  }

  double median() {
    std::sort(microseconds.begin(), microseconds.end());
    return microseconds[microseconds.size() / 2];
  }
};

std::int64_t free_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(driver().memory_info(&free, &total), "ask for the free memory");
  return static_cast<std::int64_t>(free);
}

// The same kernel with the same arguments, all made ready beforehand: one cuLaunchKernelEx.
auto bare_launch(const lathe_norm_args& args, const jit::DeviceScope& scope, CUstream stream) {
  const norm::ForwardProblem problem = norm::describe(norm::Kind::rms, args);
  const jit::Target target = scope.device().target();
  const ops::Plan planned = plan(problem, choose(problem, *target.architecture), target);
  norm::ForwardParams params{};
  params.x.data = static_cast<char*>(args.x.data);
  params.y.data = static_cast<char*>(args.out.data);
  params.weight.data = static_cast<char*>(args.weight.data);
  params.rows = params.heads = params.tokens_ahead = 1;
  jit::Runtime runtime(jit::resolve_settings({}));
  return [=, launch = runtime.ready(planned.launches()[0], scope)]() mutable {
    launch(&params, stream);
  };
}

int run() {
  test::choose_backend();
  test::set_dry(true);
  const jit::DeviceScope scope(jit::device_at(0));
  const test::Stream stream;
  const tooling::DeviceMemory memory(3 * kRowBytes);
  check(driver().fill(reinterpret_cast<CUdeviceptr>(memory.data()), 0x3f, 3 * kRowBytes), "fill");
  stream.synchronize();
  lathe_norm_args args{};
  args.struct_size = sizeof(args);
  args.x = lathe_matrix(memory.data(), LATHE_BF16, 1, kHidden);
  args.out = lathe_matrix(memory.data() + kRowBytes, LATHE_BF16, 1, kHidden);
  args.weight = lathe_vector(memory.data() + 2 * kRowBytes, LATHE_BF16, kHidden);
  args.eps = 1e-6;

  const std::int64_t free_before = free_memory();
  const test::Context context;
  const auto call = [&] { test::require_ok(lathe_rms_norm(context, &args, stream)); };
  Cost first;
  first.measure(1, call);
  stream.synchronize();
  const std::int64_t free_after_first = free_memory();

  auto launch = bare_launch(args, scope, stream);
  Cost bare;
  Cost ours;
  Cost varied;
  int unseen = 0;
  for (int burst = 0; burst < 1000; ++burst) {
    if (burst == 100) bare = ours = varied = {};  // the driver grows its own queues at first
    bare.measure(100, [&] { launch(); });
    stream.synchronize();
    args.eps = 1e-6;
    ours.measure(100, call);
    stream.synchronize();
    // Another eps makes it a call that the library has not seen, and must check and plan in full.
    varied.measure(100, [&] {
      args.eps = 1e-5 + 1e-12 * ++unseen;
      call();
    });
    stream.synchronize();
  }
  std::cout << Json{{"first_call", context.counters().compiles > 0 ? "cold" : "from disk"},
                    {"first_call_ms", first.median() / 1000},
                    {"device_bytes_first_call", free_before - free_after_first},
                    {"bare_launch_us", bare.median()},
                    {"lathe_us", ours.median()},
                    {"lathe_unseen_call_us", varied.median()},
                    {"device_bytes_later", free_after_first - free_memory()},
                    {"bare_allocations", bare.allocations},
                    {"lathe_allocations", ours.allocations + varied.allocations}}
            << "\n";
  // The first call allocates, which shows that the count works.
  return first.allocations > 0 && ours.allocations + varied.allocations <= 2 * bare.allocations ? 0
                                                                                                : 1;
}

}  // namespace
}  // namespace lathe

int main() { return lathe::run(); }  // NOLINT(bugprone-exception-escape)
