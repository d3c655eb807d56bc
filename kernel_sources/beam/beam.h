// What the host and the beam search kernels agree on.
//
// `scan` streams the logits, and leaves three numbers for each segment of a row. A request's k best
// candidates lie in its k best segments, so one block then reads only those again. No input makes
// the scan slower, and it needs no barrier.
#pragma once

#include "common/types.h"

namespace lathe::beam {

constexpr int kMaxBeams = 1024;
constexpr int kMaxEnds = 16;
constexpr int kMaxVocabulary = 1 << 24;
constexpr int kFewBeams = 256;  // their numbers fit in a byte
constexpr int kRun = 8;         // neighbouring tokens that one thread loads
constexpr int kScanThreads = 128;
constexpr int kSlotThreads = 128;  // of a block that resets or finalizes

// A token and the beam that it follows share 32 bits.
struct Packing {
  int token_bits;

  static constexpr Packing for_beams(int beams) { return {beams <= kFewBeams ? 24 : 22}; }

  constexpr u32 token_mask() const { return (1U << token_bits) - 1; }
  constexpr u32 pack(u32 parent, u32 token) const { return parent << token_bits | token; }
  constexpr u32 parent(u32 packed) const { return packed >> token_bits; }
  constexpr u32 token(u32 packed) const { return packed & token_mask(); }
};

enum class Bias : int { none, before, after };  // the softmax
enum class Stopping : int { heuristic, early, never };

struct ScanConfig {
  int vocabulary;
  DType dtype;
  Bias bias;
  int runs;  // of a segment, for each lane

  constexpr int segment_runs() const { return runs * kWarpSize; }
  constexpr int segment_tokens() const { return segment_runs() * kRun; }
  constexpr int segments() const { return ceil_div(vocabulary, segment_tokens()); }
};

struct alignas(kWordBytes) Summary {
  float most;
  float sum;   // of exp(logit - most)
  float best;  // of the tokens that do not end a hypothesis, with a bias of either kind
  float unused;
};

// ---- A slot of the state: Request, Beam[beams], Hypothesis[beams], Link[max_length][beams]

struct alignas(kWordBytes) Request {
  u32 stamp;  // of a slot that has been reset
  u32 steps;
  int done;
  u32 hypotheses;
  u32 max_steps;
  Stopping stopping;
  float length_penalty;
  float diversity_rate;
  int pooled;
  u32 prompt_length;
  u32 end_count;
  u32 unused;
  int ends[kMaxEnds];      // -1 where there is none
  int excluded[kMaxEnds];  // from the beams: the same with a pool, and else none
};

struct alignas(kWordBytes) Beam {
  float cum;   // -inf if it is dead
  u32 length;  // once it has finished, which only happens without a pool; else 0
  u32 token;
  float score;
};

// A token, and the beam that it follows.
struct alignas(8) Link {
  u32 parent_and_token;
  float log_prob;
};

struct alignas(kWordBytes) Hypothesis {
  float score;
  float cum;
  u32 length;
  u32 steps;  // at which `last` was chosen
  Link last;
  u64 unused;
};

struct SlotLayout {
  int beams;
  int max_length;

  constexpr u32 stamp() const { return 0xbea30001U ^ (beams * 0x01000193U + max_length * 2); }
  constexpr int head_bytes() const {
    return static_cast<int>(sizeof(Request) + beams * (sizeof(Beam) + sizeof(Hypothesis)));
  }
  constexpr i64 bytes() const {
    return round_up<i64>(head_bytes() + i64{max_length} * beams * i64{sizeof(Link)}, kWordBytes);
  }
};

struct SearchConfig {
  ScanConfig scan;
  int k;
  int beams;  // k for a step, and else 1
  int threads;

  static constexpr int kKeyBytes = 16;

  constexpr Packing packing() const { return Packing::for_beams(beams); }
  // Candidates that can be ranked at once. Many beams need the shared memory themselves.
  constexpr int capacity() const { return beams <= kFewBeams ? larger(4 * k, 128) : 2 * k; }
  constexpr int selector_bytes() const { return (1 + capacity() + 2 * k) * kKeyBytes; }
  constexpr int top_bytes() const { return selector_bytes() + kWordBytes; }
  constexpr int step_bytes() const {
    return selector_bytes() + SlotLayout{k, 0}.head_bytes() + (3 * k + 1) * kWordBytes;
  }
};

struct SlotConfig {
  int threads;
};

// Up to three axes, with strides in bytes. It is absent if `data` is null.
struct Table {
  char* data;
  i64 strides[3];
  int wide;  // indices have 64 bits

  constexpr char* at(u64 i, u64 j = 0, u64 k = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2];
  }
};

struct Slots {
  Table state;
  Table slots;
  u32 count;
  SlotLayout layout;
};

// log_softmax_topk has one row for each request, and no state.
struct StepParams {
  Table logits;  // [requests, rows]
  Table bias;
  Summary* summaries;  // [requests, rows, segments]
  u32 requests;
  u32 rows;
  Slots slots;
  Table stop;
  Table tokens;
  Table log_probs;
  Table parents;
  Table cum_log_probs;
  Table done;
  Table log_sum_exp;
  Table indirection;
  u32 positions;  // of the indirection table
};

struct ResetParams {
  Slots slots;
  Table length_penalty;
  Table diversity_rate;
  Table early_stopping;
  Table max_new_tokens;
  Table prompt_lengths;
  Table end_ids;
  Table indirection;
  u32 positions;  // of that table
  u32 end_count;
  int pooled;
};

struct FinalizeParams {
  Slots slots;
  Table tokens;
  Table log_probs;
  Table lengths;
  Table scores;
  Table cum_log_probs;
  Table counts;
  u32 results;
  u32 positions;
  int pad_id;
};

}  // namespace lathe::beam
