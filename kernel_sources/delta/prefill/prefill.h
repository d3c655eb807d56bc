// What the host and the chunked kernels agree on. A prefill is up to four launches:
//
//   schedule   cuts long sequences, and queues all segments, the longest first
//              The same launch prepares the chunks that summaries take, all over the chip.
//              With few sequences it mostly prepares every chunk, for the output too.
//   summarise  works out what each cut segment does to a state: S -> S M + N
//   chain      applies those in turn, which gives each cut segment its true start
//   output     runs every segment from its start, and again token by token if that was too noisy
//
// A few short sequences need only the output. The backward pass has the same launches, with scans
// in the place of summaries and outputs.
#pragma once

#include "delta/rule.h"

namespace lathe::delta {

constexpr int kChunk = 64;       // tokens; also the rows of the state for one group of warps
constexpr int kBriefTokens = 4;  // a sequence of no more is faster token by token

struct PrefillConfig {
  RuleShape shape;
  int wgmma;
  int groups;      // of four warps that hold state
  int helpers;     // groups that prepare the chunks for them: 1 or 2
  int stages;      // prepared chunks in shared memory: 1 or 2
  int ahead;       // chunks that are on their way: 0 or 1
  int prepared;    // the first launch has prepared the chunks
  int summarises;  // rather than gives the output
  int scans = 0;   // it runs states forwards and their gradients backwards, for the backward pass
  int queued = 1;  // the first launch has queued the work; otherwise there is a block for each

  static constexpr int kPanelBytes = 2 * kChunk * kChunk;
  static constexpr int kVectorBytes = 4 * 4 * kChunk + 2 * kWordBytes;  // see ChunkVectors
  static constexpr int kNoiseBytes = 8;  // for each thread that holds state
  static constexpr int kBarrierBytes = 8 * 14;
  // A prepared chunk of one head: the lower 10 of the inverse's 16 tiles, a few floats a token, a
  // word for the chunk, padded to a whole sector, and any decays of the channels. Then come the
  // scores' lower tiles, which a summary does without.
  static constexpr int kTriangleBytes = kPanelBytes / 16 * 10;
  constexpr int recorded_vectors() const { return 3 + scans; }
  constexpr int scores_offset() const {
    return kTriangleBytes + recorded_vectors() * 4 * kChunk + 32 + channel_bytes();
  }
  constexpr int record_bytes() const {
    return scores_offset() + (sums_values() ? 0 : kTriangleBytes);
  }
  constexpr int ready_query_heads() const {
    if (sums_values()) return 0;
    return shape.channel_decay != 0 ? shape.heads() : shape.query_heads;
  }
  constexpr int ready_key_heads() const {
    return shape.channel_decay != 0 ? 2 * shape.heads() : shape.key_heads;
  }

  constexpr int threads() const { return (groups + helpers) * 4 * kWarpSize; }
  // The copy engine then moves the panels of whole chunks.
  constexpr bool moves_boxes() const { return wgmma != 0 && stages == 2 && ahead == 1; }
  constexpr int key_panels() const { return ceil_div(shape.key_dim, kChunk); }
  constexpr int value_panels() const { return ceil_div(shape.value_dim, kChunk); }

  constexpr int directions() const { return 1 + scans; }
  // Such a summary has V in the place of Q. A scan's is the scan itself, from two other starts.
  constexpr bool sums_values() const { return summarises != 0 && scans == 0; }
  constexpr bool gives_output() const { return summarises == 0 && scans == 0; }

  // A carry holds N in fp32, M transposed in tiles of fp16, and a scale for each of M's columns.
  // All are padded to whole panels.
  constexpr int carry_columns() const { return key_panels() * kChunk; }
  constexpr int carry_tiles_offset() const { return 4 * value_panels() * kChunk * carry_columns(); }
  constexpr int carry_scales_offset() const {
    return carry_tiles_offset() + 2 * carry_columns() * carry_columns();
  }
  constexpr int carry_bytes() const { return carry_scales_offset() + 4 * carry_columns(); }

  // How many heads have the same products of q and k.
  constexpr int sharing_heads() const {
    if (shape.channel_decay != 0) return 1;
    int count = shape.heads() / larger(shape.query_heads, shape.key_heads);
    while (shape.heads() / shape.query_heads % count + shape.heads() / shape.key_heads % count != 0)
      --count;
    return count;
  }

  // A summarising group has 64 columns of M, and of this many panels of N's rows.
  constexpr int summed_panels() const { return key_panels() == 2 && value_panels() > 1 ? 2 : 1; }
  constexpr int row_panels() const {
    return sums_values() ? key_panels() : value_panels() + summarises * key_panels();
  }
  constexpr int row_blocks() const { return ceil_div(row_panels(), groups); }
  constexpr int blocks_per_head() const {
    return row_blocks() *
           (sums_values() ? ceil_div(value_panels(), summed_panels()) : directions());
  }
  constexpr int blocks_per_segment() const { return shape.heads() * blocks_per_head(); }

