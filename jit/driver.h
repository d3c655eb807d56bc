// The CUDA driver, opened and initialised on first need.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

namespace lathe::jit {

// Each function is pinned to the version that defined its signature: a newer version number may
// select another one.
#define LATHE_DRIVER_FUNCTIONS(X)                                       \
  X(init, cuInit, 2000)                                                 \
  X(get_version, cuDriverGetVersion, 2020)                              \
  X(get_error_name, cuGetErrorName, 6000)                               \
  X(get_error_string, cuGetErrorString, 6000)                           \
  X(device_count, cuDeviceGetCount, 2000)                               \
  X(device_get, cuDeviceGet, 2000)                                      \
  X(device_name, cuDeviceGetName, 2000)                                 \
  X(device_attribute, cuDeviceGetAttribute, 2000)                       \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, 7000)             \
  X(current_context, cuCtxGetCurrent, 4000)                             \
  X(context_id, cuCtxGetId, 12000)                                      \
  X(current_device, cuCtxGetDevice, 2000)                               \
  X(push_context, cuCtxPushCurrent, 4000)                               \
  X(pop_context, cuCtxPopCurrent, 4000)                                 \
  X(stream_context, cuStreamGetCtx, 9020)                               \
  X(pointer_attribute, cuPointerGetAttribute, 4000)                     \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010)    \
  X(load_library, cuLibraryLoadData, 12000)                             \
  X(library_kernel, cuLibraryGetKernel, 12000)                          \
  X(kernel_function, cuKernelGetFunction, 12000)                        \
  X(kernel_attribute, cuKernelGetAttribute, 12000)                      \
  X(set_kernel_attribute, cuKernelSetAttribute, 12000)                  \
  X(resident_blocks, cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050) \
  X(resident_clusters, cuOccupancyMaxActiveClusters, 11070)             \
  X(launch, cuLaunchKernelEx, 11060)                                    \
  X(encode_tensor_map, cuTensorMapEncodeTiled, 12000)                   \
  X(move_tensor_map, cuTensorMapReplaceAddress, 12000)                  \
  X(synchronize, cuStreamSynchronize, 2000)                             \
  /* The rest serves benchmarks alone. */                               \
  X(allocate, cuMemAlloc, 3020)                                         \
  X(free, cuMemFree, 3020)                                              \
  X(memory_info, cuMemGetInfo, 3020)                                    \
  X(copy_to_device, cuMemcpyHtoD, 3020)                                 \
  X(copy_to_host, cuMemcpyDtoH, 3020)                                   \
  X(copy_on_device, cuMemcpyDtoD, 3020)                                 \
  X(fill, cuMemsetD8, 3020)                                             \
  X(create_stream, cuStreamCreate, 2000)                                \
  X(destroy_stream, cuStreamDestroy, 4000)                              \
  X(begin_capture, cuStreamBeginCapture, 10010)                         \
  X(end_capture, cuStreamEndCapture, 10000)                             \
  X(instantiate_graph, cuGraphInstantiateWithFlags, 11040)              \
  X(launch_graph, cuGraphLaunch, 10000)                                 \
  X(destroy_graph, cuGraphDestroy, 10000)                               \
  X(destroy_graph_instance, cuGraphExecDestroy, 10000)                  \
  X(create_event, cuEventCreate, 2000)                                  \
  X(destroy_event, cuEventDestroy, 4000)                                \
  X(elapsed_time, cuEventElapsedTime, 2000)                             \
  X(record_event, cuEventRecord, 2000)

struct Driver {
#define LATHE_DECLARE(field, name, version) PFN_##name##_v##version field = nullptr;
  LATHE_DRIVER_FUNCTIONS(LATHE_DECLARE)
#undef LATHE_DECLARE
  PFN_cuFuncGetParamInfo_v12040 parameter_info = nullptr;  // null before CUDA 12.4

  std::string path;
  int version = 0;  // 1000 * major + 10 * minor

  int major() const { return version / 1000; }
};

// Fails with LATHE_ERROR_NO_DRIVER, and tries again on the next call.
const Driver& driver();

[[noreturn]] void fail_driver_call(CUresult result, const char* action);

inline void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) [[unlikely]] {
    fail_driver_call(result, action);
  }
}

}  // namespace lathe::jit
