/* The gradients of lathe_gated_delta_prefill, with dense states. Token axes, shapes and options are
 * those of delta.h. It needs nothing of the forward call but its inputs.
 *
 * Each gradient has the shape and the dtype of its input, and is overwritten. Tokens in no sequence
 * get zeros. Sums have a fixed order, so a call repeats its bits on one kind of card. q and v each
 * have either the heads of k, or as many as the outputs. */
#ifndef LATHE_DELTA_BACKWARD_H
#define LATHE_DELTA_BACKWARD_H

#include "lathe/delta.h"

typedef struct lathe_gated_delta_backward_args {
  size_t struct_size;
  lathe_tensor q; /* these nine are as in the forward call */
  lathe_tensor k;
  lathe_tensor v;
  lathe_tensor g;
  lathe_tensor beta;
  lathe_tensor A_log;
  lathe_tensor dt_bias;
  lathe_tensor cu_seqlens;
  lathe_tensor initial_state;
  lathe_tensor dout;         /* [tokens..., heads, V] */
  lathe_tensor dfinal_state; /* optional; all states have one dtype */

  lathe_tensor dq;
  lathe_tensor dk;
  lathe_tensor dv;
  lathe_tensor dg; /* this and the next four are optional */
  lathe_tensor dbeta;
  lathe_tensor dA_log; /* these two are contiguous, and in fp32 */
  lathe_tensor ddt_bias;
  lathe_tensor dinitial_state;

  int32_t gate_form; /* these seven are as in the forward call */
  int32_t double_beta;
  int32_t l2norm;
  int32_t head_map;
  int64_t batch_invariant;
  double scale;
  double lower_bound;
  const char* config;
  void* workspace; /* device memory, 16-byte aligned */
  size_t workspace_bytes;
} lathe_gated_delta_backward_args;

/* The three functions are as those of lathe_gated_delta_prefill. */
LATHE_API lathe_status lathe_gated_delta_backward(lathe_context* context,
                                                  const lathe_gated_delta_backward_args* args,
                                                  lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_backward_prepare(
    lathe_context* context, const lathe_gated_delta_backward_args* args, int64_t max_tokens,
    lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_backward_workspace_size(
    lathe_context* context, const lathe_gated_delta_backward_args* args, int64_t max_tokens,
    lathe_stream stream, size_t* bytes);

#endif
