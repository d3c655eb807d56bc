#include "ops/common/serving.h"
#include "ops/delta/calls.h"
#include "ops/delta/panel_maps.h"
#include "ops/delta/rule_checks.h"

namespace lathe::delta {
namespace {

PrefillProblem examine(const lathe_gated_delta_args& args, CheckedRule& rule) {
  const StateFields& fields = rule.fields();
  if (fields.indices.tensor.rank > 1 || fields.write_indices.tensor.rank > 1) {
    reject("indices and write_indices must have one axis: drafts belong to gated_delta_decode");
  }
  if (args.q.rank == 3 && !fields.cu_seqlens.present()) {
    reject("q must have the axes [sequences, length, heads, K], or come with cu_seqlens");
  }
  rule.batch().needs_alignment({"v", args.v});
  rule.batch().needs_alignment({"out", args.out});
  const BatchProblem batch = rule.batch().problem();
  // Empty sequences still have their states copied.
  const std::int64_t tokens = larger<std::int64_t>(batch.rows * batch.tokens, 1);
  return {{batch.sequences, 1, tokens, batch.aligned}, rule.shape(), args.batch_invariant != 0};
}

}  // namespace

PrefillProblem describe_prefill(const lathe_gated_delta_args& args) {
  CheckedRule rule(args, ops::Data::ignored);
  return examine(args, rule);
}

void launch_prefill(jit::Runtime& runtime, const lathe_gated_delta_args& args, CUstream stream) {
  CheckedRule rule(args, ops::Data::needed);
  const PrefillProblem problem = examine(args, rule);
  if (problem.sequences == 0) return;
  const jit::DeviceScope scope(stream, args.q.data);
  const ops::PlannedCall planned(runtime, scope, problem, args.config);
  const PrefillChoice& choice = planned.config();
  rule.batch().overlaps().add_workspace(args.workspace, args.workspace_bytes,
                                        planned.workspace_bytes());

  // The recurrent kernel takes just the first member.
  PrefillParams params{};
  params.rule = rule.params();
  if (choice.recurrent == 0) {
    const WorkspaceLayout layout = lay_out(problem, choice, planned.target());
    const Sequences& all = params.rule.sequences;
    auto* workspace = static_cast<char*>(args.workspace);
    params.schedule = reinterpret_cast<Schedule*>(workspace);
    params.carries = workspace + layout.carries;
    params.records = workspace + layout.records;
    params.sequence_records = all.cu_seqlens.columns != 0 ? 1 : ceil_div(all.tokens, kChunk);
    params.split_limit = layout.split_limit;
    params.share_limit = layout.share_limit;
    if (choice.chunked.moves_boxes()) map_panels(params, problem.shape);
  }
  ops::ReadyLaunches launches;
  planned.make_ready(launches);
  for (std::size_t i = 0; i < planned.launch_count(); ++i) launches[i](&params, stream);
}

}  // namespace lathe::delta
