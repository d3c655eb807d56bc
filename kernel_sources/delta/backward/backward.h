// What the host and the kernels of the delta rule's backward pass agree on. Its launches are:
//
//   prepare    prefill's, which leaves a record of each chunk for the next two
//   scans      prefill's, which leave a snapshot of each chunk's state S and of its gradient D
//   gradients  work out all else from those, for every chunk at once
//   exact      runs again what they could not serve, and clears the rows that are in no sequence
//   sums       add up the partial gradients of A_log and dt_bias
#pragma once

#include "delta/prefill/prefill.h"

namespace lathe::delta {

// The powers of two that bring 64 rows of a chunk's numbers into fp16's range.
struct alignas(kWordBytes) Exponents {
  int state;     // of S
  int writes;    // of U
  int gradient;  // of D
  int outputs;   // of the outputs' gradient
};

struct BackwardConfig {
  RuleShape shape;
  int wgmma;
  int stages;  // of snapshots in shared memory
  int totals;  // a family's sums of dq and dk lie there too

  static constexpr int kThreads = 8 * kWarpSize;
  static constexpr int kPanelBytes = PrefillConfig::kPanelBytes;

  // A chunk lies as for a scan, with one stage.
  constexpr PrefillConfig chunk() const {
    return {.shape = shape,
            .wgmma = wgmma,
            .groups = 2,
            .helpers = 1,
            .stages = 1,
            .ahead = 0,
            .prepared = 0,
            .summarises = 0,
            .scans = 1};
  }

  // A block takes the heads that have the same k. They all share q, or none does; and so for v.
  constexpr int family() const { return shape.heads() / shape.key_heads; }
  constexpr bool shares(int heads) const { return heads < shape.heads(); }

  constexpr int snapshot_bytes() const { return chunk().key_panels() * kPanelBytes; }  // of 64 rows

  // Each warp that holds some of a parameter's gradient has a partial row of its own.
  constexpr int rate_parts() const { return shape.channel_decay != 0 ? 8 : 2; }
  constexpr int bias_parts() const { return shape.channel_decay != 0 ? 4 : 2; }
  constexpr int rate_row() const { return round_up(shape.heads(), 4); }
  constexpr int bias_row() const { return round_up(shape.heads() * shape.decays(), 4); }

  // The sums of dq, dk and dv over a family, for each block.
  constexpr int totals_bytes() const {
    const bool needs_any = shares(shape.value_heads) || (family() > 1 && totals == 0);
    return needs_any ? 2 * kPanelBytes * (4 + chunk().value_panels()) : 0;
  }

  // After the chunk's own shared memory come a few vectors, and then more panels.
  static constexpr int kVectorsBytes = 4 * 5 * kChunk + 10 * kWordBytes;
  constexpr int vectors_offset() const {
    return chunk().channels_offset() + larger(chunk().channel_bytes(), 4 * 2 * kChunk);
  }
  constexpr int panels_offset() const { return round_up(vectors_offset() + kVectorsBytes, 1024); }
  // To fit in 99 KB, the only stage keeps S in the place of the decayed Q, which nothing needs.
  // Wide keys with no decay, and their steps, then wait until the stage is free.
  constexpr bool borrows_queries() const { return shape.channel_decay != 0 && stages == 1; }
  constexpr bool takes_keys_late() const { return borrows_queries() && chunk().key_panels() == 2; }
  constexpr int plain_panels() const {
    return takes_keys_late() ? 0 : 3 * shape.channel_decay * chunk().key_panels();
  }
  constexpr int stage_panels() const { return 2 + 2 * chunk().key_panels(); }
  constexpr int totals_offset() const {
    const int borrowed = 2 + (borrows_queries() ? chunk().key_panels() : 0);
    return panels_offset() + (plain_panels() + stages * stage_panels() - borrowed) * kPanelBytes;
  }
  constexpr int shared_bytes() const { return totals_offset() + totals * 8 * kPanelBytes; }

  // In the exact kernel, each warp has whole rows of a state.
  constexpr int lane_columns() const { return ceil_div(shape.key_dim, kWarpSize); }
  constexpr int warp_rows() const { return larger(16 / lane_columns(), 1); }
  constexpr int token_floats() const {
    return 6 * kWarpSize * lane_columns() + 4 + shape.value_dim;
  }
  constexpr int exact_scratch_bytes() const {
    return 4 * kChunk * (token_floats() + kThreads * warp_rows() * lane_columns());
  }
  constexpr int exact_shared_bytes() const { return 4 * (3 * lane_columns() + 1) * kThreads; }
};

struct BackwardParams {
  PrefillParams scans;  // `out` is the outputs' gradient, and `destination` the final states'
  TokenView dq;
  TokenView dk;
  TokenView dv;
  TokenView dg;
  TokenView dbeta;
  StateView dinitial;
  char* snapshots;  // for each chunk, head and panel of rows: S and D, in fp16
  Exponents* exponents;
  char* totals;   // of each block of the gradient kernel
  char* scratch;  // of each block of the exact kernel
  u32* marks;     // for each sequence and key head, whether it must run again; null if all must
  float* partial_rates;
  float* partial_biases;
  u32 chunk_count;
};

}  // namespace lathe::delta
