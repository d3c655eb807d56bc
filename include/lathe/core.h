/* Errors, tensors and the context: what every op shares.
 *
 * - Every struct begins with its size. Zero it, then set struct_size to sizeof the struct. Later
 *   releases add fields at the end only, and zero there means the behaviour before.
 * - The caller owns every buffer, the workspace and the stream. A launch neither allocates nor
 *   reads device memory from the host, and does not synchronise, so a CUDA graph can capture it.
 * - A call that fails on its arguments launches nothing.
 * - The same call on the same card gives the same bits. */
#ifndef LATHE_CORE_H
#define LATHE_CORE_H

#include <stddef.h>
#include <stdint.h>

#define LATHE_VERSION_MAJOR 0
#define LATHE_VERSION_MINOR 1
#define LATHE_VERSION_PATCH 0

#ifdef __cplusplus
#define LATHE_API extern "C" __attribute__((visibility("default")))
#else
#define LATHE_API __attribute__((visibility("default")))
#endif

/* The loaded library's version, as "major.minor.patch". */
LATHE_API const char* lathe_version(void);

/* ---- Errors */

typedef enum lathe_status {
  LATHE_OK = 0,
  LATHE_ERROR_INVALID_ARGUMENT = 1,
  LATHE_ERROR_NO_DRIVER = 2,   /* no CUDA driver, or no GPU */
  LATHE_ERROR_NO_COMPILER = 3, /* a kernel must be compiled, and there is no usable NVRTC */
  LATHE_ERROR_NOT_CACHED = 4,  /* a kernel must be compiled, and the JIT is off */
  LATHE_ERROR_COMPILE = 5,
  LATHE_ERROR_CUDA = 6,        /* a driver call failed */
  LATHE_ERROR_UNSUPPORTED = 7, /* lathe has no kernels for this GPU */
  LATHE_ERROR_OUT_OF_MEMORY = 8,
  LATHE_ERROR_INTERNAL = 9,
  LATHE_ERROR_FILE = 10 /* a tool could not list or remove a file; ops never fail so */
} lathe_status;

LATHE_API const char* lathe_status_name(lathe_status status);

/* Why this thread's last failed call failed. Valid until its next failure. Never NULL. */
LATHE_API const char* lathe_last_error(void);

/* ---- Tensors */

typedef enum lathe_dtype {
  LATHE_DTYPE_NONE = 0,
  LATHE_FP16 = 1,
  LATHE_BF16 = 2,
  LATHE_FP32 = 3,
  LATHE_FP64 = 4,
  LATHE_INT32 = 5,
  LATHE_INT64 = 6,
  LATHE_BOOL = 7,  /* one byte, true unless it is zero */
  LATHE_UINT8 = 8, /* also any bytes with no dtype here; it may stand for LATHE_BOOL */
  LATHE_INT8 = 9,
  LATHE_FP8_E4M3 = 10 /* the kind with no infinities */
} lathe_dtype;

#define LATHE_MAX_RANK 8

/* A view of device memory. All zero means absent. */
typedef struct lathe_tensor {
  void* data;
  int32_t dtype; /* a lathe_dtype */
  int32_t rank;
  int64_t shape[LATHE_MAX_RANK];
  int64_t strides[LATHE_MAX_RANK]; /* in elements, not negative */
} lathe_tensor;

/* The library also exports these helpers, for languages that cannot call an inline function. */
#ifndef LATHE_VIEW
#define LATHE_VIEW static inline
#endif

/* A dense row-major view. */
LATHE_VIEW lathe_tensor lathe_contiguous(const void* data, lathe_dtype dtype, int32_t rank,
                                         const int64_t* shape) {
  lathe_tensor tensor = {(void*)data, (int32_t)dtype, rank, {0}, {0}};
  uint64_t stride = 1;
  for (int32_t axis = rank <= LATHE_MAX_RANK ? rank : 0; axis-- > 0;) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = (int64_t)stride;
    stride *= (uint64_t)shape[axis];
  }
  return tensor;
}

LATHE_VIEW lathe_tensor lathe_vector(const void* data, lathe_dtype dtype, int64_t length) {
  return lathe_contiguous(data, dtype, 1, &length);
}

LATHE_VIEW lathe_tensor lathe_matrix(const void* data, lathe_dtype dtype, int64_t rows,
                                     int64_t columns) {
  const int64_t shape[2] = {rows, columns};
  return lathe_contiguous(data, dtype, 2, shape);
}

/* `count` columns of the last axis, from `first` on: one part of a packed row. */
LATHE_VIEW lathe_tensor lathe_columns(lathe_tensor rows, int64_t first, int64_t count) {
  const int wide = rows.dtype == LATHE_FP64 || rows.dtype == LATHE_INT64;
  const int half = rows.dtype == LATHE_FP16 || rows.dtype == LATHE_BF16;
  const int64_t bytes = wide ? 8 : half ? 2 : rows.dtype >= LATHE_BOOL ? 1 : 4;
  if (rows.rank < 1 || rows.rank > LATHE_MAX_RANK || first < 0 || count < 0 ||
      count > rows.shape[rows.rank - 1] - first) {
    rows.rank = -1; /* which every op refuses */
    return rows;
  }
  if (rows.data) rows.data = (char*)rows.data + first * rows.strides[rows.rank - 1] * bytes;
  rows.shape[rows.rank - 1] = count;
  return rows;
}

