#include <memory>

#include "api/border.h"
#include "jit/nvrtc.h"
#include "tools/documents/record.h"
#include "tools/documents/tuning.h"

using lathe::api::checked;
using lathe::api::guarded;
using lathe::api::required;

const char* lathe_version() { return LATHE_VERSION_TEXT; }

const char* lathe_status_name(lathe_status status) {
  switch (status) {
    case LATHE_OK: return "ok";
    case LATHE_ERROR_INVALID_ARGUMENT: return "invalid_argument";
    case LATHE_ERROR_NO_DRIVER: return "no_driver";
    case LATHE_ERROR_NO_COMPILER: return "no_compiler";
    case LATHE_ERROR_NOT_CACHED: return "not_cached";
    case LATHE_ERROR_COMPILE: return "compile";
    case LATHE_ERROR_CUDA: return "cuda";
    case LATHE_ERROR_UNSUPPORTED: return "unsupported";
    case LATHE_ERROR_OUT_OF_MEMORY: return "out_of_memory";
    case LATHE_ERROR_INTERNAL: return "internal";
    case LATHE_ERROR_FILE: return "file";
  }
  return "unknown";
}

int32_t lathe_use_device(int32_t ordinal) { return lathe::jit::exchange_thread_device(ordinal); }

lathe_status lathe_wait_for_stream(lathe_stream stream) {
  return guarded("wait_for_stream", [&] {
    const lathe::jit::DeviceScope scope(stream, nullptr);
    lathe::jit::check(lathe::jit::driver().synchronize(stream), "wait for the stream");
  });
}

lathe_status lathe_context_create(const lathe_context_options* options, lathe_context** context) {
  return guarded("context_create", [&] {
    required(context, "context") = nullptr;
    const lathe_context_options given =
        options == nullptr ? lathe_context_options{} : checked(options, "options");
    std::unique_ptr<lathe_context> made(
        new lathe_context{{lathe::jit::Runtime(lathe::jit::resolve_settings(given)),
                           {{}, lathe::tools::shipped_tuning()}}});
    made->tunings.own = lathe::tools::read_tuning(made->runtime.binaries());
    if (!made->runtime.binaries().settings().record.empty())
      made->runtime.set_recorder(lathe::tools::record);
    *context = made.release();
  });
}

void lathe_context_destroy(lathe_context* context) { delete context; }

lathe_status lathe_get_counters(const lathe_context* context, lathe_counters* counters) {
  return guarded("get_counters", [&] {
    const lathe::jit::Counters& now = required(context, "context").runtime.binaries().counters();
    lathe::api::fill_in(counters, "counters",
                        {0, now.memory_hits, now.disk_hits, now.compiles, now.cache_errors});
  });
}

lathe_status lathe_add_nvrtc_path(const char* path) {
  return guarded("add_nvrtc_path", [&] {
    if (required(path, "path") == '\0') lathe::reject("path is empty");
    lathe::jit::add_nvrtc_path(path);
  });
}
