#include "jit/driver.h"

#include "base/text.h"
#include "jit/shared_library.h"

namespace lathe::jit {
namespace {

constexpr const char* kAdvice =
    "Install NVIDIA's driver for CUDA 12 or later (in a container, pass --gpus all), or set "
    "LATHE_CUDA_LIBRARY to its libcuda.so.1. Warm-up needs no driver if given a target.";

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  api.get_error_name(result, &name);
  api.get_error_string(result, &text);
  if (name == nullptr || text == nullptr) return concat("CUDA error ", static_cast<int>(result));
  return concat(name, " (", text, ")");
}

Driver load() {
  const std::string chosen = environment("LATHE_CUDA_LIBRARY");
  std::string reasons;
  void* library = open_library(chosen.empty() ? "libcuda.so.1" : chosen, reasons);
  if (library == nullptr) fail(LATHE_ERROR_NO_DRIVER, "no CUDA driver: ", reasons, ". ", kAdvice);
  const auto lookup =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(::dlsym(library, "cuGetProcAddress_v2"));
  if (lookup == nullptr) {
    fail(LATHE_ERROR_NO_DRIVER, chosen.empty() ? "libcuda.so.1" : chosen,
         " is not a driver for CUDA 12 or later. ", kAdvice);
  }

  Driver api;
  api.path = file_of(lookup);
  const auto find = [&]<class Function>(Function& function, const char* name, int version) {
    void* address = nullptr;
    // An unknown name is a success with a null address.
    if (lookup(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr) !=
            CUDA_SUCCESS ||
        address == nullptr) {
      fail(LATHE_ERROR_NO_DRIVER, "the CUDA driver ", api.path, " has no ", name, ". ", kAdvice);
    }
    function = reinterpret_cast<Function>(address);
  };
#define LATHE_FIND(field, name, version) find(api.field, #name, version);
  LATHE_DRIVER_FUNCTIONS(LATHE_FIND)
#undef LATHE_FIND

  CUresult result = api.init(0);
  if (result == CUDA_SUCCESS) result = api.get_version(&api.version);
  if (result != CUDA_SUCCESS) {
    fail(LATHE_ERROR_NO_DRIVER, "the CUDA driver ", api.path,
         " did not start: ", describe(api, result), ". Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
  }
  if (api.version >= 12040) find(api.parameter_info, "cuFuncGetParamInfo", 12040);
  return api;
}

}  // namespace

const Driver& driver() {
  // Never destroyed: other threads may still launch while the process exits.
  static const Driver& api = *new Driver(load());
  return api;
}

void fail_driver_call(CUresult result, const char* action) {
  lathe_status status = LATHE_ERROR_CUDA;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) status = LATHE_ERROR_OUT_OF_MEMORY;
  if (result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
    status = LATHE_ERROR_COMPILE;
  }
  fail(status, "could not ", action, ": ", describe(driver(), result));
}

}  // namespace lathe::jit
