// The launches that take sequences through chunks, for prefill and for the backward pass.
#pragma once

#include "delta/prefill/prefill.h"
#include "ops/core/plan.h"
#include "ops/delta/rule.h"

namespace lathe::delta {

struct ChunkKnobs {
  RuleShape shape;
  int wgmma;
  int groups;     // in a block, each with 64 rows of a state
  int prepared;   // the first launch inverts all chunks, and not just those of summaries
  int split;      // see Cutting::pieces; zero leaves long sequences whole
  int recurrent;  // the chunks cannot serve the problem, which goes token by token
};

// clang-format off
inline constexpr auto kKnobFields = LATHE_FIELDS(ChunkKnobs,
    fields::nested(LATHE_MEMBER(shape), kShapeFields),
    fields::knob(LATHE_MEMBER(wgmma)).flag(),
    fields::knob(LATHE_MEMBER(groups)),
    fields::knob(LATHE_MEMBER(prepared)).flag(),
    fields::knob(LATHE_MEMBER(split)),
    fields::derived(LATHE_MEMBER(recurrent)));

inline constexpr auto kPipelineFields = LATHE_FIELDS(PrefillConfig,
    fields::nested(LATHE_MEMBER(shape), kShapeFields),
    fields::derived(LATHE_MEMBER(wgmma)).flag(),
    fields::derived(LATHE_MEMBER(groups)),
    fields::derived(LATHE_MEMBER(helpers)),
    fields::derived(LATHE_MEMBER(stages)),
    fields::derived(LATHE_MEMBER(ahead)),
    fields::derived(LATHE_MEMBER(prepared)).flag(),
    fields::derived(LATHE_MEMBER(summarises)).flag(),
    fields::derived(LATHE_MEMBER(scans)).flag(),
    fields::derived(LATHE_MEMBER(queued)).flag());
// clang-format on

// The batch is packed, since only the device looks at the lengths.
struct ChunkProblem {
  ops::BatchProblem batch;
  RuleShape shape;
  bool may_cut;
  bool scans;

  // How many there may be, as Chunk::number counts them for one head.
  std::int64_t chunk_count() const { return batch.tokens / kChunk + batch.sequences; }
};

// Fills in what Chunk::record and chunk_with need, for the records of a kernel with this config.
void count_records(PrefillParams& params, const PrefillConfig& layout);

bool can_be_chunked(const ChunkProblem& problem);
ChunkKnobs choose_chunks(const ChunkProblem& problem, const jit::Architecture& architecture);
std::vector<ChunkKnobs> all_chunk_knobs(const ChunkProblem& problem);
const char* objection_to(const ChunkKnobs& knobs, const jit::Architecture& architecture);

// Counts of sequences that reach every choice of the rule, on any architecture.
std::vector<std::int64_t> telling_sequence_counts(const ChunkProblem& problem);

class ChunkPlan {
 public:
  ChunkPlan(const ChunkProblem& problem, const ChunkKnobs& knobs, const jit::Target& target);

  ops::Plan launches() const;

  // For a caller that has a kernel of its own for the last launch.
  ops::Plan all_but_last() const;
  const PrefillConfig& last_config() const { return main_; }
  std::int64_t last_blocks() const;

  // The plan's part of the workspace begins at `offset`.
  void bind(ops::Call& call, PrefillParams& params, std::size_t offset = 0) const;

 private:
  bool prepares() const { return knobs_.prepared != 0 || cutting_.limit > 0; }
  std::int64_t record_count() const;
  void add_first_launch(ops::Plan& plan) const;
  std::int64_t blocks_for(const PrefillConfig& config, std::int64_t segments) const;
  std::size_t carries_offset() const;
  std::size_t records_offset() const;
  std::size_t keys_offset() const;
  std::int64_t key_row_bytes() const;

  ChunkProblem problem_;
  ChunkKnobs knobs_;
  jit::Target target_;
  PrefillConfig main_;
  PrefillConfig preparing_;
  Cutting cutting_{};
};

}  // namespace lathe::delta
