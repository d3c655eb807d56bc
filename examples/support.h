/* What the examples share: error checks, and a CUDA context with a stream. */
#ifndef LATHE_EXAMPLES_SUPPORT_H
#define LATHE_EXAMPLES_SUPPORT_H

#include <cuda.h>
#include <dlfcn.h>
#include <lathe/lathe.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_NO_GPU = 77 };

/* An application links to CUDA as usual. This one looks the driver up instead, so that it also
 * builds and starts on a machine without one. */
static void* driver;
#define QUOTE(name) #name
#define CUDA(name, ...)                                       \
  do {                                                        \
    __typeof__(&(name)) function;                             \
    *(void**)&function = dlsym(driver, QUOTE(name));          \
    if (!function || function(__VA_ARGS__) != CUDA_SUCCESS) { \
      fprintf(stderr, "%s failed\n", #name);                  \
      exit(EXIT_FAILURE);                                     \
    }                                                         \
  } while (0)

static void check(lathe_status status) {
  if (status == LATHE_OK) return;
  fprintf(stderr, "%s\n", lathe_last_error());
  exit(status == LATHE_ERROR_NO_DRIVER ? EXIT_NO_GPU : EXIT_FAILURE);
}

/* After a call to lathe, which says what is wrong if there is no driver. */
static CUstream open_stream(void) {
  const char* library = getenv("LATHE_CUDA_LIBRARY");
  driver = dlopen(library && *library ? library : "libcuda.so.1", RTLD_NOW);
  CUcontext cuda = NULL;
  CUstream stream = NULL;
  CUDA(cuDevicePrimaryCtxRetain, &cuda, 0);
  CUDA(cuCtxPushCurrent, cuda);
  CUDA(cuStreamCreate, &stream, CU_STREAM_DEFAULT);
  return stream;
}

static void* upload(const void* values, size_t bytes) {
  void* memory = NULL;
  CUDA(cuMemAlloc, (CUdeviceptr*)&memory, bytes);
  if (values) CUDA(cuMemcpyHtoD, (CUdeviceptr)memory, values, bytes);
  return memory;
}

static void print_counters(const lathe_context* context) {
  lathe_counters counters = {.struct_size = sizeof(counters)};
  check(lathe_get_counters(context, &counters));
  printf("kernels: %d from disk, %d compiled\n", (int)counters.disk_hits, (int)counters.compiles);
}

#endif
