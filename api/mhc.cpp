#include "api/export_op.h"
#include "ops/mhc/calls.h"

using lathe::mhc::Kind;

LATHE_EXPORT_OP(mhc_pre, lathe_mhc_args, max_tokens, residual,
                lathe::mhc::launch(runtime, Kind::pre, given, stream),
                lathe::mhc::describe(Kind::pre, given))
LATHE_EXPORT_OP(mhc_post, lathe_mhc_args, max_tokens, residual,
                lathe::mhc::launch(runtime, Kind::post, given, stream),
                lathe::mhc::describe(Kind::post, given))
LATHE_EXPORT_OP(mhc_fused, lathe_mhc_args, max_tokens, residual,
                lathe::mhc::launch(runtime, Kind::fused, given, stream),
                lathe::mhc::describe(Kind::fused, given))
LATHE_EXPORT_OP(mhc_head, lathe_mhc_args, max_tokens, residual,
                lathe::mhc::launch(runtime, Kind::head, given, stream),
                lathe::mhc::describe(Kind::head, given))
