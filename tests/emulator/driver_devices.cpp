// The emulated driver: start-up, errors, devices and contexts.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <sstream>
#include <utility>

#include "base/text.h"
#include "tests/emulator/control.h"
#include "tests/emulator/driver.h"
#include "tests/emulator/image.h"

namespace lathe::emulator {
namespace {

thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local std::pair<CUresult, std::string> last_refusal;

bool exists(CUdevice device) {
  return device >= 0 && static_cast<std::size_t>(device) < state().gpus.size();
}

}  // namespace

DriverState& state() {
  static DriverState& shared = *new DriverState;
  return shared;
}

CUcontext current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

bool is_default(CUstream stream) { return reinterpret_cast<std::uintptr_t>(stream) <= 2; }

CUcontext context_of(CUstream stream) {
  return is_default(stream) ? current_context() : stream->context;
}

bool capture_forbids() {
  return state().captures > 0 && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
}

CUresult refuse(CUresult result, std::string reason) {
  last_refusal = {result, std::move(reason)};
  return result;
}

}  // namespace lathe::emulator

using namespace lathe::emulator;

void lathe_emulator_set_reverse(int reverse) {
  const std::scoped_lock lock(state().mutex);
  state().reverse = reverse != 0;
}

void lathe_emulator_set_dry(int dry) {
  const std::scoped_lock lock(state().mutex);
  state().dry = dry != 0;
}

unsigned lathe_emulator_last_shared_bytes() {
  const std::scoped_lock lock(state().mutex);
  return state().last_shared_bytes;
}

long lathe_emulator_calls(const char* function) {
  const std::scoped_lock lock(state().mutex);
  long count = 0;
  for (const auto& [name, calls] : state().calls) {
    if (*function == '\0' || name.substr(0, name.find("_v2")) == function) count += calls;
  }
  return count;
}

// Like the real one, it succeeds with a null address for a name or version that it does not have.
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* /*status*/) {
  LATHE_COUNT_CALL();
  Dl_info self{};
  ::dladdr(reinterpret_cast<void*>(&state), &self);
  void* library = ::dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  *function = ::dlsym(library, name);
  if (*function == nullptr) *function = ::dlsym(library, (std::string(name) + "_v2").c_str());
  // From this version on the real one takes a second argument.
  if (std::strcmp(name, "cuCtxGetDevice") == 0 && version >= 13000) *function = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) {
  LATHE_COUNT_CALL();
  if (state().initialised) return CUDA_SUCCESS;
  const std::string chosen = lathe::environment("LATHE_EMULATED_GPUS");
  std::istringstream list(chosen.empty() ? "90:16,80:5" : chosen);
  CUctx_st gpu{};
  for (char separator = 0; list >> gpu.architecture >> separator >> gpu.sm_count;
       list >> separator) {
    state().gpus.push_back(gpu);
    ++gpu.device;
  }
  state().initialised = !state().gpus.empty();
  return state().initialised ? CUDA_SUCCESS : refuse(CUDA_ERROR_NO_DEVICE, "no emulated GPU");
}

CUresult cuDriverGetVersion(int* version) {
  LATHE_COUNT_CALL();
  *version = 1000 * kCudaMajor;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  thread_local std::string text;
  text = "emulated CUDA error " + std::to_string(result);
  *name = text.c_str();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = result == last_refusal.first ? last_refusal.second.c_str() : "see cuda.h";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  LATHE_ENTER();
  *count = static_cast<int>(state().gpus.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  LATHE_ENTER();
  *device = ordinal;
  return exists(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  LATHE_ENTER();
  std::snprintf(name, length, "emulated sm_%d", state().gpus.at(device).architecture);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  LATHE_ENTER();
  const CUctx_st& gpu = state().gpus.at(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = gpu.architecture / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = gpu.architecture % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = gpu.sm_count; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  LATHE_ENTER();
  if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
  *context = &state().gpus[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  LATHE_ENTER();
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  LATHE_ENTER();
  if (context == nullptr) context = current_context();
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *id = context->device + 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  LATHE_ENTER_WITH_CONTEXT();
  *device = current_context()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  LATHE_ENTER();
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  LATHE_ENTER_WITH_CONTEXT();
  *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  LATHE_ENTER();
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}
