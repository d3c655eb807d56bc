/* What the `lathe` command does, as functions. They take and give JSON text; docs/cli.md has the
 * formats. Reports may gain keys. Free a report with lathe_free. On failure it is set to NULL.
 *
 * A problem is one manifest entry with single values, plus its run-time sizes:
 *   {"op": "rms_norm", "hidden": 4096, "dtype": "bf16", "rows": 512} */
#ifndef LATHE_TOOLS_H
#define LATHE_TOOLS_H

#include "lathe/core.h"

LATHE_API void lathe_free(char* report);

/* Every op, with the keys that its manifest entries and problems take, and its struct's members. */
LATHE_API lathe_status lathe_list_ops(char** report);

typedef struct lathe_manifest {
  const char* path; /* the file to read, or a name for messages if there is text */
  const char* text; /* NULL, or the manifest itself */
} lathe_manifest;

/* Called from any thread, one call at a time, after each kernel. Nonzero stops the warm-up. */
typedef int32_t (*lathe_progress_callback)(void* user, int64_t done, int64_t total,
                                           const char* kernel);

typedef struct lathe_warmup_args {
  size_t struct_size;
  const lathe_manifest* manifests;
  size_t manifest_count;
  const char* const* targets; /* such as "sm_90"; with none, those of the GPUs present */
  size_t target_count;
  int64_t jobs; /* parallel compiles; 0 means one for each core */
  lathe_progress_callback progress;
  void* progress_user;
  int64_t check; /* nonzero: compile nothing, and count what is not cached as "missing" */
} lathe_warmup_args;

/* Compiles into the disk cache every kernel that the manifests need at any token count, with
 * those of the context's tuning file. With targets given, it does not touch the driver. Kernels
 * that could not be compiled or stored do not fail the call: look at the report's "failed". */
LATHE_API lathe_status lathe_warmup(lathe_context* context, const lathe_warmup_args* args,
                                    char** report);

typedef struct lathe_prepare_args {
  size_t struct_size;
  const lathe_manifest* manifests;
  size_t manifest_count;
  int64_t device; /* the GPU's ordinal */
  int64_t jobs;   /* parallel compiles; 0 means one for each core */
  lathe_progress_callback progress;
  void* progress_user;
} lathe_prepare_args;

/* Loads on a GPU every kernel that the manifests need at any token count, from the cache or the
 * compiler. No later call then loads one, which would wait for whatever the GPU is running. */
LATHE_API lathe_status lathe_prepare(lathe_context* context, const lathe_prepare_args* args,
                                     char** report);

typedef struct lathe_model_args {
  size_t struct_size;
  lathe_manifest config;    /* a Hugging Face config.json; a path may also be its folder */
  const char* dtype;        /* such as "bf16"; NULL: the one that transformers would load */
  const char* state_dtype;  /* of the delta rule; NULL: fp32, and the config's */
  int32_t tensor_parallel;  /* 0 means 1 */
  int32_t beams;            /* 0: no beam search */
  int64_t training;         /* nonzero: the norms' gradients too */
  lathe_manifest rules;     /* optional: your own, which come before those that ship */
  const char* engine;       /* "vllm" or "sglang": just what its plug-in calls; NULL: any caller */
  const char* record_dtype; /* of the rings, for replay; NULL: no replay */
} lathe_model_args;

/* The manifest of everything that the model needs. Its "comment" says so if that was inferred. */
LATHE_API lathe_status lathe_model_manifest(const lathe_model_args* args, char** manifest);

typedef struct lathe_explain_args {
  size_t struct_size;
  const char* problem;
  const char* target; /* NULL: that of the first GPU */
  const char* config; /* NULL: the planner's choice */
  int32_t source;     /* nonzero: include the generated source and its headers */
  int32_t plan_only;  /* nonzero: do not compile, and leave out registers and spills */
} lathe_explain_args;

/* The problem's plan, its kernels' resources, and every config that may be forced. A config's text
 * is good for the release that listed it. */
LATHE_API lathe_status lathe_explain(lathe_context* context, const lathe_explain_args* args,
                                     char** report);

typedef struct lathe_bench_args {
  size_t struct_size;
  const char* problem;
  const char* config; /* NULL: the planner's choice; or several, between semicolons */
  int32_t sweep;      /* nonzero: also time every legal config */
  int32_t device;     /* the GPU's ordinal */
} lathe_bench_args;

/* Checks the problem against float64, and times it beside its floor. Unlike an op, this allocates
 * device memory and synchronises. A wrong result does not fail the call: look at "correct". */
LATHE_API lathe_status lathe_bench(lathe_context* context, const lathe_bench_args* args,
                                   char** report);

typedef struct lathe_tune_args {
  size_t struct_size;
  const lathe_manifest* manifests;
  size_t manifest_count;
  /* Counts of rows, tokens or sequences; with none, 1, 2, 4 and so on to 8192. */
  const int64_t* sizes;
  size_t size_count;
  int64_t device;                   /* the GPU's ordinal */
  lathe_progress_callback progress; /* after each problem */
  void* progress_user;
  /* NULL, or a file to put the report in. It stays as it was if the run fails or is stopped. */
  const char* output;
} lathe_tune_args;

/* Benchmarks every legal config of the manifests' ops. The report is a tuning file. */
LATHE_API lathe_status lathe_tune(lathe_context* context, const lathe_tune_args* args,
                                  char** report);

typedef enum lathe_cache_action {
  LATHE_CACHE_STATS = 0, /* checks every entry, and lists those that are damaged */
  LATHE_CACHE_LIST = 1,  /* lists the others too */
  LATHE_CACHE_PRUNE = 2, /* first removes what is damaged, abandoned or past the size limit */
  LATHE_CACHE_CLEAR = 3  /* first removes every entry */
} lathe_cache_action;

typedef struct lathe_cache_args {
  size_t struct_size;
  int64_t action; /* a lathe_cache_action */
} lathe_cache_args;

/* Reports on the disk cache. It touches no file that is not lathe's, and is safe beside processes
 * that use the cache. Damaged entries do not fail the call: look at the report's "damaged". */
LATHE_API lathe_status lathe_cache(lathe_context* context, const lathe_cache_args* args,
                                   char** report);

/* The driver, NVRTC, GPUs and cache that were found, and how to mend what is missing. */
LATHE_API lathe_status lathe_doctor(lathe_context* context, char** report);

#endif
