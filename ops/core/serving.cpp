#include "ops/core/serving.h"

#include <algorithm>

#include "jit/manifest_entry.h"
#include "ops/core/call_memo.h"
#include "ops/core/planning.h"

namespace lathe::ops {
namespace {

// Calls load(), which brings in kernels of this decision.
template <class Load>
void load_for(jit::Runtime& runtime, const jit::DeviceScope& scope, const Problem& problem,
              const Decision& decision, const Load& load) {
  jit::with_manifest_entry(
      runtime, scope, "ops", [&] { return manifest_entry(problem, decision); }, load);
}

// Clusters pay only if they reach at least half of the SMs. On some cards a large one has no room.
bool suits_card(jit::Runtime& runtime, const jit::DeviceScope& scope, const Plan& plan) {
  return std::ranges::all_of(plan.launches(), [&](const jit::Launch& launch) {
    const jit::Kernel& kernel = launch.kernel;
    if (kernel.cluster == 1) return true;
    const auto clusters = static_cast<int>(runtime.resident_clusters(kernel, scope));
    return 2 * clusters * kernel.cluster >= scope.device().sm_count;
  });
}

Decision decide_for_card(Context& context, const jit::DeviceScope& scope, const Problem& problem,
                         const char* forced) {
  const jit::Target target = scope.device().target();
  Decision decision = decide(problem, target, context.tunings, forced);
  bool suits = true;
  if (decision.has_fallback()) {
    load_for(context.runtime, scope, problem, decision,
             [&] { suits = suits_card(context.runtime, scope, decision.plan); });
  }
  if (!suits) decision = fallback_for(problem, target);
  return decision;
}

void finish(CheckedCall& call, jit::Runtime& runtime, const void* args, CUstream stream,
            std::size_t* needed) {
  if (needed != nullptr) *needed = call.workspace_bytes;
  if (needed == nullptr || !call.lacks_workspace(args)) call.launch(runtime, args, stream);
}

// All launches are made ready before the first, so that a failure leaves the outputs alone.
[[gnu::noinline]] void check_and_launch(Context& context, const Op& op, const void* args,
                                        CUstream stream, std::size_t* needed) {
  CallMemo& memo = CallMemo::of_this_thread(op);
  CheckedCall& checked = memo.vacate();
  Call call(op, args, Data::needed, checked.params);
  const Problem problem(op, op.check(call));
  check_overlaps(op, args, checked.claims);
  if (call.is_skipped()) return;

  const jit::DeviceScope scope(stream, call.first_address());
  const Decision decision = decide_for_card(context, scope, problem, op.forced_config(args));
  op.bind(call, problem.box(), decision.config, scope.device().target());
  call.require_all_pointed();
  checked.launches.clear();
  load_for(context.runtime, scope, problem, decision,
           [&] { context.runtime.load(decision.plan.launches(), scope); });
  for (const jit::Launch& launch : decision.plan.launches())
    checked.launches.push_back(context.runtime.ready(launch, scope));
  checked.workspace_bytes = decision.plan.workspace_bytes;
  checked.remember(args, context.runtime, scope);
  memo.keep();
  finish(checked, context.runtime, args, stream, needed);
}

// Calls visit(problem, decision, scope).
template <class Visit>
void sweep_call(const Tunings& tunings, const Op& op, const void* args, std::int64_t most,
                CUstream stream, const Visit& visit) {
  BoundParams unused(op);
  Call call(op, args, Data::ignored, unused);
  const Problem problem(op, op.check(call));
  if (most < 0 || most > op.count.most)
    reject("max_", op.count.name, " must be from 0 to ", op.count.most, ", got ", most);
  const jit::DeviceScope scope(stream, call.first_address());
  sweep(problem, most == 0 ? problem.count() : most, scope.device().target(), tunings,
        op.forced_config(args),
        [&](const Problem& at, const Decision& decision) { visit(at, decision, scope); });
}

}  // namespace

void launch(Context& context, const Op& op, const void* args, CUstream stream,
            std::size_t* needed) {
  CallMemo& memo = CallMemo::of_this_thread(op);
  if (CheckedCall* known = memo.find([&](const CheckedCall& call) { return call.covers(args); })) {
    if (known->is_ready_here(context.runtime, stream)) [[likely]]
      return finish(*known, context.runtime, args, stream, needed);
    // A thread may make the same call on several GPUs, or through several contexts.
    const jit::DeviceScope scope(stream, known->first_address(args));
    if (!known->is_ready_for(context.runtime, scope)) {
      known = memo.find([&](const CheckedCall& call) {
        return call.is_ready_for(context.runtime, scope) && call.covers(args);
      });
    }
    if (known != nullptr) return finish(*known, context.runtime, args, stream, needed);
  }
  check_and_launch(context, op, args, stream, needed);
}

void prepare(Context& context, const Op& op, const void* args, std::int64_t most, CUstream stream) {
  std::vector<jit::Kernel> loaded;
  const auto load_missing = [&](const Plan& plan, const jit::DeviceScope& scope) {
    std::vector<jit::Launch> missing;
    for (const jit::Launch& launch : plan.launches()) {
      if (std::ranges::count(loaded, launch.kernel) > 0) continue;
      missing.push_back(launch);
      loaded.push_back(launch.kernel);
    }
    context.runtime.load(missing, scope);
    // This asks the driver what a first call would.
    for (const jit::Launch& launch : missing) context.runtime.ready(launch, scope);
  };
  sweep_call(context.tunings, op, args, most, stream,
             [&](const Problem& problem, const Decision& decision, const jit::DeviceScope& scope) {
               load_for(context.runtime, scope, problem, decision,
                        [&] { load_missing(decision.plan, scope); });
             });
}

std::size_t workspace_size(const Context& context, const Op& op, const void* args,
                           std::int64_t most, CUstream stream) {
  std::size_t bytes = 0;
  sweep_call(
      context.tunings, op, args, most, stream,
      [&](const Problem& /*problem*/, const Decision& decision, const jit::DeviceScope& /*scope*/) {
        bytes = std::max(bytes, decision.plan.workspace_bytes);
      });
  return bytes;
}

}  // namespace lathe::ops
