/* A delta-rule layer between its two projections: the convolution with SiLU, the rule with raw
 * gates and the L2 norm, and the gated RMSNorm. Single tokens and drafts take one launch. Prompts
 * take those of the convolution and of prefill, and need a workspace.
 *
 * Token axes, indices and padding are those of delta.h, and both pools share the indices. With no
 * indices, sequence n has slot n. Windows and states get the bits that the separate ops give.
 *
 * x, z and out are all in fp16 or all in bf16. K is a multiple of 8, and V one of 8 up to 256. The
 * weights, the rows of z and out, and the states are contiguous and 16-byte aligned. */
#ifndef LATHE_DELTA_LAYER_H
#define LATHE_DELTA_LAYER_H

#include "lathe/delta.h"
#include "lathe/norm.h"

typedef struct lathe_gated_delta_layer_args {
  size_t struct_size;
  lathe_tensor x;           /* [tokens..., channels]: the heads of q, then of k, then of v */
  lathe_tensor z;           /* [tokens..., heads, V]: the norm's gate */
  lathe_tensor g;           /* [tokens..., heads], or with a last axis of K as in delta.h */
  lathe_tensor beta;        /* [tokens..., heads] */
  lathe_tensor out;         /* output, like z */
  lathe_tensor conv_weight; /* [channels, width] or [channels, 1, width] */
  lathe_tensor conv_bias;   /* optional [channels] */
  lathe_tensor A_log;       /* [heads] */
  lathe_tensor dt_bias;     /* optional [heads] */
  lathe_tensor norm_weight; /* [V] */

  /* [slots, channels, width - 1], with any strides. With more columns and `accepted`, all drafts'
   * windows lie in the sequence's first slot, as in vLLM. */
  lathe_tensor windows;
  lathe_tensor pool;          /* [slots, heads, V, K] */
  lathe_tensor draft_windows; /* optional, with draft_pool: the convolution's */
  lathe_tensor draft_pool;
  lathe_tensor cu_seqlens;
  lathe_tensor indices;
  lathe_tensor write_indices;
  lathe_tensor accepted;
  lathe_tensor has_initial_state;
  int32_t first_valid_slot;

  int32_t double_beta;
  int32_t head_map;  /* a lathe_head_map */
  int32_t gate_mode; /* LATHE_GATE_SILU or LATHE_GATE_SIGMOID; 0 means SiLU */
  int64_t rounding;  /* the norm's lathe_rounding */
  double scale;      /* of the rule's output; 0 means 1 / sqrt(K) */
  double eps;        /* of the norm */
  const char* config;

  /* For a quantised output, as quant.h describes. A token's columns are all its heads. The group
   * must divide V, and there is no format with a scale for each token. */
  lathe_tensor codes;
  lathe_tensor scales;
  lathe_tensor given_scale;
  lathe_tensor max_ceiling;
  double max_floor;
  int32_t quant;
  int32_t quant_group;
  int32_t scale_layout;
  int32_t power_of_two;

  /* For replay, as delta_replay.h describes. Drafts' windows then lie in one slot, by `accepted`,
   * or in draft_windows, to which alone write_indices then refers. */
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
  int64_t batch_invariant;

  double lower_bound; /* if it is not 0, the gates are LATHE_GATES_BOUNDED */

  /* Optional flags [sequences], for prompts among drafts. A prompt stores only its last state and
   * window, to the place of its first draft, or with draft_pool to its slot of the pool. With no
   * drafts and no flags, the batch goes to prefill if it has over four tokens for each sequence, or
   * if one sequence could have over 64. */
  lathe_tensor is_prompt;
  lathe_tensor checkpoint_offsets; /* as in delta.h, for both pools of a prompt */
  lathe_tensor checkpoint_indices;
  void* workspace; /* device memory, 16-byte aligned */
  size_t workspace_bytes;
} lathe_gated_delta_layer_args;

/* The three functions are as those of lathe_gated_delta_decode. With prompts, the second and third
 * cover up to the tokens of the call. */
LATHE_API lathe_status lathe_gated_delta_layer(lathe_context* context,
                                               const lathe_gated_delta_layer_args* args,
                                               lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_layer_prepare(lathe_context* context,
                                                       const lathe_gated_delta_layer_args* args,
                                                       int64_t max_sequences, lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_layer_workspace_size(
    lathe_context* context, const lathe_gated_delta_layer_args* args, int64_t max_sequences,
    lathe_stream stream, size_t* bytes);

#endif
