// The emulated driver: kernels, streams, graphs and events.
#include <dlfcn.h>

#include <cstring>
#include <span>
#include <utility>

#include "tests/emulator/driver.h"
#include "tests/emulator/image.h"
#include "tests/support/scratch.h"

using namespace lathe::emulator;

// A library holds one kernel, so one object serves as library, kernel and function.
struct CUkern_st {
  struct Attributes {
    unsigned max_shared_bytes = 48 * 1024;
    unsigned max_cluster = 8;
  };

  const Entry* entry;
  int architecture;
  bool is_ptx;
  std::vector<Attributes> attributes;  // for each device
};

namespace {

// These limits are written out again, not taken from the product's table, so that they check it.
unsigned shared_limit(int architecture) {
  if (architecture == 80 || architecture == 87) return 163 * 1024;
  return 1024 * (architecture >= 90 && architecture < 120 ? 227 : 99);
}

unsigned cluster_limit(int architecture) {
  return architecture < 90 ? 1 : architecture < 120 ? 16 : 8;
}

bool runs_on(const CUkern_st& kernel, const CUctx_st& gpu) {
  if (kernel.is_ptx) return kernel.architecture <= gpu.architecture;
  // Jetsons run only their own cubins, and no other card runs those.
  for (const int jetson : {87, 101}) {
    if ((kernel.architecture == jetson) != (gpu.architecture == jetson)) return false;
  }
  return kernel.architecture / 10 == gpu.architecture / 10 &&
         kernel.architecture <= gpu.architecture;
}

const char* past_limits(const CUlaunchConfig& config, const Grid& grid, const CUkern_st& kernel,
                        const CUctx_st& gpu) {
  const CUkern_st::Attributes& allowed = kernel.attributes[gpu.device];
  if (config.gridDimY * config.gridDimZ * config.blockDimY * config.blockDimZ != 1) {
    return "only one-dimensional launches are emulated";
  }
  if (grid.blocks == 0 || grid.blocks > 0x7fffffffU) return "the grid's size is out of range";
  if (grid.threads == 0 || grid.threads > 1024) return "the block's size is out of range";
  if (grid.shared_bytes > allowed.max_shared_bytes)
    return "more shared memory than the kernel may have";
  if (grid.cluster == 0 ||
      grid.cluster > std::min(allowed.max_cluster, cluster_limit(gpu.architecture))) {
    return "a larger cluster than the kernel may have";
  }
  if (grid.cluster > static_cast<unsigned>(gpu.sm_count)) return "a larger cluster than the GPU";
  if (grid.blocks % grid.cluster != 0) return "the grid is not a whole number of clusters";
  if (grid.dependent && gpu.architecture < 90) return "dependent launch needs sm_90";
  return nullptr;
}

CUresult execute(const Grid& grid) {
  std::string fault = run_grid(grid, state().memory, state().reverse);
  return fault.empty() ? CUDA_SUCCESS : refuse(CUDA_ERROR_LAUNCH_FAILED, std::move(fault));
}

template <class Handle>
CUresult destroy(Handle handle) {
  delete handle;
  return CUDA_SUCCESS;
}

}  // namespace

// As older drivers do, this refuses during a capture unless the thread is in relaxed mode.
CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option* /*jit_options*/,
                           void** /*jit_values*/, unsigned /*jit_count*/,
                           CUlibraryOption* /*options*/, void** /*values*/, unsigned /*count*/) {
  LATHE_ENTER();
  if (capture_forbids()) return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "load in a capture");
  if (std::memcmp(image, ImageHeader::kMagic.data(), ImageHeader::kMagic.size()) != 0) {
    return refuse(CUDA_ERROR_INVALID_IMAGE, "not the emulated compiler's output");
  }
  ImageHeader header;
  std::memcpy(&header, image, sizeof(header));
  const lathe::test::Scratch folder;
  // The loader knows a library by its name, which must therefore never come again.
  const std::string path = folder / (std::to_string(state().calls[__func__]) + ".so");
  lathe::test::write_text(path,
                          {static_cast<const char*>(image) + sizeof(header), header.library_bytes});
  void* code = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (code == nullptr) return refuse(CUDA_ERROR_INVALID_IMAGE, ::dlerror());
  *library = reinterpret_cast<CUlibrary>(new CUkern_st{
      static_cast<const Entry*>(::dlsym(code, kEntryName)), static_cast<int>(header.architecture),
      header.is_ptx != 0, std::vector<CUkern_st::Attributes>(state().gpus.size())});
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  LATHE_ENTER();
  *kernel = reinterpret_cast<CUkernel>(library);
  return std::strcmp((*kernel)->entry->name, name) == 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  LATHE_ENTER_WITH_CONTEXT();
  *function = reinterpret_cast<CUfunction>(kernel);
  return runs_on(*kernel, *current_context()) ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

