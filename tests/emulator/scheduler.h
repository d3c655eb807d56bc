// Runs a cluster's threads as fibers. Each warp goes as far as it can before the next one starts,
// which is the order that shows a missing barrier most plainly.
#pragma once

#include <boost/context/fiber.hpp>
#include <functional>
#include <string>
#include <vector>

#include "common/types.h"

namespace lathe::emulator {

class Scheduler {
 public:
  struct Fault {
    u32 thread;
    std::string reason;  // empty if there was none
  };

  // Runs `body` once on each thread. A deadlock and a touch of a guard page are faults too.
  Fault run(u32 threads, bool reverse, const std::function<void()>& body);

  // These are for `body` to call.
  u32 running() const { return running_; }
  void wait_while(const u32& counter, u32 value, const char* what);
  [[noreturn]] void fail(std::string reason);

 private:
  struct Thread {
    boost::context::fiber fiber;
    const u32* counter = nullptr;
    u32 value = 0;
    const char* waits_for = nullptr;

    bool can_run() const { return fiber && (counter == nullptr || *counter != value); }
  };

  // These two return whether any lane of the warp could run.
  bool run_warp(u32 warp);
  bool pass_to_next_lane();
  void switch_from(boost::context::fiber& own, boost::context::fiber& to);

  std::vector<Thread> threads_;
  boost::context::fiber home_;
  boost::context::fiber* leaving_ = nullptr;  // where the fiber that switched last is kept
  u32 running_ = 0;
  bool reverse_ = false;
  Fault fault_{};
};

}  // namespace lathe::emulator
