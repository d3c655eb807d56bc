/* The gradients of mHC's four ops. Layouts, forms and options are those of mhc.h. An op takes the
 * inputs of its forward call, that call's projection if it has an fn, and for fused its
 * residual_out.
 *
 * dNAME is the gradient of NAME, with its shape and dtype. One that comes in and is absent is zero.
 * Those that go out are overwritten, and all but dresidual and dx are optional and contiguous. Sums
 * have a fixed order, so a call repeats its bits on one card. */
#ifndef LATHE_MHC_BACKWARD_H
#define LATHE_MHC_BACKWARD_H

#include "lathe/mhc.h"

typedef struct lathe_mhc_backward_args {
  size_t struct_size;
  lathe_tensor residual;
  lathe_tensor x;
  lathe_tensor post;
  lathe_tensor comb;
  lathe_tensor residual_out;
  lathe_tensor fn;
  lathe_tensor base;
  lathe_tensor scale;
  lathe_tensor weight;
  lathe_tensor pre;

  lathe_tensor dresidual_out; /* for pre and head: a gradient that the streams already have */
  lathe_tensor dout;
  lathe_tensor dpost_out;
  lathe_tensor dcomb_out;
  lathe_tensor dpre_out;

  lathe_tensor dresidual; /* one for each stream, even where residual repeats a row */
  lathe_tensor dx;
  lathe_tensor dpost;
  lathe_tensor dcomb;
  lathe_tensor dfn;
  lathe_tensor dbase;
  lathe_tensor dscale;
  lathe_tensor dweight;
  lathe_tensor dpre;

  double rms_eps;
  double pre_eps;
  double sinkhorn_eps;
  double norm_eps;
  double post_mult;
  int32_t sinkhorn_iters;
  int32_t pre_form;
  int32_t comb_form;
  int32_t eps_outside;
  const char* config;
  void* workspace; /* device memory, 16-byte aligned */
  size_t workspace_bytes;

  lathe_tensor projection;
} lathe_mhc_backward_args;

/* Each op has three functions, as in mhc.h. */
LATHE_API lathe_status lathe_mhc_pre_backward(lathe_context* context,
                                              const lathe_mhc_backward_args* args,
                                              lathe_stream stream);
LATHE_API lathe_status lathe_mhc_pre_backward_prepare(lathe_context* context,
                                                      const lathe_mhc_backward_args* args,
                                                      int64_t max_tokens, lathe_stream stream);
LATHE_API lathe_status lathe_mhc_pre_backward_workspace_size(lathe_context* context,
                                                             const lathe_mhc_backward_args* args,
                                                             int64_t max_tokens,
                                                             lathe_stream stream, size_t* bytes);

LATHE_API lathe_status lathe_mhc_post_backward(lathe_context* context,
                                               const lathe_mhc_backward_args* args,
                                               lathe_stream stream);
LATHE_API lathe_status lathe_mhc_post_backward_prepare(lathe_context* context,
                                                       const lathe_mhc_backward_args* args,
                                                       int64_t max_tokens, lathe_stream stream);
LATHE_API lathe_status lathe_mhc_post_backward_workspace_size(lathe_context* context,
                                                              const lathe_mhc_backward_args* args,
                                                              int64_t max_tokens,
                                                              lathe_stream stream, size_t* bytes);

LATHE_API lathe_status lathe_mhc_fused_backward(lathe_context* context,
                                                const lathe_mhc_backward_args* args,
                                                lathe_stream stream);
LATHE_API lathe_status lathe_mhc_fused_backward_prepare(lathe_context* context,
                                                        const lathe_mhc_backward_args* args,
                                                        int64_t max_tokens, lathe_stream stream);
LATHE_API lathe_status lathe_mhc_fused_backward_workspace_size(lathe_context* context,
                                                               const lathe_mhc_backward_args* args,
                                                               int64_t max_tokens,
                                                               lathe_stream stream, size_t* bytes);

LATHE_API lathe_status lathe_mhc_head_backward(lathe_context* context,
                                               const lathe_mhc_backward_args* args,
                                               lathe_stream stream);
LATHE_API lathe_status lathe_mhc_head_backward_prepare(lathe_context* context,
                                                       const lathe_mhc_backward_args* args,
                                                       int64_t max_tokens, lathe_stream stream);
LATHE_API lathe_status lathe_mhc_head_backward_workspace_size(lathe_context* context,
                                                              const lathe_mhc_backward_args* args,
                                                              int64_t max_tokens,
                                                              lathe_stream stream, size_t* bytes);

#endif
