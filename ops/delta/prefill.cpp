#include "ops/delta/prefill.h"

#include "ops/delta/decode.h"
#include "ops/delta/panel_maps.h"

namespace lathe::delta {
namespace {

using namespace fields;

// clang-format off
constexpr auto kPrefillProblemFields = LATHE_FIELDS(PrefillProblem,
    nested(LATHE_MEMBER(batch), ops::kBatchFields<ops::Counted::tokens, ops::kMaxTokens>),
    nested(LATHE_MEMBER(shape), kShapeFields),
    key(LATHE_MEMBER(batch_invariant), kInvariantHelp).flag());
// clang-format on

constexpr std::array kFormerKnobs{"helpers", "stages", "ahead", "persistent"};

}  // namespace

const ops::Tables Prefill::kTables{
    rule_arguments(), kPrefillProblemFields, kKnobFields, {}, kFormerKnobs};

// Decode's kernel takes just the first member of the params.
PrefillProblem Prefill::check(ops::Call& call, const Args& args, Params& params) {
  CheckedRule rule = check_rule(call, args, params.rule);
  if (args.indices.rank > 1 || args.write_indices.rank > 1)
    reject("indices and write_indices must have one axis: drafts belong to gated_delta_decode");
  need_chunks(rule, call[args.v], call[args.out],
              {call[args.g], call[args.beta], call[args.A_log], call[args.dt_bias]});
  return {rule.batch.problem(), rule.shape, args.batch_invariant != 0};
}

void Prefill::settle(Problem& problem) {
  problem.batch.settle_packed();
  check_heads(problem.shape);
}

std::vector<PrefillProblem> Prefill::extremes(const Problem& problem) {
  std::vector<Problem> problems;
  for (const std::int64_t sequences : telling_sequence_counts(problem.chunks())) {
    problems.push_back({problem.batch.packed(sequences, problem.batch.tokens), problem.shape,
                        problem.batch_invariant});
  }
  return problems;
}

ChunkKnobs Prefill::choose(const Problem& problem, const ops::Card& card) {
  return choose_chunks(problem.chunks(), card.architecture);
}

std::vector<ChunkKnobs> Prefill::candidates(const Problem& problem) {
  return all_chunk_knobs(problem.chunks());
}

ops::Plan Prefill::plan(const Problem& problem, const Config& config, const jit::Target& target) {
  if (config.recurrent == 0) return ChunkPlan(problem.chunks(), config, target).launches();
  // The config for one sequence serves any number, so warm-up need not know it.
  const DecodeProblem one{problem.batch.packed(1, problem.batch.tokens), problem.shape};
  return Decode::plan({problem.batch, problem.shape},
                      Decode::choose(one, {*target.architecture, 1}), target);
}

void Prefill::bind(ops::Call& call, const Problem& problem, const Config& config,
                   const jit::Target& target, Params& params) {
  if (config.recurrent == 0) ChunkPlan(problem.chunks(), config, target).bind(call, params);
}

void Prefill::launch(Params& params, ops::Launches launches, CUstream stream) {
  if (params.mapped != 0) move_panel_maps(params);
  ops::launch_in_turn(params, launches, stream);
}

}  // namespace lathe::delta
