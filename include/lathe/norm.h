/* RMSNorm and LayerNorm over the trailing axes of x. docs/norm.md has the formulas.
 *
 * x and the tensors "like x" have one shape and dtype. Their normalised axes are contiguous. Their
 * other axes, the rows, may have any strides that merge into three, [batch, tokens, heads].
 * Parameters have the normalised shape, or [heads, normalised...] where heads is the axis of x just
 * before, and a dtype of their own. Statistics are contiguous, one value a row, in fp32, or in fp64
 * for fp64 data. An output like x may be the very same view as an input like x. */
#ifndef LATHE_NORM_H
#define LATHE_NORM_H

#include "lathe/core.h"
#include "lathe/quant.h"

typedef enum lathe_gate {
  LATHE_GATE_NONE = 0,
  LATHE_GATE_SILU = 1,       /* norm(x) * silu(gate) */
  LATHE_GATE_SIGMOID = 2,    /* norm(x) * sigmoid(gate) */
  LATHE_GATE_SILU_BEFORE = 3 /* norm(x * silu(gate)) */
} lathe_gate;

typedef enum lathe_rounding {
  LATHE_ROUND_ONCE = 0, /* as PyTorch */
  LATHE_ROUND_TWICE = 1 /* also before the weight and the gate, as Hugging Face's Llama and Qwen */
} lathe_rounding;

typedef struct lathe_norm_args {
  size_t struct_size;
  lathe_tensor x;
  lathe_tensor out;          /* output, like x, but in any dtype; fp64 only goes with fp64 */
  lathe_tensor weight;       /* optional parameter */
  lathe_tensor bias;         /* optional parameter */
  lathe_tensor residual;     /* optional, like x or in fp32: the rounded sum is normalised */
  lathe_tensor residual_out; /* optional output, like residual: that sum */
  lathe_tensor gate;         /* like x, if gate_mode is set */
  lathe_tensor rstd;         /* optional output statistic */
  lathe_tensor mean;         /* optional output statistic, LayerNorm only */
  lathe_tensor variance;     /* optional output statistic, LayerNorm only */
  double eps;
  int32_t axes;            /* how many trailing axes are normalised; 0 means 1 */
  int32_t weight_offset;   /* nonzero: scale by 1 + weight */
  int32_t gate_mode;       /* a lathe_gate */
  int32_t rounding;        /* a lathe_rounding */
  int32_t batch_invariant; /* nonzero: a row's bits do not depend on the other rows */
  int32_t reserved;        /* zero */
  const char* config;      /* NULL, or one of the configs that lathe_explain lists, to force it */
  int64_t out_dtype;       /* 0, or the lathe_dtype of out; lathe_op_output needs it */

  /* For a quantised output, as quant.h describes. */
  lathe_tensor codes;
  lathe_tensor scales;
  lathe_tensor given_scale;
  lathe_tensor max_ceiling;
  double max_floor;
  int32_t quant; /* a lathe_quant */
  int32_t quant_group;
  int32_t scale_layout; /* a lathe_scale_layout */
  int32_t power_of_two;
  int64_t quant_axes; /* of x, that make a token's columns: 0 for `axes`, or one more for heads */
} lathe_norm_args;

typedef struct lathe_norm_backward_args {
  size_t struct_size;
  lathe_tensor x;         /* what was normalised: residual_out, if a residual was added */
  lathe_tensor dy;        /* like x */
  lathe_tensor dresidual; /* optional, like x: the gradient of residual_out, added to dx */
  lathe_tensor weight;    /* optional parameter */
  lathe_tensor rstd;      /* statistic; LayerNorm may give variance instead */
  lathe_tensor mean;      /* statistic, LayerNorm only */
  lathe_tensor variance;  /* statistic, LayerNorm only */
  lathe_tensor dx;        /* optional output, like x */
  lathe_tensor dweight;   /* optional output parameter; overwritten, with zeros if no rows */
  lathe_tensor dbias;     /* likewise */
  double eps;             /* used with variance alone */
  int32_t axes;
  int32_t weight_offset;
  int32_t batch_invariant; /* holds for dx */
  int32_t reserved;        /* zero */
  const char* config;
  void* workspace; /* device memory, 16-byte aligned; needed for dweight and dbias */
  size_t workspace_bytes;

  lathe_tensor gate;  /* optional, like x */
  lathe_tensor bias;  /* forward's, if it had one and a gate on its output; dgate depends on it */
  lathe_tensor dgate; /* output, like x; with a gate, it goes with dx */
  int64_t gate_mode;  /* a lathe_gate */
} lathe_norm_backward_args;

/* Each op has three functions. The second and third need no data, and cover every row count from 1
 * to max_rows, or the rows of x if max_rows is 0. A NULL pointer counts as aligned. The stream only
 * names the device.
 *
 *   OP                 launches.
 *   OP_prepare         compiles and loads, so that no later launch has to.
 *   OP_workspace_size  gives the most workspace that a launch needs. Forward needs none. */

LATHE_API lathe_status lathe_rms_norm(lathe_context* context, const lathe_norm_args* args,
                                      lathe_stream stream);
LATHE_API lathe_status lathe_rms_norm_prepare(lathe_context* context, const lathe_norm_args* args,
                                              int64_t max_rows, lathe_stream stream);
LATHE_API lathe_status lathe_rms_norm_workspace_size(lathe_context* context,
                                                     const lathe_norm_args* args, int64_t max_rows,
                                                     lathe_stream stream, size_t* bytes);

LATHE_API lathe_status lathe_layer_norm(lathe_context* context, const lathe_norm_args* args,
                                        lathe_stream stream);
LATHE_API lathe_status lathe_layer_norm_prepare(lathe_context* context, const lathe_norm_args* args,
                                                int64_t max_rows, lathe_stream stream);
LATHE_API lathe_status lathe_layer_norm_workspace_size(lathe_context* context,
                                                       const lathe_norm_args* args,
                                                       int64_t max_rows, lathe_stream stream,
                                                       size_t* bytes);

LATHE_API lathe_status lathe_rms_norm_backward(lathe_context* context,
                                               const lathe_norm_backward_args* args,
                                               lathe_stream stream);
LATHE_API lathe_status lathe_rms_norm_backward_prepare(lathe_context* context,
                                                       const lathe_norm_backward_args* args,
                                                       int64_t max_rows, lathe_stream stream);
LATHE_API lathe_status lathe_rms_norm_backward_workspace_size(lathe_context* context,
                                                              const lathe_norm_backward_args* args,
                                                              int64_t max_rows, lathe_stream stream,
                                                              size_t* bytes);

LATHE_API lathe_status lathe_layer_norm_backward(lathe_context* context,
                                                 const lathe_norm_backward_args* args,
                                                 lathe_stream stream);
LATHE_API lathe_status lathe_layer_norm_backward_prepare(lathe_context* context,
                                                         const lathe_norm_backward_args* args,
                                                         int64_t max_rows, lathe_stream stream);
LATHE_API lathe_status lathe_layer_norm_backward_workspace_size(
    lathe_context* context, const lathe_norm_backward_args* args, int64_t max_rows,
    lathe_stream stream, size_t* bytes);

#endif
