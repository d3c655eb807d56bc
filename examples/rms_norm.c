/* RMSNorm through the C API, checked against double precision: once directly, and once from a CUDA
 * graph. Exits with 77 where there is no GPU. */
#include <cuda.h>
#include <dlfcn.h>
#include <lathe/lathe.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 32, HIDDEN = 4096, COUNT = ROWS * HIDDEN, EXIT_NO_GPU = 77 };
static const double eps = 1e-6;
static float x[COUNT], weight[HIDDEN], y[COUNT];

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

static void* upload(const float* values, size_t count) {
  void* memory = NULL;
  CUDA(cuMemAlloc, (CUdeviceptr*)&memory, count * sizeof(float));
  CUDA(cuMemcpyHtoD, (CUdeviceptr)memory, values, count * sizeof(float));
  return memory;
}

/* Reads y back, and fills it with NaN for the next run. */
static int is_correct(const char* how, void* device_y, CUstream stream) {
  CUDA(cuStreamSynchronize, stream);
  CUDA(cuMemcpyDtoH, y, (CUdeviceptr)device_y, sizeof(y));
  CUDA(cuMemsetD8, (CUdeviceptr)device_y, 0xff, sizeof(y));
  int wrong = 0;
  for (int row = 0; row < COUNT; row += HIDDEN) {
    double squares = 0;
    for (int i = 0; i < HIDDEN; ++i) squares += (double)x[row + i] * x[row + i];
    for (int i = 0; i < HIDDEN; ++i) {
      const double expected = x[row + i] / sqrt(squares / HIDDEN + eps) * weight[i];
      wrong += !(fabs(y[row + i] - expected) <= 1e-6 * fabs(expected));
    }
  }
  printf("%s: %d of %d values agree with double precision\n", how, COUNT - wrong, COUNT);
  return wrong == 0;
}

int main(void) {
  lathe_context* context = NULL;
  check(lathe_context_create(NULL, &context));
  lathe_use_device(0);

  /* Shapes are enough to compile and load, here for every batch of up to 4096 rows. */
  lathe_norm_args args = {.struct_size = sizeof(args), .eps = eps};
  args.x = args.out = lathe_matrix(NULL, LATHE_FP32, ROWS, HIDDEN);
  args.weight = lathe_vector(NULL, LATHE_FP32, HIDDEN);
  check(lathe_rms_norm_prepare(context, &args, 4096, NULL));

  const char* library = getenv("LATHE_CUDA_LIBRARY");
  driver = dlopen(library && *library ? library : "libcuda.so.1", RTLD_NOW);
  CUcontext cuda = NULL;
  CUstream stream = NULL;
  CUDA(cuDevicePrimaryCtxRetain, &cuda, 0);
  CUDA(cuCtxPushCurrent, cuda);
  CUDA(cuStreamCreate, &stream, CU_STREAM_DEFAULT);
  for (int i = 0; i < COUNT; ++i) x[i] = 4 * (float)rand() / (float)RAND_MAX - 2;
  for (int i = 0; i < HIDDEN; ++i) weight[i] = 0.5F + (float)rand() / (float)RAND_MAX;
  args.x.data = upload(x, COUNT);
  args.out.data = upload(y, COUNT);
  args.weight.data = upload(weight, HIDDEN);

  check(lathe_rms_norm(context, &args, stream));
  int correct = is_correct("launch", args.out.data, stream);

  CUgraph graph = NULL;
  CUgraphExec replay = NULL;
  CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  check(lathe_rms_norm(context, &args, stream));
  CUDA(cuStreamEndCapture, stream, &graph);
  CUDA(cuGraphInstantiateWithFlags, &replay, graph, 0);
  CUDA(cuGraphLaunch, replay, stream);
  correct &= is_correct("graph", args.out.data, stream);

  lathe_counters counters = {.struct_size = sizeof(counters)};
  check(lathe_get_counters(context, &counters));
  printf("kernels: %d from disk, %d compiled\n", (int)counters.disk_hits, (int)counters.compiles);
  lathe_context_destroy(context);
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
}
