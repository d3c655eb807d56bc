/* Beam search with no host round trip, and its first stage on its own. docs/beam.md has the rules.
 *
 * Logits are fp16, bf16 or fp32, in contiguous rows of any alignment. Indices are int32 or int64,
 * flags are bool, and other numbers are fp32. A stride of 0 repeats an input. */
#ifndef LATHE_BEAM_H
#define LATHE_BEAM_H

#include "lathe/core.h"

typedef enum lathe_bias_place {
  LATHE_BIAS_BEFORE_SOFTMAX = 0, /* as in TensorRT-LLM */
  LATHE_BIAS_AFTER_SOFTMAX = 1   /* as transformers' logits processors */
} lathe_bias_place;

typedef enum lathe_early_stopping {
  LATHE_EARLY_STOPPING_FALSE = 0,
  LATHE_EARLY_STOPPING_TRUE = 1,
  LATHE_EARLY_STOPPING_NEVER = 2
} lathe_early_stopping;

typedef struct lathe_log_softmax_topk_args {
  size_t struct_size;
  lathe_tensor logits;      /* [rows..., vocabulary]; one stride must step through the rows */
  lathe_tensor bias;        /* optional, [vocabulary] or like logits */
  lathe_tensor log_probs;   /* output, [rows..., k], the best first; k is 1 to 1024 */
  lathe_tensor tokens;      /* output, likewise; -1 where a row has too few */
  lathe_tensor log_sum_exp; /* optional output, [rows...] */
  int32_t bias_place;       /* a lathe_bias_place */
  int32_t reserved;         /* zero */
  const char* config;       /* NULL, or one of the configs that lathe_explain lists, to force it */
  void* workspace;          /* device memory, 16-byte aligned */
  size_t workspace_bytes;
  int64_t k;               /* 0, or the last size of the outputs; lathe_op_output needs it */
  int64_t batch_invariant; /* nonzero: a row's bits do not depend on the other rows */
} lathe_log_softmax_topk_args;

/* The state is an int32 tensor [slots, bytes / 4], with rows at multiples of 16 bytes. What it
 * holds is for this release alone. `beams` is 1 to 1024, and `max_length` 1 to 2^20 new tokens. */
LATHE_API lathe_status lathe_beam_slot_size(int32_t beams, int32_t max_length, size_t* bytes);

/* The next three structs begin alike. Request i has slot slots[i], or slot i without `slots`. One
 * whose slot is out of range or has not been reset counts as done, with no hypotheses. */

typedef struct lathe_beam_reset_args {
  size_t struct_size;
  lathe_tensor state;
  lathe_tensor slots; /* optional [requests]; without it, every slot is reset */
  int32_t beams;
  int32_t max_length;

  /* Each is optional. */
  lathe_tensor end_ids;        /* [requests, up to 16]; negative ones are passed over */
  lathe_tensor max_new_tokens; /* [requests]; by default and at most max_length */
  lathe_tensor length_penalty; /* [requests]; by default 1 */
  lathe_tensor early_stopping; /* [requests] of lathe_early_stopping */
  lathe_tensor diversity_rate; /* [requests] */
  lathe_tensor prompt_lengths; /* [requests]: the first new token's column of `indirection` */
  int32_t without_pool;        /* nonzero: finished beams stay among the beams */
  int32_t reserved;            /* zero */
  const char* config;          /* NULL */
  /* beam_step's table. The slots' rows are set to beam 0, which then has all of the prompt. */
  lathe_tensor indirection;
} lathe_beam_reset_args;

typedef struct lathe_beam_step_args {
  size_t struct_size;
  lathe_tensor state;
  lathe_tensor slots; /* optional [requests], all different */
  int32_t beams;
  int32_t max_length;

  lathe_tensor logits; /* [requests, beams, vocabulary], or one row for each request's first step */
  lathe_tensor bias;   /* optional, [vocabulary] or like logits */
  lathe_tensor stop;   /* optional flags [requests]: this step is the request's last */

  /* Outputs, each optional. A dead beam has the token 0, is its own parent, and has -inf twice. */
  lathe_tensor tokens;        /* [requests, beams] */
  lathe_tensor parents;       /* [requests, beams] */
  lathe_tensor log_probs;     /* [requests, beams], of the tokens */
  lathe_tensor cum_log_probs; /* [requests, beams] */
  lathe_tensor done;          /* flags [requests] */
  /* int32 [slots, beams, positions], updated in place: which beam's KV cache has each position. */
  lathe_tensor indirection;

  int32_t bias_place; /* a lathe_bias_place */
  int32_t reserved;   /* zero */
  const char* config;
  void* workspace;
  size_t workspace_bytes;
} lathe_beam_step_args;

