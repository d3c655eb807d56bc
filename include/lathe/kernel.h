/* Your own CUDA C++ templates, through the same compiler, cache and settings as lathe's kernels.
 * docs/templates.md has an example. */
#ifndef LATHE_KERNEL_H
#define LATHE_KERNEL_H

#include "lathe/core.h"

/* What #include finds under `name`. No file is looked for. */
typedef struct lathe_header {
  const char* name;
  const char* text;
} lathe_header;

/* It is declared ahead of the source, as in `constexpr int NAME = 4096;`. */
typedef struct lathe_constant {
  const char* name; /* an identifier */
  int64_t type;     /* LATHE_INT32, LATHE_INT64, LATHE_BOOL, LATHE_FP32 or LATHE_FP64 */
  int64_t integer;  /* the value of the first three */
  double real;      /* that of the others; not a NaN */
} lathe_constant;

/* Up to 16 MiB of text, 1,024 headers and 256 constants. */
typedef struct lathe_template {
  size_t struct_size;
  const char* source;
  const char* entry; /* the name of an extern "C" __global__ function in it */
  const lathe_header* headers;
  size_t header_count;
  const lathe_constant* constants;
  size_t constant_count;
} lathe_template;

/* Thread-safe, and good for every GPU of the process. It must not be used after its context. */
typedef struct lathe_kernel lathe_kernel;

/* Copies the template, and loads it on the stream's GPU, from the cache or the compiler. With
 * LATHE_ERROR_COMPILE, lathe_last_error holds the compiler's log. */
LATHE_API lathe_status lathe_kernel_create(lathe_context* context, const lathe_template* source,
                                           lathe_stream stream, lathe_kernel** kernel);

/* Its code stays loaded, for captured graphs and running work. NULL is allowed. */
LATHE_API void lathe_kernel_destroy(lathe_kernel* kernel);

/* Gives the number of its parameters, and the bytes of each of the first `capacity`. It needs a
 * driver for CUDA 12.4 or later. The stream only names the device. */
LATHE_API lathe_status lathe_kernel_parameters(lathe_kernel* kernel, lathe_stream stream,
                                               size_t* sizes, size_t capacity, size_t* count);

typedef struct lathe_launch_args {
  size_t struct_size;
  void** arguments;      /* a pointer to each, as for cuLaunchKernel */
  uint32_t grid[3];      /* in blocks. With 0 for x nothing runs; for y and z it means 1 */
  uint32_t block[3];     /* in threads; 0 for y and z means 1 */
  uint32_t cluster;      /* blocks along x; 0 means none */
  uint32_t shared_bytes; /* dynamic */
} lathe_launch_args;

LATHE_API lathe_status lathe_kernel_launch(lathe_kernel* kernel, const lathe_launch_args* args,
                                           lathe_stream stream);

#endif
