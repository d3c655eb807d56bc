#include "tests/emulator/scheduler.h"

#include <sys/mman.h>

#include <csignal>
#include <cstdlib>
#include <new>
#include <utility>

namespace lathe::emulator {
namespace {

namespace context = boost::context;

// Not a multiple of the page size, so that the stacks' tops spread over the CPU's cache sets.
constexpr std::size_t kStackBytes = 64 * 1024 + 320;
constexpr std::size_t kMaxThreads = std::size_t{16} * 1024;

// Each thread number always has the same stack, out of one mapping that is never freed.
struct FixedStack {
  u32 thread;

  context::stack_context allocate() const {
    static char* const stacks =
        static_cast<char*>(::mmap(nullptr, kStackBytes * kMaxThreads, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    context::stack_context stack;
    stack.size = kStackBytes;
    stack.sp = stacks + (thread + 1) * kStackBytes;
    return stack;
  }
  void deallocate(context::stack_context& /*stack*/) const {}
};

// Turns a segmentation fault in a kernel into a failed launch.
class GuardPageHandler {
 public:
  explicit GuardPageHandler(Scheduler& scheduler) {
    current = &scheduler;
    struct sigaction action {};
    action.sa_flags = SA_NODEFER;  // the handler leaves by a context switch
    action.sa_handler = [](int /*signal*/) {
      if (current == nullptr) std::abort();
      current->fail("access out of bounds, on a guard page");
    };
    ::sigaction(SIGSEGV, &action, &before_);
  }
  GuardPageHandler(const GuardPageHandler&) = delete;
  GuardPageHandler& operator=(const GuardPageHandler&) = delete;
  ~GuardPageHandler() {
    ::sigaction(SIGSEGV, &before_, nullptr);
    current = nullptr;
  }

 private:
  static inline thread_local Scheduler* current = nullptr;
  struct sigaction before_ {};
};

}  // namespace

Scheduler::Fault Scheduler::run(u32 threads, bool reverse, const std::function<void()>& body) {
  const GuardPageHandler handler(*this);
  fault_ = {};
  reverse_ = reverse;
  threads_ = std::vector<Thread>(threads);
  for (u32 i = 0; i < threads; ++i) {
    threads_[i].fiber =
        context::fiber(std::allocator_arg, FixedStack{i}, [&, i](context::fiber&& left) {
          *leaving_ = std::move(left);
          body();
          leaving_ = &threads_[i].fiber;
          return std::move(home_);
        });
  }

  const u32 warps = ceil_div<u32>(threads, kWarpSize);
  for (bool progress = true; progress;) {
    progress = false;
    for (u32 i = 0; i < warps; ++i) progress |= run_warp(reverse ? warps - 1 - i : i);
  }
  for (u32 i = 0; i < threads; ++i) {
    if (!threads_[i].fiber) continue;
    if (fault_.reason.empty()) fault_ = {i, std::string("deadlock at ") + threads_[i].waits_for};
    // Forgotten, not destroyed: that would unwind through code built without exceptions.
    new (&threads_[i].fiber) context::fiber;
  }
  return fault_;
}

bool Scheduler::run_warp(u32 warp) {
  bool any = false;
  running_ = warp * kWarpSize + (reverse_ ? 0 : kWarpSize - 1);
  for (; fault_.reason.empty() && pass_to_next_lane(); any = true)
    switch_from(home_, threads_[running_].fiber);
  return any;
}

bool Scheduler::pass_to_next_lane() {
  for (u32 step = 1; step <= kWarpSize; ++step) {
    const u32 lane = (reverse_ ? running_ - step : running_ + step) % kWarpSize;
    const u32 next = running_ / kWarpSize * kWarpSize + lane;
    if (next < threads_.size() && threads_[next].can_run()) {
      running_ = next;
      return true;
    }
  }
  return false;
}

void Scheduler::switch_from(context::fiber& own, context::fiber& to) {
  leaving_ = &own;
  context::fiber left = std::move(to).resume();
  *leaving_ = std::move(left);
}

void Scheduler::wait_while(const u32& counter, u32 value, const char* what) {
  if (counter != value) return;
  Thread& thread = threads_[running_];
  thread.counter = &counter;
  thread.value = value;
  thread.waits_for = what;
  // Straight to the next lane, which takes half the switches.
  switch_from(thread.fiber, pass_to_next_lane() ? threads_[running_].fiber : home_);
}

void Scheduler::fail(std::string reason) {
  fault_ = {running_, std::move(reason)};
  switch_from(threads_[running_].fiber, home_);
  std::abort();  // a failed thread is never resumed
}

}  // namespace lathe::emulator
