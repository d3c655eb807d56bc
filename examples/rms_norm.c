/* RMSNorm through the C API, checked against double precision: once directly, and once from a CUDA
 * graph. Exits with 77 where there is no GPU. */
#include <math.h>

#include "support.h"

enum { ROWS = 32, HIDDEN = 4096, COUNT = ROWS * HIDDEN };
static const double eps = 1e-6;
static float x[COUNT], weight[HIDDEN], y[COUNT];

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

  CUstream stream = open_stream();
  for (int i = 0; i < COUNT; ++i) x[i] = 4 * (float)rand() / (float)RAND_MAX - 2;
  for (int i = 0; i < HIDDEN; ++i) weight[i] = 0.5F + (float)rand() / (float)RAND_MAX;
  args.x.data = upload(x, sizeof(x));
  args.out.data = upload(y, sizeof(y));
  args.weight.data = upload(weight, sizeof(weight));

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

  print_counters(context);
  lathe_context_destroy(context);
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
}
