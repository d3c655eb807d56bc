/* Any op by its number, for bindings to other languages. lathe_list_ops describes each op's struct
 * under "arguments". The numbers of ops and arguments are their places in those lists, and hold for
 * the loaded library alone. */
#ifndef LATHE_OPS_H
#define LATHE_OPS_H

#include "lathe/core.h"

/* As the op's own function. `needed` may be NULL. Otherwise it gets the bytes of workspace that
 * the call needs. If the call has fewer, nothing is launched, and that is no error. */
LATHE_API lathe_status lathe_op_launch(lathe_context* context, int32_t op, const void* args,
                                       lathe_stream stream, size_t* needed);

typedef struct lathe_output {
  size_t struct_size;
  int32_t dtype; /* a lathe_dtype */
  int32_t rank;
  int64_t shape[LATHE_MAX_RANK];
  int32_t like;                 /* the number of the input that the shape comes from */
  int32_t keeps_layout;         /* nonzero: best laid out as that input is */
  int32_t axes[LATHE_MAX_RANK]; /* that input's axis for each size, or -1 for another size */
  /* Such a size is the product of `spans` axes from that one on, rounded up to one of its
   * `multiples`, and then divided by its `divisors`. */
  int32_t spans[LATHE_MAX_RANK];
  int32_t multiples[LATHE_MAX_RANK];
  int32_t divisors[LATHE_MAX_RANK];
  int64_t by_columns; /* nonzero: a matrix whose first axis is to have the stride 1 */
} lathe_output;

/* What to allocate for the output with the number `argument`. It needs neither data nor a GPU. */
LATHE_API lathe_status lathe_op_output(int32_t op, const void* args, int32_t argument,
                                       lathe_output* output);

#endif
