// The layer's prompts go through the convolution, prefill and a norm, by way of the workspace.
#include "ops/delta/layer.h"

namespace lathe::delta {
namespace {

conv::ConvProblem convolution_of(const LayerProblem& problem) {
  return {problem.batch, problem.options.convolution(problem.shape.rule()), 0};
}

ChunkPlan chunks_of(const LayerProblem& problem, const jit::Target& target) {
  // The workspace is aligned, whatever x is.
  ChunkProblem chunks = problem.chunks();
  chunks.batch.aligned = 1;
  return {chunks, choose_chunks(chunks, *target.architecture), target};
}

// Its blocks must hold whole heads. Their two halves then go token by token together if one was too
// noisy, which would give a sequence other bits than it has in a smaller batch. And a single token
// costs there what a few chunks gain, so the sequences must be long on average. With a decay for
// each channel, that kernel spills and is not known to gain.
bool takes_the_norm(const PrefillConfig& prefill, const LayerProblem& problem) {
  constexpr std::int64_t kLeastMeanLength = 4 * kChunk;
  return prefill.groups == 2 && prefill.row_blocks() == 1 && problem.batch_invariant == 0 &&
         prefill.shape.channel_decay == 0 &&
         problem.batch.all_tokens() >= kLeastMeanLength * problem.batch.sequences;
}

// The workspace has the convolved rows, the rule's results, and then prefill's own part.
struct Rows {
  std::int64_t row_bytes;
  std::int64_t result_bytes;
  std::int64_t tokens;

  explicit Rows(const LayerProblem& problem)
      : row_bytes(std::int64_t{2} * convolution_of(problem).shape.channels),
        result_bytes(std::int64_t{2} * problem.shape.value_heads * problem.shape.value_dim),
        tokens(problem.batch.all_tokens()) {}

  std::size_t results_offset() const { return round_up<std::size_t>(tokens * row_bytes, 128); }
  std::size_t end() const {
    return round_up<std::size_t>(results_offset() + tokens * result_bytes, 128);
  }
};

}  // namespace

ops::Plan plan_prompts(const LayerProblem& problem, const jit::Target& target) {
  const conv::ConvProblem convolution = convolution_of(problem);
  const ChunkPlan rule = chunks_of(problem, target);
  const PrefillConfig& last = rule.last_config();
  const bool normalises = takes_the_norm(last, problem);
  const ops::Plan chunks = normalises ? rule.all_but_last() : rule.launches();
  const HeadNormConfig norm{problem.shape.rule(), problem.options};
  ops::Plan plan;
  plan.workspace_bytes = Rows(problem).end() + chunks.workspace_bytes;
  plan.add_all(conv::Conv::plan(convolution,
                                conv::Conv::choose(convolution, {*target.architecture, 1}), target),
               offsetof(LayerAndPromptParams, convolution));
  plan.add_all(chunks, offsetof(LayerAndPromptParams, rule));
  const std::int64_t heads = problem.batch.tokens * problem.shape.value_heads;
  if (normalises) {
    plan.add({Layer::kNormalisedPrefillKernel,
              NormalisedPrefillConfig{last, problem.options},
              {.threads = last.threads(), .shared_bytes = last.shared_bytes()}},
             rule.last_blocks());
  } else if (heads > 0) {
    plan.add(
        {Layer::kNormKernel, norm, {.threads = HeadNormConfig::kThreads, .resident_blocks = 3}},
        problem.batch.rows * ceil_div<std::int64_t>(heads, norm.heads_per_block()));
  }
  return plan;
}

void bind_prompts(ops::Call& call, const LayerProblem& problem, const jit::Target& target,
                  LayerAndPromptParams& params) {
  const Rows rows(problem);
  const LayerShape& shape = problem.shape;
  RuleParams& rule = params.rule.rule;
  const std::int64_t length = rule.sequences.cu_seqlens.columns != 0 ? 0 : problem.batch.tokens;
  const auto place = [&](TokenView& view, std::size_t offset, std::int64_t token_bytes,
                         int head_size) {
    view = {nullptr, length * token_bytes, token_bytes, std::int64_t{2} * head_size};
    call.point_into_workspace(view.data, offset);
  };
  const std::size_t key_bytes = std::size_t{2} * shape.key_heads * shape.key_dim;
  place(params.convolution.out, 0, rows.row_bytes, 1);
  place(rule.q, 0, rows.row_bytes, shape.key_dim);
  place(rule.k, key_bytes, rows.row_bytes, shape.key_dim);
  place(rule.v, 2 * key_bytes, rows.row_bytes, shape.value_dim);
  place(rule.out, rows.results_offset(), rows.result_bytes, shape.value_dim);
  place(params.layer.results, rows.results_offset(), rows.result_bytes, shape.value_dim);
  chunks_of(problem, target).bind(call, params.rule, rows.end());
}

}  // namespace lathe::delta
