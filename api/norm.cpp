#include "api/border.h"
#include "ops/norm/calls.h"

namespace lathe::api {
namespace {

template <class Args>
lathe_status launch(const char* op, norm::Kind kind, lathe_context* context, const Args* args,
                    lathe_stream stream) {
  return guarded(op, [&] {
    norm::launch(required(context, "context").runtime, kind, checked(args, "args"), stream);
  });
}

template <class Args>
lathe_status prepare(const char* op, norm::Kind kind, lathe_context* context, const Args* args,
                     int64_t max_rows, lathe_stream stream) {
  return guarded(op, [&] {
    jit::Runtime& runtime = required(context, "context").runtime;
    std::vector<jit::Kernel> loaded;
    norm::visit_plans(kind, checked(args, "args"), max_rows, stream,
                      [&](const ops::Plan& plan, const jit::DeviceScope& scope) {
                        for (const jit::Launch& launch : plan.launches()) {
                          if (std::count(loaded.begin(), loaded.end(), launch.kernel) > 0) continue;
                          runtime.ready(launch, scope);
                          loaded.push_back(launch.kernel);
                        }
                      });
  });
}

template <class Args>
lathe_status workspace_size(const char* op, norm::Kind kind, lathe_context* context,
                            const Args* args, int64_t max_rows, lathe_stream stream,
                            size_t* bytes) {
  return guarded(op, [&] {
    required(context, "context");
    required(bytes, "bytes") = 0;
    norm::visit_plans(kind, checked(args, "args"), max_rows, stream,
                      [&](const ops::Plan& plan, const jit::DeviceScope& /*scope*/) {
                        *bytes = std::max(*bytes, plan.workspace_bytes);
                      });
  });
}

}  // namespace
}  // namespace lathe::api

#define LATHE_EXPORT_NORM(op, Args, kind)                                                          \
  lathe_status lathe_##op(lathe_context* context, const Args* args, lathe_stream stream) {         \
    return lathe::api::launch(#op, kind, context, args, stream);                                   \
  }                                                                                                \
  lathe_status lathe_##op##_prepare(lathe_context* context, const Args* args, int64_t max_rows,    \
                                    lathe_stream stream) {                                         \
    return lathe::api::prepare(#op, kind, context, args, max_rows, stream);                        \
  }                                                                                                \
  lathe_status lathe_##op##_workspace_size(lathe_context* context, const Args* args,               \
                                           int64_t max_rows, lathe_stream stream, size_t* bytes) { \
    return lathe::api::workspace_size(#op, kind, context, args, max_rows, stream, bytes);          \
  }

LATHE_EXPORT_NORM(rms_norm, lathe_norm_args, lathe::norm::Kind::rms)
LATHE_EXPORT_NORM(layer_norm, lathe_norm_args, lathe::norm::Kind::layer)
LATHE_EXPORT_NORM(rms_norm_backward, lathe_norm_backward_args, lathe::norm::Kind::rms)
LATHE_EXPORT_NORM(layer_norm_backward, lathe_norm_backward_args, lathe::norm::Kind::layer)
