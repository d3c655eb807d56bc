// What the host and the kernels of replay agree on.
#pragma once

#include "common/sequences.h"

namespace lathe::delta {

// A block stages this many records at once.
constexpr int kStagedRecords = 16;

// Which rows of each ring hold records, and when they are flushed.
struct Cursors {
  IndexView counts;
  IndexView starts;
  IndexView forced;  // a flush
  int forced_bytes;  // of one such flag
  int by_slot;       // counts and starts have a row for each ring, and not for each sequence
  int rows;          // of a ring
  int length;        // records between two flushes
  int drafts;        // a step's tokens may yet be rejected
};

// Strides are in bytes.
struct RingView {
  char* data;
  i64 slot_stride;
  u32 head_stride;
  u32 row_stride;

  constexpr char* at(u32 slot, u32 head, u32 row) const {
    return data + slot * slot_stride + u64{head} * head_stride + u64{row} * row_stride;
  }
};

struct RingParams {
  RingView k;
  RingView u;
  RingView g;
  RingView k_low;  // what rounding to 16 bits left over
  RingView u_low;
  IndexView indices;  // if absent, a ring has the slot of its state
  Cursors cursors;
  int slots;
  int shares_keys;  // or else each head has its own
  int summed;       // g counts from the stored state
  int exact;        // records are applied one by one, as plain decode did
};

struct AdvanceConfig {
  int threads;
};

struct AdvanceParams {
  Sequences sequences;  // with no states
  Cursors cursors;
};

}  // namespace lathe::delta
