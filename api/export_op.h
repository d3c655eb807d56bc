// Defines an op's three exported functions.
#pragma once

#include "api/border.h"
#include "ops/common/planning.h"

namespace lathe::api {

// Calls visit(plan, scope) for the plans of every count up to `most`, or up to the problem's own.
template <class Problem, class Visit>
void visit_plans(Problem problem, const char* name, int64_t most, const char* config,
                 lathe_stream stream, const void* input, const Visit& visit) {
  if (most < 0 || most > Problem::kMaxCount) {
    reject(name, " must be from 0 to ", Problem::kMaxCount, ", got ", most);
  }
  const jit::DeviceScope scope(stream, input);
  ops::sweep_plans(problem, most == 0 ? problem.count() : most, scope.device().target(), config,
                   [&](const ops::Plan& planned) { visit(planned, scope); });
}

// Loads each kernel once.
struct Loader {
  jit::Runtime& runtime;
  mutable std::vector<jit::Kernel> loaded = {};

  void operator()(const ops::Plan& plan, const jit::DeviceScope& scope) const {
    for (const jit::Launch& launch : plan.launches()) {
      if (std::count(loaded.begin(), loaded.end(), launch.kernel) > 0) continue;
      runtime.ready(launch, scope);
      loaded.push_back(launch.kernel);
    }
  }
};

struct WorkspaceMeter {
  std::size_t& bytes;

  void operator()(const ops::Plan& plan, const jit::DeviceScope& /*scope*/) const {
    bytes = std::max(bytes, plan.workspace_bytes);
  }
};

}  // namespace lathe::api

// `launch` and `describe` are expressions of `given`, the checked struct, and `launch` also of
// `runtime` and `stream`. `input` is the field whose address tells the device.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define LATHE_EXPORT_OP(op, Args, most, input, launch, describe)                                   \
  lathe_status lathe_##op(lathe_context* context, const Args* args, lathe_stream stream) {         \
    return lathe::api::guarded(#op, [&] {                                                          \
      lathe::jit::Runtime& runtime = lathe::api::required(context, "context").runtime;             \
      const Args& given = lathe::api::checked(args, "args");                                       \
      launch;                                                                                      \
    });                                                                                            \
  }                                                                                                \
  lathe_status lathe_##op##_prepare(lathe_context* context, const Args* args, int64_t most,        \
                                    lathe_stream stream) {                                         \
    return lathe::api::guarded(#op, [&] {                                                          \
      const lathe::api::Loader load{lathe::api::required(context, "context").runtime};             \
      const Args& given = lathe::api::checked(args, "args");                                       \
      lathe::api::visit_plans(describe, #most, most, given.config, stream, given.input.data,       \
                              load);                                                               \
    });                                                                                            \
  }                                                                                                \
  lathe_status lathe_##op##_workspace_size(lathe_context* context, const Args* args, int64_t most, \
                                           lathe_stream stream, size_t* bytes) {                   \
    return lathe::api::guarded(#op, [&] {                                                          \
      lathe::api::required(context, "context");                                                    \
      const lathe::api::WorkspaceMeter measure{lathe::api::required(bytes, "bytes") = 0};          \
      const Args& given = lathe::api::checked(args, "args");                                       \
      lathe::api::visit_plans(describe, #most, most, given.config, stream, given.input.data,       \
                              measure);                                                            \
    });                                                                                            \
  }
// NOLINTEND(bugprone-macro-parentheses)
