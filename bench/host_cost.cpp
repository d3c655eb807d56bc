// What each op's call costs the host: time above bare launches, heap allocations, the first call's
// delay and device memory. Prints a line of JSON for each, and fails if a call allocates.
//
// Run it twice on one empty LATHE_CACHE_DIR: the first calls are cold, and then from disk.
#include <algorithm>
#include <chrono>
#include <iostream>

#include "ops/core/call.h"
#include "ops/core/planning.h"
#include "tests/serving/samples.h"
#include "tests/support/backend.h"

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

struct Cost {
  std::vector<double> microseconds;
  long allocations = 0;

  // A burst is short enough that the GPU's queue never fills.
  template <class Work>
  void measure(int calls, const Work& work) {
    const long allocated = ::allocations;
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) work(i);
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
  jit::check(jit::driver().memory_info(&free, &total), "ask for the free memory");
  return static_cast<std::int64_t>(free);
}

// The same kernels with the same arguments, all made ready beforehand.
class BareLaunches {
 public:
  BareLaunches(tools::Invocation invocation, const jit::DeviceScope& scope)
      : params_(invocation.op()) {
    const ops::Op& op = invocation.op();
    ops::Context context = test::context_with();
    ops::Call call(op, invocation.args(), ops::Data::needed, params_);
    const ops::Problem problem(op, op.check(call));
    const jit::Target target = scope.device().target();
    const ops::Decision decision = ops::decide(problem, target, context.tunings, nullptr);
    op.bind(call, problem.box(), decision.config, target);
    for (const jit::Launch& launch : decision.plan.launches())
      launches_.push_back(context.runtime.ready(launch, scope));
  }

  std::size_t count() const { return launches_.size(); }
  void operator()(CUstream stream) {
    for (jit::ReadyLaunch& launch : launches_) launch(params_.data(), stream);
  }

 private:
  ops::BoundParams params_;
  std::vector<jit::ReadyLaunch> launches_;
};

// An axis with one position may have any stride, so changing it makes a call that is new to the
// memo.
std::int64_t& unused_stride(tools::Invocation& call) {
  for (const ops::Argument& argument : call.op().arguments) {
    if (!argument.is_tensor()) continue;
    auto& tensor = const_cast<lathe_tensor&>(argument.tensor_in(call.args()));
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.shape[axis] == 1) return tensor.strides[axis];
    }
  }
  fail(LATHE_ERROR_INTERNAL, "the sample of ", call.op().name, " has no axis of size 1");
}

// Returns whether its calls were free of allocations.
bool report(const test::SampleRun& run, const test::Context& context, const jit::DeviceScope& scope,
            const test::Stream& stream) {
  constexpr int kBurst = 50;
  const ops::Op& op = run.problem.op();
  const auto launch = [&](tools::Invocation& call) {
    test::require_ok(
        lathe_op_launch(context, static_cast<int>(op.index), call.args(), stream, nullptr));
  };
  std::array calls{run.invocation(0), run.invocation(1)};
  // The tensors' places differ from call to call, as in a model.
  const auto repeated = [&](int i) { launch(calls[i % 2]); };
  tools::Invocation unseen = run.invocation(0);
  std::int64_t& stride = unused_stride(unseen);
  const auto novel = [&](int /*i*/) {
    stride += kWordBytes;
    launch(unseen);
  };

  const std::uint64_t compiles = context.counters().compiles;
  const std::int64_t free_before = free_memory();
  Cost first;
  first.measure(1, repeated);
  stream.synchronize();
  const std::int64_t taken = free_before - free_memory();
  const bool is_cold = context.counters().compiles > compiles;

  BareLaunches bare_launches(run.invocation(0), scope);
  Cost bare;
  Cost ours;
  Cost varied;
  for (int burst = 0; burst < (test::emulated() ? 30 : 120); ++burst) {
    if (burst == 20) bare = ours = varied = {};  // the driver grows its own queues at first
    bare.measure(kBurst, [&](int /*i*/) { bare_launches(stream); });
    stream.synchronize();
    // The last burst's unseen calls have pushed these out of the memo.
    for (tools::Invocation& call : calls) launch(call);
    stream.synchronize();
    ours.measure(kBurst, repeated);
    stream.synchronize();
    varied.measure(kBurst, novel);
    stream.synchronize();
  }
  const auto launches = static_cast<double>(bare_launches.count());
  std::cout << Json{{"op", op.name},
                    {"launches", bare_launches.count()},
                    {"first_call", is_cold ? "cold" : "from disk"},
                    {"first_call_ms", first.median() / 1000},
                    {"device_bytes", taken},
                    {"bare_us", bare.median()},
                    {"extra_us_per_launch", (ours.median() - bare.median()) / launches},
                    {"unseen_call_extra_us", varied.median() - bare.median()},
                    {"bare_allocations", bare.allocations},
                    {"allocations", ours.allocations + varied.allocations}}
            << "\n"
            << std::flush;
  // The first call allocates, which shows that the count works.
  return first.allocations > 0 && ours.allocations + varied.allocations <= 2 * bare.allocations;
}

int run() {
  test::choose_backend();
  test::set_dry(true);
  const jit::DeviceScope scope(jit::device_at(0));
  const test::Stream stream;
  const auto start = std::chrono::steady_clock::now();
  const test::Context context;
  const std::chrono::duration<double, std::milli> creation =
      std::chrono::steady_clock::now() - start;
  std::cout << Json{{"first_context_ms", creation.count()}} << "\n";
  bool passed = true;
  for (const test::Sample& sample : test::smallest_samples())
    passed &= report(test::SampleRun(sample), context, scope, stream);
  return passed ? 0 : 1;
}

}  // namespace
}  // namespace lathe

int main() { return lathe::run(); }  // NOLINT(bugprone-exception-escape)