  // How many chunks the fetching is ahead of the inverting.
  constexpr int lead() const { return helpers - 1 + ahead; }
  constexpr int loaded_stages() const { return stages + lead(); }
  constexpr int solved_stages() const { return stages + (prepared != 0 ? ahead : helpers - 1); }
  constexpr int fetched_panels() const {
    if (!sums_values()) return 2 * key_panels();
    return key_panels() + (groups > 0 ? summed_panels() : 0);
  }
  // With a decay for each channel, K is there twice, decayed in two ways.
  constexpr int loaded_panels() const {
    return fetched_panels() + shape.channel_decay * key_panels();
  }
  constexpr int holders() const { return sums_values() ? 0 : groups; }  // of a true state
  constexpr int panels() const {
    return loaded_stages() * loaded_panels() + 2 * solved_stages() + holders() * stages;
  }
  // For each channel, the decay over each loaded chunk, and over each tile of the newest.
  constexpr int channel_bytes() const { return 4 * shape.channel_decay * carry_columns(); }
  constexpr int channels_offset() const {
    return panels() * kPanelBytes + loaded_stages() * kVectorBytes;
  }
  constexpr int barriers_offset() const {
    return channels_offset() + (loaded_stages() + 4) * channel_bytes();
  }
  constexpr int noise_offset() const { return barriers_offset() + kBarrierBytes; }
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

  static constexpr int kThreads = 4 * kWarpSize;
  static constexpr int kSharedBytes = 8 * kThreads;
};

constexpr ScheduleConfig kSchedule{.shortest_segment = 4};

struct ChainConfig {
  RuleShape shape;
  int scans = 0;

  static constexpr int kRows = 16;        // of the state, for one block
  static constexpr int kFewBlocks = 128;  // a large card has an SM for each

  // For the layout of carries, which follows from the shape alone.
  constexpr PrefillConfig layout() const {
    PrefillConfig config{};
    config.shape = shape;
    config.scans = scans;
    return config;
  }
  constexpr int threads() const { return 2 * layout().carry_columns(); }
  constexpr int row_pitch() const { return layout().carry_columns() + 4; }  // spares bank conflicts
  constexpr int blocks_per_head() const { return layout().value_panels() * kChunk / kRows; }
  constexpr int blocks_per_sequence() const {
    return layout().directions() * shape.heads() * blocks_per_head();
  }
  constexpr int shared_bytes() const { return 2 * 4 * kRows * row_pitch(); }

  // Few heads have long chains, and registers to hold loads far ahead.
  constexpr bool is_long() const { return blocks_per_sequence() <= kFewBlocks; }
  constexpr bool is_wide() const { return layout().key_panels() > 2; }
  constexpr int links() const { return is_long() && !is_wide() ? 3 : 1; }
  constexpr int resident_blocks() const { return is_long() || is_wide() ? 1 : 2; }
};

constexpr int kUncut = -1;
constexpr int kPadding = -2;

struct alignas(kWordBytes) Segment {
  int sequence;
  int first;  // token
  int length;
  int position;  // of its first token in the sequence
  int source;    // these two slots are the whole sequence's
  int destination;
  int carry;      // its number, kUncut or kPadding; those of a sequence follow each other
  u16 preceding;  // segments of its sequence
  u16 following;

  constexpr bool is_cut() const { return carry >= 0; }
};

// The workspace holds this and three lists of segments: the first of each cut sequence, those to
// summarise, and all. Then come a carry for each cut segment and head, and for prepared chunks
// a record for each head, and their Q and K.
struct alignas(kWordBytes) Schedule {
  u32 listed[2];  // to run, and to summarise
  u32 chunked;    // of those to run. The rest, which come last, are brief or padding.
  u32 cut_sequences;
  u32 drawn[2];  // how much work the blocks of either launch have taken beside their first
  u32 carries;
};

// How a call may cut its sequences.
struct Cutting {
  int at_once;  // about how many segments run at once
  int pieces;   // how many summaries a sequence gets for each share of the work
  int cost;     // of summarising four chunks, in the time of one
  int limit;    // the most cut segments, or zero
};

struct PrefillParams {
  RuleParams rule;
  Schedule* schedule;
  char* carries;
  char* records;
  u32 record_bytes;
  u32 sequence_records;  // how far apart the records of two sequences' first tokens are
  Prompts prompts;       // the others count as padding
  Cutting cutting;
  int scans;
  int mapped;         // the maps are filled in
  TokenView ready_q;  // for prepared chunks: in fp16 and normalised
  TokenView ready_k;
  TensorMap q_map;  // columns, heads, tokens and sequences. Of ready_q, if there is one.
  TensorMap k_map;
  TensorMap ready_k_map;
  TensorMap v_map;
  TensorMap out_map;
};

}  // namespace lathe::delta
