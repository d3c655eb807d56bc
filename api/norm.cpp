#include "api/export_op.h"
#include "ops/norm/calls.h"

#define LATHE_EXPORT_NORM(op, Args, kind)                                               \
  LATHE_EXPORT_OP(op, Args, max_rows, x,                                                \
                  lathe::norm::launch(runtime, lathe::norm::Kind::kind, given, stream), \
                  lathe::norm::describe(lathe::norm::Kind::kind, given))

LATHE_EXPORT_NORM(rms_norm, lathe_norm_args, rms)
LATHE_EXPORT_NORM(layer_norm, lathe_norm_args, layer)
LATHE_EXPORT_NORM(rms_norm_backward, lathe_norm_backward_args, rms)
LATHE_EXPORT_NORM(layer_norm_backward, lathe_norm_backward_args, layer)
