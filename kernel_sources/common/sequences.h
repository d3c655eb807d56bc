// Where a call's sequences and their states lie. The host and the family's kernels share this.
// Strides are in bytes, and a null pointer means absent.
#pragma once

#include "common/types.h"

namespace lathe {

struct TokenView {
  char* data;
  i64 sequence_stride;  // zero with cu_seqlens
  i64 token_stride;
  i64 head_stride;

  constexpr char* at(u32 sequence, u32 token, u32 head = 0) const {
    return data + sequence * sequence_stride + token * token_stride + head * head_stride;
  }
};

// The width is not compiled in, so that a baked cache serves int32 and int64 alike.
struct IndexView {
  const char* data;
  u32 row_stride;
  u32 column_stride;
  u32 columns;      // zero if absent
  u32 high_offset;  // 4 for int64, else 0
};

struct StateView {
  char* data;
  i64 slot_stride;
  i64 channel_stride;  // these two are for the convolution's windows
  i64 column_stride;

  constexpr StateView moved_by(i64 bytes) const {
    return {data + bytes, slot_stride, channel_stride, column_stride};
  }
};

// Dense states have no indices: sequence n has slot n.
struct Sequences {
  IndexView cu_seqlens;
  IndexView indices;
  IndexView write_indices;
  IndexView accepted;
  IndexView has_initial_state;
  StateView source;
  StateView destination;
  i64 draft_stride;  // within a slot of the destination that holds a state for each token
  int first_slot;
  int slots;
  int destination_slots;
  int count;
  int tokens;     // of each sequence, or of all with cu_seqlens
  int per_token;  // a state is stored after each token
};

// Which sequences of a layer's batch are prompts. With all zeros, every one is.
struct Prompts {
  IndexView flags;
  int least_length;  // where there are no flags
};

constexpr int kCheckpointGrain = 64;  // tokens

// States from within the sequences.
struct Checkpoints {
  StateView states;  // the pool, with indices
  IndexView starts;
  IndexView offsets;  // in place of starts: each sequence has at most one
  IndexView indices;
  int rows;
  int interval;  // zero: none
};

}  // namespace lathe