typedef struct lathe_beam_finalize_args {
  size_t struct_size;
  lathe_tensor state; /* only read */
  lathe_tensor slots;
  int32_t beams;
  int32_t max_length;

  /* Outputs, the best first. All but `tokens` are optional. */
  lathe_tensor tokens;        /* [requests, results, positions], with at most `beams` results */
  lathe_tensor log_probs;     /* likewise; 0 past the end */
  lathe_tensor lengths;       /* [requests, results], with the end id; may exceed `positions` */
  lathe_tensor scores;        /* [requests, results] */
  lathe_tensor cum_log_probs; /* [requests, results] */
  lathe_tensor counts;        /* [requests]: how many are real; the others are empty, with -inf */
  int32_t pad_id;             /* fills `tokens` past the end */
  int32_t reserved;           /* zero */
  const char* config;         /* NULL */
  int64_t results;            /* 0, or that size of the outputs; lathe_op_output takes 0 for 1 */
} lathe_beam_finalize_args;

/* Each op has three functions, as in norm.h. The second and third need no data, and cover up to
 * that many rows or requests, or those of the call if it is 0. */

LATHE_API lathe_status lathe_log_softmax_topk(lathe_context* context,
                                              const lathe_log_softmax_topk_args* args,
                                              lathe_stream stream);
LATHE_API lathe_status lathe_log_softmax_topk_prepare(lathe_context* context,
                                                      const lathe_log_softmax_topk_args* args,
                                                      int64_t max_rows, lathe_stream stream);
LATHE_API lathe_status lathe_log_softmax_topk_workspace_size(
    lathe_context* context, const lathe_log_softmax_topk_args* args, int64_t max_rows,
    lathe_stream stream, size_t* bytes);

/* Starts a search in each request's slot. It and beam_finalize need no workspace. */
LATHE_API lathe_status lathe_beam_reset(lathe_context* context, const lathe_beam_reset_args* args,
                                        lathe_stream stream);
LATHE_API lathe_status lathe_beam_reset_prepare(lathe_context* context,
                                                const lathe_beam_reset_args* args,
                                                int64_t max_requests, lathe_stream stream);
LATHE_API lathe_status lathe_beam_reset_workspace_size(lathe_context* context,
                                                       const lathe_beam_reset_args* args,
                                                       int64_t max_requests, lathe_stream stream,
                                                       size_t* bytes);

LATHE_API lathe_status lathe_beam_step(lathe_context* context, const lathe_beam_step_args* args,
                                       lathe_stream stream);
LATHE_API lathe_status lathe_beam_step_prepare(lathe_context* context,
                                               const lathe_beam_step_args* args,
                                               int64_t max_requests, lathe_stream stream);
LATHE_API lathe_status lathe_beam_step_workspace_size(lathe_context* context,
                                                      const lathe_beam_step_args* args,
                                                      int64_t max_requests, lathe_stream stream,
                                                      size_t* bytes);

/* Gives the hypotheses so far. The search can go on afterwards. */
LATHE_API lathe_status lathe_beam_finalize(lathe_context* context,
                                           const lathe_beam_finalize_args* args,
                                           lathe_stream stream);
LATHE_API lathe_status lathe_beam_finalize_prepare(lathe_context* context,
                                                   const lathe_beam_finalize_args* args,
                                                   int64_t max_requests, lathe_stream stream);
LATHE_API lathe_status lathe_beam_finalize_workspace_size(lathe_context* context,
                                                          const lathe_beam_finalize_args* args,
                                                          int64_t max_requests, lathe_stream stream,
                                                          size_t* bytes);

#endif
