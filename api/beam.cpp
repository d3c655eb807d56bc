#include "api/export_op.h"
#include "ops/beam/calls.h"

LATHE_EXPORT_OP(log_softmax_topk, lathe_log_softmax_topk_args, max_rows, logits,
                lathe::beam::launch(runtime, given, stream), lathe::beam::describe(given))
LATHE_EXPORT_OP(beam_reset, lathe_beam_reset_args, max_requests, state,
                lathe::beam::launch(runtime, given, stream), lathe::beam::describe(given))
LATHE_EXPORT_OP(beam_step, lathe_beam_step_args, max_requests, logits,
                lathe::beam::launch(runtime, given, stream), lathe::beam::describe(given))
LATHE_EXPORT_OP(beam_finalize, lathe_beam_finalize_args, max_requests, state,
                lathe::beam::launch(runtime, given, stream), lathe::beam::describe(given))

lathe_status lathe_beam_slot_size(int32_t beams, int32_t max_length, size_t* bytes) {
  return lathe::api::guarded("beam_slot_size", [&] {
    lathe::api::required(bytes, "bytes") = lathe::beam::checked_layout(beams, max_length).bytes();
  });
}
