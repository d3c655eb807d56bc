// Each thread caches its last eight calls of each op, so that a repeated call skips the checks and
// the planner. A model makes the same few calls in every layer, with other pointers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "jit/runtime.h"
#include "ops/core/call.h"
#include "ops/core/overlap.h"

namespace lathe::ops {

// A call that has passed its checks, with its launches. Its room follows from the op's tables.
class CheckedCall {
 public:
  explicit CheckedCall(const Op& op);

  // Until it is remembered again, it covers nothing.
  void forget() { is_valid_ = false; }
  // Once `claims` and the members below are filled in.
  void remember(const void* args, const jit::Runtime& runtime, const jit::DeviceScope& scope);

  // Whether a call with these arguments would pass the same checks and get the same plan.
  bool covers(const void* args) const;
  bool is_ready_for(const jit::Runtime& runtime, const jit::DeviceScope& scope) const {
    return runtime_id_ == runtime.id() && context_.id == scope.context().id;
  }
  // True if it is ready for a call on this stream, with no switch of the CUDA context.
  bool is_ready_here(const jit::Runtime& runtime, CUstream stream) const {
    return runtime_id_ == runtime.id() && context_.still_serves(stream);
  }

  // These are for arguments that it covers.
  const void* first_address(const void* args) const;
  bool lacks_workspace(const void* args) const;
  void launch(jit::Runtime& runtime, const void* args, CUstream stream);

  BoundParams params;
  std::vector<Claim> claims;
  std::vector<jit::ReadyLaunch> launches;
  std::size_t workspace_bytes = 0;

 private:
  // The bits that eight bytes of the arguments must have.
  struct Expected {
    std::size_t offset;
    std::uint64_t mask;
    std::uint64_t bits;
  };
  // A claim, in the form that a repeated call needs.
  struct Extent {
    std::size_t offset;  // of the tensor's pointer
    std::uintptr_t bytes;
    std::uintptr_t checked_start;
    mutable std::uintptr_t start;  // in the call that was last compared
  };

  void expect(const void* args, std::size_t offset, std::uint64_t mask = ~std::uint64_t{0});
  void expect_tensor(const void* args, const Argument& argument);
  bool lie_as_checked(const void* args) const;
  void check_workspace(const void* args) const;

  const Op& op_;
  const Argument* workspace_;
  const Argument* workspace_size_;
  bool is_valid_ = false;
  bool has_launched_ = false;
  std::uint64_t runtime_id_ = 0;
  jit::KnownContext context_;
  std::vector<Expected> expected_;
  std::vector<Extent> extents_;
  std::size_t input_count_ = 0;  // of the extents, which the written ones follow
  std::optional<std::string> config_;
};

class CallMemo {
 public:
  explicit CallMemo(const Op& op);

  // It is made on a thread's first call of the op, and allocates nothing after that.
  static CallMemo& of_this_thread(const Op& op);

  // The first call that `suits`, or null. The search starts at the last one found.
  template <class Suits>
  CheckedCall* find(const Suits& suits) {
    for (unsigned i = 0; i < kCalls; ++i) {
      const unsigned place = (last_found_ + i) % kCalls;
      if (suits(calls_[place])) return &calls_[last_found_ = place];
    }
    return nullptr;
  }

  // The oldest call, forgotten, for the caller to fill in. It stays the oldest until keep().
  CheckedCall& vacate();
  void keep() { last_found_ = std::exchange(oldest_, (oldest_ + 1) % kCalls); }

 private:
  static constexpr unsigned kCalls = 8;

  std::vector<CheckedCall> calls_;
  unsigned last_found_ = 0;
  unsigned oldest_ = 0;
};

}  // namespace lathe::ops
