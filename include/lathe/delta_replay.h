/* Replay: decode that reads a state for every token, and writes it once a ring.
 *
 * The pool then holds an older state, and a ring has a record of each token since. These members of
 * lathe_gated_delta_args and lathe_gated_delta_layer_args turn it on:
 *
 * - ring_k: [slots, key heads or heads, rows, K], the keys as the rule used them. ring_u: [slots,
 *   heads, rows, V], in the same dtype. Their rows are contiguous and 16-byte aligned, and the
 * other strides are free. K and V are multiples of 8, K is up to 256, and a ring has up to 1,024
 * rows.
 * - ring_g: fp32 [slots, heads, rows], log alpha. With summed_gates, its sum from the oldest
 * record. With a decay for each channel it has a last axis of K, lies as ring_k, and is not summed.
 * - ring_k_low, ring_u_low: optional, for 16-bit records: what rounding left over.
 * - ring_indices: optional [sequences], each ring's slot; by default that of its state.
 * - cursors: [sequences], or [slots] with cursors_by_slot: how many records a ring holds. If it is
 *   absent, none. ring_starts: optional, likewise: the row of the oldest. Records wrap around.
 * - ring_length: L below; 0 means the rows.
 * - force_flush: optional [sequences], in bool or any integer: flush in this step.
 * - batch_invariant: nonzero applies the records one by one. With fp32 states and records that are
 *   not summed, all results then have plain decode's bits, wherever the flushes fall.
 *
 * A step of T tokens on a ring of p records appends T more. If p + T reaches L, it stores the state
 * after its last token instead, which leaves the ring empty.
 *
 * With ring_drafts, tokens may yet be rejected, so a step always appends. If p + T exceeds L, it
 * also stores the state before its first token, and the ring then starts after the p old records.
 * Give such a ring L + T rows. A step whose records do not fit, or whose ring_indices are out of
 * range, gives NaN and stores no state or record. Cursors out of range are clamped. */
#ifndef LATHE_DELTA_REPLAY_H
#define LATHE_DELTA_REPLAY_H

#include "lathe/delta.h"

/* Moves the cursors past a step. Call it once, after all layers have decoded. */
typedef struct lathe_gated_delta_advance_args {
  size_t struct_size;
  lathe_tensor cursors;     /* updated */
  lathe_tensor ring_starts; /* updated, for drafts */
  lathe_tensor indices;     /* optional [sequences]: each one's place in those two */
  lathe_tensor cu_seqlens;  /* optional */
  lathe_tensor accepted;    /* [sequences], for drafts: how many of this step's tokens stay */
  lathe_tensor force_flush; /* as the step had it */
  int32_t first_valid_slot;
  int32_t tokens; /* of each sequence, in place of cu_seqlens; 0 means 1 */
  int32_t ring_rows;
  int32_t ring_length;
  const char* config;
} lathe_gated_delta_advance_args;

/* Stores the up-to-date states, before a prefill or a copy to a prefix cache. It moves no cursor,
 * as all layers share them. After a flush in place, set the sequence's cursor to 0. */
typedef struct lathe_gated_delta_flush_args {
  size_t struct_size;
  lathe_tensor pool;
  lathe_tensor indices;
  lathe_tensor write_indices; /* optional: other slots to store to, so that the ring stays valid */
  int32_t first_valid_slot;
  int32_t head_map;
  const char* config;
  int32_t batch_invariant;
  int32_t reserved; /* zero */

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
} lathe_gated_delta_flush_args;

/* The three functions of each are as those of lathe_gated_delta_decode. */
LATHE_API lathe_status lathe_gated_delta_advance(lathe_context* context,
                                                 const lathe_gated_delta_advance_args* args,
                                                 lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_advance_prepare(lathe_context* context,
                                                         const lathe_gated_delta_advance_args* args,
                                                         int64_t max_sequences,
                                                         lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_advance_workspace_size(
    lathe_context* context, const lathe_gated_delta_advance_args* args, int64_t max_sequences,
    lathe_stream stream, size_t* bytes);

LATHE_API lathe_status lathe_gated_delta_flush(lathe_context* context,
                                               const lathe_gated_delta_flush_args* args,
                                               lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_flush_prepare(lathe_context* context,
                                                       const lathe_gated_delta_flush_args* args,
                                                       int64_t max_sequences, lathe_stream stream);
LATHE_API lathe_status lathe_gated_delta_flush_workspace_size(
    lathe_context* context, const lathe_gated_delta_flush_args* args, int64_t max_sequences,
    lathe_stream stream, size_t* bytes);

#endif
