// What the host and the recurrent kernel agree on.
#pragma once

#include "delta/replay/ring.h"
#include "delta/rule.h"

namespace lathe::delta {

struct DecodeConfig {
  RuleShape shape;
  int aligned;  // q, k and the states move in whole words
  int threads;
  int lanes;     // that share a row of the state; this alone decides the order of sums
  int rows;      // for each thread
  int prefetch;  // how many MiB ahead
  DType record = DType::none;  // of a ring's k and u, for replay

  constexpr bool replays() const { return record != DType::none; }
  constexpr int piece_elements() const { return kWordBytes / size_of(shape.state); }
  constexpr int pieces() const { return ceil_div(shape.key_dim, lanes * piece_elements()); }
  constexpr int elements() const { return pieces() * piece_elements(); }
  constexpr int block_rows() const { return threads / lanes * rows; }
  // A thread's rows whose sums are worked out together, and end on as many lanes.
  constexpr int joint_rows() const { return smaller(rows & -rows, lanes); }
  constexpr int warps() const { return threads / kWarpSize; }
  constexpr int staged_columns() const { return round_up(lanes * elements(), 4 * kWarpSize); }
  constexpr int staged_rows() const { return round_up(block_rows(), kWarpSize); }
  constexpr int decay_columns() const { return shape.channel_decay * staged_columns(); }
  constexpr int token_bytes() const {
    const int decays = (replays() ? 2 : 1) * decay_columns();
    return warps() * 4 * (2 * staged_columns() + decays + staged_rows() + 4);
  }
  constexpr int record_bytes() const {
    const int numbers = staged_columns() + decay_columns() + staged_rows() + 1;
    return replays() ? kStagedRecords * 4 * numbers : 0;
  }
  constexpr int shared_bytes() const { return token_bytes() + record_bytes(); }
  constexpr int blocks_per_head() const { return ceil_div(shape.value_dim, block_rows()); }
  constexpr int blocks_per_sequence() const { return shape.heads() * blocks_per_head(); }

  // The threads that fetch one record, and how many times each takes four numbers of it.
  constexpr int record_team() const { return threads / kStagedRecords; }
  constexpr int record_key_quads() const { return ceil_div(lanes * elements(), 4 * record_team()); }
  constexpr int record_row_quads() const { return ceil_div(block_rows(), 4 * record_team()); }
};

struct DecodeParams {
  RuleParams rule;
  RingParams ring;
};

}  // namespace lathe::delta
