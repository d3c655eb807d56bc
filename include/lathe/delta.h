/* The gated delta rule, and the causal convolution before it. docs/delta.md has the formulas.
 *
 * Token axes, written "tokens..." below, are one of:
 *   [sequences]            one token each
 *   [sequences, length]    a batch
 *   [total] or [1, total]  with cu_seqlens: sequence n has the tokens from cu_seqlens[n] up to
 *                          cu_seqlens[n + 1]. Outputs of tokens in no sequence are left alone.
 *
 * States are dense, one for each sequence, or lie in a pool. Both structs have these fields:
 * - initial_state, final_state: each optional; they may be the very same view.
 * - pool: in place of those two, [slots, ...].
 * - indices: with pool, the slot to start from; [sequences] or [sequences, drafts].
 * - write_indices: optional, likewise; the slot to store to, and by default indices. With two axes,
 *   the state after token t goes to [n, t].
 * - accepted: optional [sequences]; start from draft max(accepted[n] - 1, 0).
 * - has_initial_state: optional bool [sequences]; where false, start from zero and read nothing.
 * - first_valid_slot: an index below it, or past the pool, is padding.
 * - draft_pool: optional [slots, drafts, ...], in the dtype of pool, which is then only read. The
 *   state after token t goes to [write_indices[n], t], and write_indices has one axis.
 * - checkpoint_offsets, checkpoint_indices: optional [sequences]. The state after that many tokens
 *   also goes to that slot of pool. An offset of 0, past the length or no multiple of 64 gives
 * none.
 *
 * Indices are int32 or int64, have any strides, and are read on the device only. A sequence with no
 * slot to start from gives zeros and touches no state, unless it starts from zero and has a slot to
 * store to. No sequence may store to a slot that another one of the call uses. */
#ifndef LATHE_DELTA_H
#define LATHE_DELTA_H

#include "lathe/core.h"

typedef enum lathe_gate_form {
  LATHE_GATES_LOG = 0,    /* alpha = exp(g) */
  LATHE_GATES_LINEAR = 1, /* alpha = g */
  /* alpha = exp(-exp(A_log) * softplus(g + dt_bias)), and beta goes through a sigmoid */
  LATHE_GATES_RAW = 2,
  /* As raw, with alpha = exp(lower_bound * sigmoid(exp(A_log) * (g + dt_bias))) for each channel */
  LATHE_GATES_BOUNDED = 3
} lathe_gate_form;

/* Which of `count` heads of q, k or v serves head h of `heads`. */
typedef enum lathe_head_map {
  LATHE_HEADS_GROUPED = 0, /* h / (heads / count) */
  LATHE_HEADS_CYCLIC = 1   /* h % count, as llama.cpp */
} lathe_head_map;

/* `heads` is the larger of the query and the value heads. Dtypes are fp16, bf16 or fp32: one for q
 * and k, one for the states, and one for each other tensor. K and V are contiguous,
 * and so is one state. Any other axis has any stride.
 *
 * A g of [tokens..., heads, K] gives each key channel a decay of its own, as in Kimi Delta
 * Attention. dt_bias is then [heads, K] or [heads * K], and ring_g also ends in an axis of K. */
typedef struct lathe_gated_delta_args {
  size_t struct_size;
  lathe_tensor q;       /* [tokens..., query heads, K] */
  lathe_tensor k;       /* [tokens..., key heads, K] */
  lathe_tensor v;       /* [tokens..., value heads, V] */
  lathe_tensor out;     /* output, [tokens..., heads, V] */
  lathe_tensor g;       /* optional [tokens..., heads]; without it, alpha is 1 */
  lathe_tensor beta;    /* optional [tokens..., heads]; without it, 1 */
  lathe_tensor A_log;   /* [heads], for raw gates */
  lathe_tensor dt_bias; /* optional [heads], for raw gates */

  lathe_tensor cu_seqlens;
  lathe_tensor initial_state; /* [sequences, heads, V, K] */
  lathe_tensor final_state;
  lathe_tensor pool;
  lathe_tensor indices;
  lathe_tensor write_indices;
  lathe_tensor accepted;
  lathe_tensor has_initial_state;
  int32_t first_valid_slot;

  int32_t gate_form;   /* a lathe_gate_form */
  int32_t double_beta; /* nonzero, for raw gates: 2 * sigmoid */
  int32_t l2norm;      /* nonzero: q and k are normalised first */
  int32_t head_map;    /* a lathe_head_map */
  int32_t reserved;    /* zero */
  double scale;        /* of the output; 0 means 1 / sqrt(K) */
  const char* config;  /* NULL, or one of the configs that lathe_explain lists, to force it */

  /* Checkpoints: number j of sequence n is the state after (j + 1) * checkpoint_interval tokens. It
   * has the row checkpoint_cu_starts[n] + j, and is left out if that reaches the next sequence's.
   */
  lathe_tensor checkpoint_cu_starts; /* [sequences + 1] */
  lathe_tensor checkpoints;          /* output, [rows, heads, V, K] */
  lathe_tensor checkpoint_indices;   /* in place of that: [rows], a slot of the pool for each */
  int32_t checkpoint_interval;       /* a multiple of 64, or 0 for none */

  /* Decode needs no workspace, and without replay it is batch-invariant anyway. */
  int32_t batch_invariant; /* nonzero: a sequence's bits do not depend on the others */
  void* workspace;         /* device memory, 16-byte aligned */
  size_t workspace_bytes;

  lathe_tensor draft_pool;         /* not for prefill */
  lathe_tensor checkpoint_offsets; /* in place of checkpoint_interval and checkpoint_cu_starts */

  /* For replay in decode, as delta_replay.h describes. */
  lathe_tensor ring_k;
  lathe_tensor ring_u;
  lathe_tensor ring_g;
  lathe_tensor ring_k_low;
  lathe_tensor ring_u_low;
  lathe_tensor ring_indices;
  lathe_tensor cursors;
  lathe_tensor ring_starts;
  int32_t cursors_by_slot;
  int32_t summed_gates;
  lathe_tensor force_flush;
  int32_t ring_length;
  int32_t ring_drafts;

  double lower_bound; /* below 0, for bounded gates */
} lathe_gated_delta_args;

