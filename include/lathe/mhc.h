/* Manifold-constrained hyper-connections, as in DeepSeek-V4. docs/mhc.md has the formulas.
 *
 * A token has n = 2 to 8 streams of H columns, and H is a multiple of 8. Tokens may have any number
 * of axes, if one stride steps through them all. Rows of H are contiguous, and begin at multiples
 * of 16 bytes. */
#ifndef LATHE_MHC_H
#define LATHE_MHC_H

#include "lathe/core.h"
#include "lathe/quant.h"

/* With which gates `out` sums the streams. */
typedef enum lathe_pre_form {
  LATHE_PRE_OWN = 0,
  LATHE_PRE_SHIFTED = 1, /* those in `pre`, from the site before. A head then has no parameters. */
  LATHE_PRE_MEAN = 2     /* for head, with no parameters: 1 / n each */
} lathe_pre_form;

typedef enum lathe_comb_form {
  LATHE_COMB_SINKHORN = 0,
  LATHE_COMB_TRANSPOSED = 1, /* comb_out is the transpose of Sinkhorn's result */
  /* The streams do not mix. fn has 2 n rows and scale 2 values, and post_out gains pre_eps. */
  LATHE_COMB_NONE = 2
} lathe_comb_form;

/* Tensors that an op does not use must be absent. Each output may be the very same view as the
 * input that it replaces: residual_out as residual, post_out as post, comb_out as comb, out as x.
 */
typedef struct lathe_mhc_args {
  size_t struct_size;
  lathe_tensor residual; /* fp16, bf16 or fp32 [tokens..., n, H]; a stream stride may be 0 */

  /* For post and fused. */
  lathe_tensor x;            /* [tokens..., H], the output of the sub-layer that has just run */
  lathe_tensor post;         /* fp32 [tokens..., n], or [tokens..., n, 1] */
  lathe_tensor comb;         /* fp32 [tokens..., n, n]: source, then destination */
  lathe_tensor residual_out; /* output, like residual */

  /* For pre, fused and head. fn has n (n + 2) rows, or n for head. All four are contiguous. */
  lathe_tensor fn;     /* fp32, fp16 or bf16 [rows, n H] */
  lathe_tensor base;   /* fp32 [rows] */
  lathe_tensor scale;  /* fp32 [3], or [1] for head */
  lathe_tensor weight; /* optional [H], with the residual's dtype: out goes through an RMSNorm */
  lathe_tensor out;    /* output, [tokens..., H] */

  /* For pre and fused. */
  lathe_tensor post_out; /* output, like post */
  lathe_tensor comb_out; /* output, like comb */

  double rms_eps;
  double pre_eps;
  double sinkhorn_eps;
  double norm_eps;
  double post_mult;        /* 0 means 2 */
  int32_t sinkhorn_iters;  /* up to 1000; 0 means 20 */
  int32_t batch_invariant; /* nonzero: a token's bits do not depend on the others */
  const char* config;      /* NULL, or one of the configs that lathe_explain lists, to force it */
  void* workspace;         /* device memory, 16-byte aligned */
  size_t workspace_bytes;

  /* For a quantised output, as quant.h describes. It needs 2 or 4 streams of 16 bits. */
  lathe_tensor codes;
  lathe_tensor scales;
  lathe_tensor given_scale;
  lathe_tensor max_ceiling;
  double max_floor;
  int32_t quant; /* a lathe_quant */
  int32_t quant_group;
  int32_t scale_layout; /* a lathe_scale_layout */
  int32_t power_of_two;

  /* For other models' hyper-connections. */
  lathe_tensor pre;     /* optional, like post, for LATHE_PRE_SHIFTED; by default (1, 0, ...) */
  lathe_tensor pre_out; /* output, like post: the site's own, for the next. It may not be `pre`. */
  int32_t pre_form;     /* a lathe_pre_form */
  int32_t comb_form;    /* a lathe_comb_form */
  int64_t eps_outside;  /* nonzero: rms_eps is added after the root */

  /* Optional output for the backward pass, where there is an fn: fp32 [tokens..., rows + 1]. It has
   * the streams' products with the rows of fn, and then the sum of their squares. */
  lathe_tensor projection;
} lathe_mhc_args;

/* Each op has three functions, as in norm.h. The second and third need no data, and cover 1 to
 * max_tokens tokens, or up to those of the call if max_tokens is 0. */

/* From the streams: the gates, and the sub-layer's input. */
LATHE_API lathe_status lathe_mhc_pre(lathe_context* context, const lathe_mhc_args* args,
                                     lathe_stream stream);
LATHE_API lathe_status lathe_mhc_pre_prepare(lathe_context* context, const lathe_mhc_args* args,
                                             int64_t max_tokens, lathe_stream stream);
LATHE_API lathe_status lathe_mhc_pre_workspace_size(lathe_context* context,
                                                    const lathe_mhc_args* args, int64_t max_tokens,
                                                    lathe_stream stream, size_t* bytes);

/* Mixes the streams, and adds x to them. */
LATHE_API lathe_status lathe_mhc_post(lathe_context* context, const lathe_mhc_args* args,
                                      lathe_stream stream);
LATHE_API lathe_status lathe_mhc_post_prepare(lathe_context* context, const lathe_mhc_args* args,
                                              int64_t max_tokens, lathe_stream stream);
LATHE_API lathe_status lathe_mhc_post_workspace_size(lathe_context* context,
                                                     const lathe_mhc_args* args, int64_t max_tokens,
                                                     lathe_stream stream, size_t* bytes);

/* post, and then pre on its result with the next site's parameters. */
LATHE_API lathe_status lathe_mhc_fused(lathe_context* context, const lathe_mhc_args* args,
                                       lathe_stream stream);
LATHE_API lathe_status lathe_mhc_fused_prepare(lathe_context* context, const lathe_mhc_args* args,
                                               int64_t max_tokens, lathe_stream stream);
LATHE_API lathe_status lathe_mhc_fused_workspace_size(lathe_context* context,
                                                      const lathe_mhc_args* args,
                                                      int64_t max_tokens, lathe_stream stream,
                                                      size_t* bytes);

/* Collapses the streams after the last layer. */
LATHE_API lathe_status lathe_mhc_head(lathe_context* context, const lathe_mhc_args* args,
                                      lathe_stream stream);
LATHE_API lathe_status lathe_mhc_head_prepare(lathe_context* context, const lathe_mhc_args* args,
                                              int64_t max_tokens, lathe_stream stream);
LATHE_API lathe_status lathe_mhc_head_workspace_size(lathe_context* context,
                                                     const lathe_mhc_args* args, int64_t max_tokens,
                                                     lathe_stream stream, size_t* bytes);

#endif