// The emulator keeps each argument by itself.
CUresult cuFuncGetParamInfo(CUfunction function, std::size_t index, std::size_t* offset,
                            std::size_t* bytes) {
  LATHE_ENTER();
  const Entry& entry = *reinterpret_cast<CUkernel>(function)->entry;
  if (index >= entry.parameter_count) return CUDA_ERROR_INVALID_VALUE;
  *offset = 0;
  *bytes = entry.parameter_bytes[index];
  return CUDA_SUCCESS;
}

// Emulated kernels have no static shared memory.
CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel /*kernel*/,
                              CUdevice /*device*/) {
  LATHE_ENTER();
  *value = 0;
  return attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  LATHE_ENTER();
  CUkern_st::Attributes& allowed = kernel->attributes.at(device);
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
    allowed.max_cluster = value != 0 ? 16 : 8;
  } else if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    return CUDA_ERROR_NOT_SUPPORTED;
  } else if (static_cast<unsigned>(value) > shared_limit(state().gpus[device].architecture)) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "more shared memory than the GPU has");
  } else {
    allowed.max_shared_bytes = value;
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** params,
                          void** /*extra*/) {
  LATHE_ENTER();
  const CUctx_st* gpu = context_of(config->hStream);
  if (gpu == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  const CUkern_st& kernel = *reinterpret_cast<CUkernel>(function);
  if (!runs_on(kernel, *gpu)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  Grid grid{kernel.entry,           {},   gpu->device, config->gridDimX, config->blockDimX, 1,
            config->sharedMemBytes, false};
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      grid.cluster = attribute.value.clusterDim.x;
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      grid.dependent = attribute.value.programmaticStreamSerializationAllowed != 0;
    }
  }
  if (const char* reason = past_limits(*config, grid, kernel, *gpu)) {
    return refuse(CUDA_ERROR_INVALID_VALUE, reason);
  }
  state().last_shared_bytes = grid.shared_bytes;
  if (state().dry) return CUDA_SUCCESS;

  for (lathe::u32 i = 0; i < kernel.entry->parameter_count; ++i) {
    const auto* bytes = static_cast<const char*>(params[i]);
    grid.arguments.emplace_back(bytes, bytes + kernel.entry->parameter_bytes[i]);
  }
  if (is_default(config->hStream) || config->hStream->capture == nullptr) return execute(grid);
  config->hStream->capture->grids.push_back(std::move(grid));
  return CUDA_SUCCESS;
}

// Threads are the only limit here.
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, CUfunction /*function*/,
                                                     int threads, std::size_t /*shared_bytes*/) {
  LATHE_ENTER_WITH_CONTEXT();
  *count = std::min(32, 2048 / threads);
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction /*function*/,
                                      const CUlaunchConfig* config) {
  LATHE_ENTER_WITH_CONTEXT();
  *count = 0;
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      *count = current_context()->sm_count / static_cast<int>(attribute.value.clusterDim.x);
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  LATHE_ENTER_WITH_CONTEXT();
  *stream = new CUstream_st{current_context()};
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  LATHE_ENTER();
  *context = context_of(stream);
  return *context == nullptr ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream /*stream*/) {
  LATHE_ENTER();
  return capture_forbids() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  LATHE_ENTER();
  if (is_default(stream) || stream->capture != nullptr)
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  stream->capture = new CUgraph_st;
  ++state().captures;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  LATHE_ENTER();
  if (is_default(stream) || stream->capture == nullptr) return CUDA_ERROR_ILLEGAL_STATE;
  *graph = std::exchange(stream->capture, nullptr);
  --state().captures;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph,
                                     unsigned long long /*flags*/) {
  LATHE_ENTER();
  *instance = new CUgraphExec_st{*graph};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream /*stream*/) {
  LATHE_ENTER();
  for (const Grid& grid : instance->grids) {
    if (const CUresult result = execute(grid)) return result;
  }
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  LATHE_ENTER_WITH_CONTEXT();
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream /*stream*/) {
  LATHE_ENTER();
  event->time = std::chrono::steady_clock::now();
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
  LATHE_ENTER();
  *milliseconds = std::chrono::duration<float, std::milli>(stop->time - start->time).count();
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec instance) { return destroy(instance); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
