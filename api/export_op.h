// Defines an op's three exported functions.
#pragma once

#include "api/border.h"
#include "ops/common/serving.h"

namespace lathe::api {

// For every count up to `most`, or up to the problem's own.
struct Range {
  const char* name;
  int64_t most;
  const char* config;
  lathe_stream stream;
  const void* input;
};

// Calls visit(plan, config, scope).
template <class Problem, class Visit>
void visit_plans(const jit::Runtime& runtime, Problem problem, const Range& range,
                 const Visit& visit) {
  if (range.most < 0 || range.most > Problem::kMaxCount) {
    reject(range.name, " must be from 0 to ", Problem::kMaxCount, ", got ", range.most);
  }
  const jit::DeviceScope scope(range.stream, range.input);
  ops::sweep_served_plans(
      runtime, problem, range.most == 0 ? problem.count() : range.most, scope.device().target(),
      range.config, [&](const ops::Plan& plan, const char* config) { visit(plan, config, scope); });
}

// Loads each kernel once.
template <class Problem>
void prepare(jit::Runtime& runtime, const Problem& problem, const Range& range) {
  std::vector<jit::Kernel> loaded;
  visit_plans(runtime, problem, range,
              [&](const ops::Plan& plan, const char* config, const jit::DeviceScope& scope) {
                ops::Plan missing;
                for (const jit::Launch& launch : plan.launches()) {
                  if (std::ranges::count(loaded, launch.kernel) > 0) continue;
                  missing.add(launch.kernel, launch.blocks, launch.persistent);
                  loaded.push_back(launch.kernel);
                }
                ops::ReadyLaunches unused;
                ops::make_ready(runtime, scope, problem, config, missing, unused);
              });
}

template <class Problem>
std::size_t workspace_size(const jit::Runtime& runtime, const Problem& problem,
                           const Range& range) {
  std::size_t bytes = 0;
  visit_plans(
      runtime, problem, range,
      [&](const ops::Plan& plan, const char* /*config*/, const jit::DeviceScope& /*scope*/) {
        bytes = std::max(bytes, plan.workspace_bytes);
      });
  return bytes;
}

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
      lathe::jit::Runtime& runtime = lathe::api::required(context, "context").runtime;             \
      const Args& given = lathe::api::checked(args, "args");                                       \
      lathe::api::prepare(runtime, describe,                                                       \
                          {#most, most, given.config, stream, given.input.data});                  \
    });                                                                                            \
  }                                                                                                \
  lathe_status lathe_##op##_workspace_size(lathe_context* context, const Args* args, int64_t most, \
                                           lathe_stream stream, size_t* bytes) {                   \
    return lathe::api::guarded(#op, [&] {                                                          \
      const lathe::jit::Runtime& runtime = lathe::api::required(context, "context").runtime;       \
      size_t& size = lathe::api::required(bytes, "bytes") = 0;                                     \
      const Args& given = lathe::api::checked(args, "args");                                       \
      size = lathe::api::workspace_size(runtime, describe,                                         \
                                        {#most, most, given.config, stream, given.input.data});    \
    });                                                                                            \
  }
// NOLINTEND(bugprone-macro-parentheses)
