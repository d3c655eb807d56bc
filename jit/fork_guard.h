// Holds fork() back while NVRTC is being opened or is compiling: a child forked then would inherit
// locks that nobody releases.
#pragma once

namespace lathe::jit {

// Any number of threads may hold one at a time. A thread must not hold two.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();
};

}  // namespace lathe::jit
