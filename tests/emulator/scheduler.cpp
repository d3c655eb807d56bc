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
  threads_ = std::vector<Thread>(threads);
  for (u32 i = 0; i < threads; ++i) {
    threads_[i].fiber =
        context::fiber(std::allocator_arg, FixedStack{i}, [&](context::fiber&& home) {
          home_ = std::move(home);
          body();
          return std::move(home_);
        });
  }

  const u32 warps = ceil_div<u32>(threads, kWarpSize);
  for (bool progress = true; progress;) {
    progress = false;
    for (u32 i = 0; i < warps; ++i) progress |= run_warp(reverse ? warps - 1 - i : i, reverse);
  }
  for (u32 i = 0; i < threads; ++i) {
    if (!threads_[i].fiber) continue;
    if (fault_.reason.empty()) fault_ = {i, std::string("deadlock at ") + threads_[i].waits_for};
    // Forgotten, not destroyed: that would unwind through code built without exceptions.
    new (&threads_[i].fiber) context::fiber;
  }
  return fault_;
}

bool Scheduler::run_warp(u32 warp, bool reverse) {
  for (bool any = false;; any = true) {
    bool progress = false;
    for (u32 lane = 0; lane < kWarpSize && fault_.reason.empty(); ++lane) {
      running_ = warp * kWarpSize + (reverse ? kWarpSize - 1 - lane : lane);
      if (running_ >= threads_.size() || !threads_[running_].can_run()) continue;
      Thread& thread = threads_[running_];
      thread.fiber = std::move(thread.fiber).resume();
      progress = true;
    }
    if (!progress) return any;
  }
}

void Scheduler::yield() {
  context::fiber home = std::move(home_).resume();
  home_ = std::move(home);
}

void Scheduler::wait_while(const u32& counter, u32 value, const char* what) {
  if (counter != value) return;
  Thread& thread = threads_[running_];
  thread.counter = &counter;
  thread.value = value;
  thread.waits_for = what;
  yield();
}

void Scheduler::fail(std::string reason) {
  fault_ = {running_, std::move(reason)};
  yield();
  std::abort();  // a failed thread is never resumed
}

}  // namespace lathe::emulator
