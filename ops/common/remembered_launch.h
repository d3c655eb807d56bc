// The launch of a one-kernel op, which skips the checks and the planner for a call that it knows.
#pragma once

#include "jit/runtime.h"
#include "ops/common/call_memo.h"
#include "ops/common/planning.h"

namespace lathe::ops {

// A call that has passed its checks, and its launch for where it last ran.
template <class Problem, class Params>
struct CheckedCall {
  Problem problem{};
  Params params{};
  std::uint64_t runtime_id = 0;
  unsigned long long context_id = 0;
  jit::ReadyLaunch launch;

  // Null if there is nothing to do.
  template <class Examine>
  [[gnu::noinline]] static CheckedCall* check_anew(CallMemo<CheckedCall>& memo,
                                                   const Signature& signature,
                                                   const Examine& examine) {
    Params params{};
    Problem problem = examine(params);
    if (problem.count() == 0) return nullptr;
    CheckedCall& call = memo.remember(signature);
    call.problem = problem;
    call.params = params;
    call.runtime_id = 0;
    return &call;
  }

  [[gnu::noinline]] void make_ready(jit::Runtime& runtime, const jit::DeviceScope& scope,
                                    const char* forced) {
    launch = runtime.ready(plan_for(problem, scope.device().target(), forced).launches()[0], scope);
    runtime_id = forced == nullptr ? runtime.id() : 0;
    context_id = scope.context_id();
  }
};

// examine(params) checks the call, fills the params in and returns the Problem. point(params) puts
// this call's pointers into the params of an earlier one. `input` tells the device, at a pinch.
template <class Problem, class Params, class Examine, class Point>
void launch_remembered(jit::Runtime& runtime, const Signature& signature, const char* config,
                       CUstream stream, const void* input, const Examine& examine,
                       const Point& point) {
  using Call = CheckedCall<Problem, Params>;
  CallMemo<Call>& memo = CallMemo<Call>::of_this_thread();
  Call* call = memo.find(signature);
  if (call == nullptr) call = Call::check_anew(memo, signature, examine);
  if (call == nullptr) return;
  const jit::DeviceScope scope(stream, input);
  if (call->runtime_id == runtime.id() && call->context_id == scope.context_id() &&
      config == nullptr) {
    runtime.count_hit();
  } else {
    call->make_ready(runtime, scope, config);
  }
  point(call->params);
  call->launch(&call->params, stream);
}

}  // namespace lathe::ops
