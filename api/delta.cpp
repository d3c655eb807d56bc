#include "api/export_op.h"
#include "ops/delta/calls.h"

LATHE_EXPORT_OP(gated_delta_decode, lathe_gated_delta_args, max_sequences, q,
                lathe::delta::launch_decode(runtime, given, stream),
                lathe::delta::describe_decode(given))
LATHE_EXPORT_OP(gated_delta_prefill, lathe_gated_delta_args, max_tokens, q,
                lathe::delta::launch_prefill(runtime, given, stream),
                lathe::delta::describe_prefill(given))
LATHE_EXPORT_OP(causal_conv1d, lathe_causal_conv1d_args, max_sequences, x,
                lathe::delta::launch_conv(runtime, given, stream),
                lathe::delta::describe_conv(given))
