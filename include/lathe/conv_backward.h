/* The gradients of lathe_causal_conv1d, with dense windows. Token axes are those of delta.h.
 *
 * Every output is optional, and is overwritten. Tokens in no sequence get a dx of zero. Sums have a
 * fixed order, so a call repeats its bits on one kind of card. */
#ifndef LATHE_CONV_BACKWARD_H
#define LATHE_CONV_BACKWARD_H

#include "lathe/core.h"

typedef struct lathe_causal_conv1d_backward_args {
  size_t struct_size;
  lathe_tensor x;      /* [tokens..., channels], with contiguous channels */
  lathe_tensor dy;     /* like x, with any strides of the token axes */
  lathe_tensor weight; /* these four are as in the forward call */
  lathe_tensor bias;
  lathe_tensor cu_seqlens;
  lathe_tensor initial_state;
  lathe_tensor dfinal_state; /* optional [sequences, channels, width - 1] */

  lathe_tensor dx;             /* like x */
  lathe_tensor dweight;        /* like weight */
  lathe_tensor dbias;          /* like bias */
  lathe_tensor dinitial_state; /* like dfinal_state; all windows have one dtype */

  int64_t silu;
  const char* config;
  void* workspace; /* device memory, 16-byte aligned */
  size_t workspace_bytes;
} lathe_causal_conv1d_backward_args;

/* The second and third need no data, and cover up to max_tokens tokens, or those of the call. */
LATHE_API lathe_status lathe_causal_conv1d_backward(lathe_context* context,
                                                    const lathe_causal_conv1d_backward_args* args,
                                                    lathe_stream stream);
LATHE_API lathe_status lathe_causal_conv1d_backward_prepare(
    lathe_context* context, const lathe_causal_conv1d_backward_args* args, int64_t max_tokens,
    lathe_stream stream);
LATHE_API lathe_status lathe_causal_conv1d_backward_workspace_size(
    lathe_context* context, const lathe_causal_conv1d_backward_args* args, int64_t max_tokens,
    lathe_stream stream, size_t* bytes);

#endif
