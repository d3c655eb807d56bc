// What the host and the chunked kernels agree on. A prefill is up to four launches:
//
//   schedule   cuts or shares long sequences, and lists all segments, the long ones first
//              With few sequences, the same launch prepares every chunk, all over the chip.
//   summarise  works out what each cut segment does to a state: S -> S M + N
//   chain      applies those in turn, which gives each cut segment its true start
//   output     runs every segment from its start, and again token by token if that was too noisy
#pragma once

#include "delta/rule.h"

namespace lathe::delta {

constexpr int kShortestSegment = 4;  // in chunks
constexpr int kChunk = 64;           // tokens; also the rows of the state for one group of warps

struct PrefillConfig {
  RuleShape shape;
  int wgmma;
  int groups;      // of four warps that hold state
  int helpers;     // groups that prepare the chunks for them: 1 or 2
  int stages;      // prepared chunks in shared memory: 1 or 2
  int ahead;       // chunks that are on their way: 0 or 1
  int prepared;    // the first launch has prepared the chunks
  int summarises;  // rather than gives the output

  static constexpr int kPanelBytes = 2 * kChunk * kChunk;
  static constexpr int kVectorBytes = 4 * 4 * kChunk + 2 * kWordBytes;  // see ChunkVectors
  static constexpr int kNoiseBytes = 8;  // for each thread that holds state
  static constexpr int kBarriers = 13;
  // A prepared chunk of one head: the lower 10 of two panels' 16 tiles, two floats a token, and a
  // word for the chunk, padded to a whole sector.
  static constexpr int kTriangleBytes = kPanelBytes / 16 * 10;
  static constexpr int kRecordBytes = 2 * kTriangleBytes + 2 * 4 * kChunk + 32;

  constexpr int threads() const { return (groups + helpers) * 4 * kWarpSize; }
  // The copy engine then moves the panels of whole chunks.
  constexpr bool moves_boxes() const { return wgmma != 0 && stages == 2 && ahead == 1; }
  constexpr int key_panels() const { return ceil_div(shape.key_dim, kChunk); }
  constexpr int value_panels() const { return ceil_div(shape.value_dim, kChunk); }

  // A carry holds N and then M, padded to whole panels, in fp32.
  constexpr int carry_columns() const { return key_panels() * kChunk; }
  constexpr int carry_rows() const { return (value_panels() + key_panels()) * kChunk; }
  constexpr int carry_bytes() const { return 4 * carry_rows() * carry_columns(); }

  // How many heads have the same q and k.
  constexpr int sharing_heads() const {
    int count = shape.heads() / larger(shape.query_heads, shape.key_heads);
    while (shape.heads() / shape.query_heads % count + shape.heads() / shape.key_heads % count != 0)
      --count;
    return count;
  }

  // A summarising group has 64 columns of M, and of this many panels of N's rows.
  constexpr int summed_panels() const { return key_panels() == 2 && value_panels() > 1 ? 2 : 1; }
  constexpr int row_blocks() const {
    return ceil_div(summarises != 0 ? key_panels() : value_panels(), groups);
  }
  constexpr int blocks_per_head() const {
    return row_blocks() * (summarises != 0 ? ceil_div(value_panels(), summed_panels()) : 1);
  }
  constexpr int blocks_per_segment() const { return shape.heads() * blocks_per_head(); }

  // How many chunks the fetching is ahead of the inverting.
  constexpr int lead() const { return helpers - 1 + ahead; }
  constexpr int loaded_stages() const { return stages + lead(); }
  constexpr int solved_stages() const { return stages + (prepared != 0 ? ahead : helpers - 1); }
  constexpr int loaded_panels() const {
    return key_panels() + (summarises != 0 ? summed_panels() : key_panels());
  }
  constexpr int holders() const { return summarises != 0 ? 0 : groups; }  // of a true state
  constexpr int panels() const {
    return loaded_stages() * loaded_panels() + 2 * solved_stages() + holders() * stages;
  }
  constexpr int barriers_offset() const {
    return panels() * kPanelBytes + loaded_stages() * kVectorBytes;
  }
  constexpr int noise_offset() const { return barriers_offset() + 8 * kBarriers; }
  constexpr int holding_threads() const { return holders() * 4 * kWarpSize; }
  constexpr int restarts_offset() const { return noise_offset() + holding_threads() * kNoiseBytes; }
  // Beside the copy engine, each group has half a panel of its own for states to pass through.
  constexpr int passages_offset() const {
    return round_up(restarts_offset() + holding_threads() * 4, kPanelBytes / kChunk);
  }
  constexpr int shared_bytes() const {
    return passages_offset() + (moves_boxes() ? holders() * kPanelBytes / 2 : 0);
  }
};

struct ScheduleConfig {
  int shortest_segment;  // in chunks
};

struct ChainConfig {
  RuleShape shape;

  static constexpr int kRows = 16;  // of the state, for one block

  // For the layout of carries, which follows from the shape alone.
  constexpr PrefillConfig layout() const {
    PrefillConfig config{};
    config.shape = shape;
    return config;
  }
  constexpr int threads() const { return 2 * layout().carry_columns(); }
  constexpr int row_pitch() const { return layout().carry_columns() + 8; }  // spares bank conflicts
  constexpr int blocks_per_head() const { return layout().value_panels() * kChunk / kRows; }
  constexpr int shared_bytes() const { return 2 * 4 * kRows * row_pitch(); }
};

// Which of a block's groups of state leave a segment alone. A shared sequence is listed twice, with
// group 0 and then group 1 resting, so that two SMs take half of its state each.
constexpr int kNoneRests = -1;
constexpr int kAllRest = -2;  // it is padding

struct alignas(kWordBytes) Segment {
  int sequence;
  int first;  // token
  int length;
  int position;  // of its first token in the sequence
  int source;
  int destination;
  int following;  // segments of its sequence
  int resting;    // a group, kNoneRests or kAllRest
};

// The workspace holds this, the segments, a carry for each cut segment and head, and a record for
// each prepared chunk and head.
struct alignas(kWordBytes) Schedule {
  int segments;
  int cut_segments;  // they come first
};

struct PrefillParams {
  RuleParams rule;
  Schedule* schedule;
  char* carries;
  char* records;
  u32 sequence_records;  // how far apart the records of two sequences' first tokens are
  int split_limit;       // the most cut segments; about as many as run at once
  int share_limit;       // how many segments run at once; zero if none may be shared
  int mapped;            // the maps are filled in
  TensorMap q_map;       // columns, heads, tokens and sequences
  TensorMap k_map;
  TensorMap v_map;
  TensorMap out_map;
};

}  // namespace lathe::delta