/* A state is the window of the last width - 1 inputs, the oldest first, with any three strides.
 * With `accepted` and indices of one axis, a slot holds more columns, as in vLLM: the window after
 * token t is stored from column t on, and the one from column accepted[n] - 1 on is read. A
 * draft_pool of three axes has such slots too. */
typedef struct lathe_causal_conv1d_args {
  size_t struct_size;
  lathe_tensor x;      /* [tokens..., channels] */
  lathe_tensor out;    /* output, like x; with one token a sequence, it may be the very same view */
  lathe_tensor weight; /* contiguous [channels, width] or [channels, 1, width]; width is 2 to 8 */
  lathe_tensor bias;   /* optional contiguous [channels] */

  lathe_tensor cu_seqlens;
  lathe_tensor initial_state; /* [sequences, channels, width - 1] */
  lathe_tensor final_state;
  lathe_tensor pool;
  lathe_tensor indices;
  lathe_tensor write_indices;
  lathe_tensor accepted;
  lathe_tensor has_initial_state;
  int32_t first_valid_slot;

  int32_t silu; /* nonzero: apply SiLU */
  const char* config;

  lathe_tensor draft_pool;
  lathe_tensor checkpoint_offsets;
  lathe_tensor checkpoint_indices;
} lathe_causal_conv1d_args;

/* Each op has three functions, as in norm.h. The second and third need no data, and cover 1 to
 * max_sequences sequences of any lengths, or those of the call if max_sequences is 0. */

LATHE_API lathe_status lathe_gated_delta_decode(lathe_context* context,
                                                const lathe_gated_delta_args* args,
                                                lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_decode_prepare(lathe_context* context,
                                                        const lathe_gated_delta_args* args,
                                                        int64_t max_sequences, lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_decode_workspace_size(lathe_context* context,
                                                               const lathe_gated_delta_args* args,
                                                               int64_t max_sequences,
                                                               lathe_stream stream, size_t* bytes);

/* The same rule, in chunks on tensor cores. It has no drafts, and its token axes are a batch or
 * come with cu_seqlens. Its second and third function cover 1 to max_tokens tokens, in up to as
 * many sequences as the call describes. */
LATHE_API lathe_status lathe_gated_delta_prefill(lathe_context* context,
                                                 const lathe_gated_delta_args* args,
                                                 lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_prefill_prepare(lathe_context* context,
                                                         const lathe_gated_delta_args* args,
                                                         int64_t max_tokens, lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_prefill_workspace_size(lathe_context* context,
                                                                const lathe_gated_delta_args* args,
                                                                int64_t max_tokens,
                                                                lathe_stream stream, size_t* bytes);

LATHE_API lathe_status lathe_causal_conv1d(lathe_context* context,
                                           const lathe_causal_conv1d_args* args,
                                           lathe_stream stream);
LATHE_API lathe_status lathe_causal_conv1d_prepare(lathe_context* context,
                                                   const lathe_causal_conv1d_args* args,
                                                   int64_t max_sequences, lathe_stream stream);
LATHE_API lathe_status lathe_causal_conv1d_workspace_size(lathe_context* context,
                                                          const lathe_causal_conv1d_args* args,
                                                          int64_t max_sequences,
                                                          lathe_stream stream, size_t* bytes);

#endif
