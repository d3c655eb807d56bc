#include <memory>
#include <new>

#include "api/border.h"
#include "jit/nvrtc.h"
#include "ops/tooling/record.h"
#include "ops/tooling/tuning.h"

namespace lathe::api {
namespace {

thread_local std::string last_error;

lathe_status record(lathe_status status, const char* function, const char* message) noexcept {
  try {
    last_error.assign(function).append(": ").append(message);
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // short enough to need no allocation
  }
  return status;
}

}  // namespace

lathe_status record_failure(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status(), function, error.what());
  } catch (const std::bad_alloc&) {
    return record(LATHE_ERROR_OUT_OF_MEMORY, function, "the host is out of memory");
  } catch (const std::exception& error) {
    return record(LATHE_ERROR_INTERNAL, function, error.what());
  } catch (...) {
    return record(LATHE_ERROR_INTERNAL, function, "a callback threw an exception");
  }
}

}  // namespace lathe::api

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

const char* lathe_last_error() { return lathe::api::last_error.c_str(); }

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
        new lathe_context{lathe::jit::Runtime(lathe::jit::resolve_settings(given))});
    made->runtime.set_tuning(lathe::tooling::read_tuning(made->runtime.binaries()));
    if (!made->runtime.binaries().settings().record.empty())
      made->runtime.set_recorder(lathe::tooling::record);
    *context = made.release();
  });
}

void lathe_context_destroy(lathe_context* context) { delete context; }

lathe_status lathe_get_counters(const lathe_context* context, lathe_counters* counters) {
  return guarded("get_counters", [&] {
    const lathe::jit::Counters& now = required(context, "context").runtime.binaries().counters();
    *counters = {checked(counters, "counters").struct_size, now.memory_hits, now.disk_hits,
                 now.compiles, now.cache_errors};
  });
}

lathe_status lathe_add_nvrtc_path(const char* path) {
  return guarded("add_nvrtc_path", [&] {
    if (required(path, "path") == '\0') lathe::reject("path is empty");
    lathe::jit::add_nvrtc_path(path);
  });
}