/* Splits the last axis into [heads, the rest]. */
LATHE_VIEW lathe_tensor lathe_split_heads(lathe_tensor rows, int64_t heads) {
  const int32_t last = rows.rank - 1;
  if (last < 0 || last >= LATHE_MAX_RANK - 1 || heads < 1 || rows.shape[last] % heads != 0) {
    rows.rank = -1;
    return rows;
  }
  rows.shape[last + 1] = rows.shape[last] / heads;
  rows.strides[last + 1] = rows.strides[last];
  rows.shape[last] = heads;
  rows.strides[last] *= rows.shape[last + 1];
  ++rows.rank;
  return rows;
}

/* ---- Streams and devices */

/* A CUstream or cudaStream_t. An op runs on its stream's device. The default streams belong to the
 * thread's current CUDA context. A thread that has none uses the device that holds the op's input,
 * or else the only device. */
typedef struct CUstream_st* lathe_stream;

/* Makes this thread's default streams mean the device with this ordinal, for lathe's calls alone:
 * the current context if it is on that device, and else the primary one. -1 goes back to the
 * current context. Returns the setting before. */
LATHE_API int32_t lathe_use_device(int32_t ordinal);

/* Blocks until the stream's work is done, for callers with no CUDA library of their own. */
LATHE_API lathe_status lathe_wait_for_stream(lathe_stream stream);

/* ---- The context */

/* Settings, loaded kernels and counters. Thread-safe, and good for every GPU of the process. */
typedef struct lathe_context lathe_context;

typedef enum lathe_jit {
  LATHE_JIT_DEFAULT = 0, /* as the variable LATHE_JIT says, else on */
  LATHE_JIT_ON = 1,
  LATHE_JIT_OFF =
      2 /* ops and prepare fail on a kernel that is not cached; warm-up still compiles */
} lathe_jit;

typedef enum lathe_log_level {
  LATHE_LOG_DEFAULT = 0, /* as the variable LATHE_LOG says, else warning */
  LATHE_LOG_OFF = 1,
  LATHE_LOG_ERROR = 2,   /* failed compiles */
  LATHE_LOG_WARNING = 3, /* cache errors */
  LATHE_LOG_INFO = 4,    /* compiles */
  LATHE_LOG_DEBUG = 5    /* loads from disk */
} lathe_log_level;

/* Called from any thread, one call at a time. It must not call lathe. */
typedef void (*lathe_log_callback)(void* user, lathe_log_level level, const char* message);

typedef struct lathe_context_options {
  size_t struct_size;
  /* NULL: LATHE_CACHE_DIR, else $XDG_CACHE_HOME/lathe, else ~/.cache/lathe. "": no disk cache. */
  const char* cache_dir;
  int32_t jit;            /* a lathe_jit */
  int32_t log_level;      /* a lathe_log_level */
  lathe_log_callback log; /* NULL: standard error */
  void* log_user;
  /* Such as "500M", or "none". NULL: LATHE_CACHE_MAX_SIZE, else 1G for the default folder and none
   * for a folder that is named. Past it, an op that compiles removes the least recently used. */
  const char* cache_max_size;
  /* For each of these three, NULL means its variable, and "" means none. */
  const char* cache_layers; /* LATHE_CACHE_LAYERS: folders that are only read, between colons */
  const char* record;       /* LATHE_RECORD: a manifest that gains each problem that is run */
  const char* tuning;       /* LATHE_TUNING: a file from lathe_tune */
} lathe_context_options;

/* `options` may be NULL. Touches neither the driver nor NVRTC, and reads only the tuning file. */
LATHE_API lathe_status lathe_context_create(const lathe_context_options* options,
                                            lathe_context** context);

/* Kernels stay loaded, so captured graphs and running work outlive the context. NULL is allowed. */
LATHE_API void lathe_context_destroy(lathe_context* context);

typedef struct lathe_counters {
  size_t struct_size;
  uint64_t memory_hits;  /* kernels that were already loaded */
  uint64_t disk_hits;    /* kernels read from the cache */
  uint64_t compiles;     /* kernels compiled */
  uint64_t cache_errors; /* damaged entries and failed file calls; each counted as a miss */
} lathe_counters;

LATHE_API lathe_status lathe_get_counters(const lathe_context* context, lathe_counters* counters);

/* Adds a file to try for NVRTC, before the system's. LATHE_NVRTC_LIBRARY overrides all of them.
 * It holds for the whole process. */
LATHE_API lathe_status lathe_add_nvrtc_path(const char* path);

#endif
