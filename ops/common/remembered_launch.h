// The launches of an op, which skip the checks and the planner for a call that they know.
#pragma once

#include "jit/runtime.h"
#include "ops/common/call_memo.h"
#include "ops/common/overlap.h"
#include "ops/common/serving.h"

namespace lathe::ops {

// What a call gives beside its tensors and options.
struct CallSite {
  const char* config;
  CUstream stream;
  const void* input;  // tells the device, at a pinch
  // The signature must hold this, and `examine` must check it for overlaps.
  const lathe_tensor* workspace = nullptr;
};

// A call that has passed its checks, and its launches for where it last ran.
template <class Problem, class Params>
struct CheckedCall {
  Problem problem{};
  Params params{};
  std::uint64_t runtime_id = 0;
  unsigned long long context_id = 0;
  std::size_t count = 0;
  std::array<jit::ReadyLaunch, 2> launches;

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
                                    const CallSite& site) {
    runtime_id = 0;
    const PlannedCall planned(runtime, scope, problem, site.config);
    if (site.workspace != nullptr)
      require_workspace(site.workspace->data, site.workspace->shape[0], planned.workspace_bytes());
    if constexpr (requires { adopt(params, problem, planned.config()); })
      adopt(params, problem, planned.config());
    count = planned.launch_count();
    planned.make_ready(launches);
    runtime_id = site.config == nullptr ? runtime.id() : 0;
    context_id = scope.context_id();
  }
};

// examine(params) checks the call, fills the params in and returns the Problem. point(params) puts
// this call's pointers into the params of an earlier one. If some params follow from the planner's
// choice, the family also provides adopt(params, problem, config). If it has next_pass(params), the
// launches are repeated while that returns true.
template <class Problem, class Params, class Examine, class Point>
void launch_remembered(jit::Runtime& runtime, const Signature& signature, const CallSite& site,
                       const Examine& examine, const Point& point) {
  using Call = CheckedCall<Problem, Params>;
  CallMemo<Call>& memo = CallMemo<Call>::of_this_thread();
  Call* call = memo.find(signature);
  if (call == nullptr) call = Call::check_anew(memo, signature, examine);
  if (call == nullptr) return;
  const jit::DeviceScope scope(site.stream, site.input);
  if (call->runtime_id == runtime.id() && call->context_id == scope.context_id() &&
      site.config == nullptr) {
    runtime.count_hits(call->count);
  } else {
    call->make_ready(runtime, scope, site);
  }
  point(call->params);
  const auto launch_all = [&](const Params& params) {
    for (std::size_t i = 0; i < call->count; ++i) call->launches[i](&params, site.stream);
  };
  launch_all(call->params);
  if constexpr (requires { next_pass(call->params); }) {
    for (Params params = call->params; next_pass(params);) launch_all(params);
  }
}

}  // namespace lathe::ops
