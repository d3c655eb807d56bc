#include "tests/serving/samples.h"

#include <set>

#include "ops/core/planning.h"
#include "tests/support/backend.h"
#include "tools/documents/manifest.h"
#include "tools/documents/tuning.h"

namespace lathe::test {
namespace {

const char* config_of(const Sample& sample) {
  return sample.config.empty() ? nullptr : sample.config.c_str();
}

}  // namespace

std::vector<Sample> samples() {
  const auto of = [](const char* op, const std::string& fields, const char* config = "") {
    return Sample{concat(R"({"op": ")", op, R"(", "dtype": "bf16", )", fields, "}"), config};
  };
  const std::string rule =
      concat(R"("key_heads": 1, "value_heads": 2, "key_dim": )", emulated() ? 32 : 128,
             R"(, "value_dim": )", emulated() ? 32 : 128, ", ");
  const std::string streams = emulated() ? R"("hidden": 264, )" : R"("hidden": 4096, )";
  std::vector<Sample> all{
      of("rms_norm", R"("hidden": 1000, "rows": 9, "residual": true, "gate": "silu")"),
      of("rms_norm",
         R"("hidden": 520, "rows": 3, "residual": true, "residual_dtype": "fp32", "out_dtype": "fp16")"),
      of("layer_norm", R"("hidden": 771, "rows": 5, "weight": "fp32")"),
      of("rms_norm", R"("hidden": 640, "rows": 5, "residual": true, "quant": "nvfp4")"),
      of("rms_norm", R"("hidden": 128, "rows": 15, "quant": "int8_token", "quant_heads": 5)"),
      of("rms_norm_backward", R"("hidden": 512, "rows": 20, "aligned": false)"),
      of("layer_norm_backward", R"("hidden": 771, "rows": 7)"),
      of("layer_norm_backward", R"("hidden": 128, "rows": 9, "gate": "silu", "bias": "fp32")"),
      of("causal_conv1d_backward",
         R"("channels": 40, "sequences": 3, "length": 23, "bias": "fp32", "silu": true)"),
      of("causal_conv1d", R"("channels": 200, "sequences": 3, "silu": true)"),
      of("causal_conv1d", R"("channels": 200, "sequences": 2, "length": 70, "bias": "fp32")"),
      of("causal_conv1d",
         R"("channels": 30, "sequences": 2, "length": 71, "width": 8, "channels_first": true)"),
      of("gated_delta_decode", rule + R"("sequences": 3)"),
      of("gated_delta_decode", rule + R"("sequences": 9, "record_dtype": "fp32")"),
      of("gated_delta_decode", rule + R"("sequences": 3, "length": 5, "record_dtype": "bf16")"),
      of("gated_delta_decode", rule + R"("sequences": 3, "length": 5, "channel_decay": true)"),
      {R"({"op": "gated_delta_flush", "key_heads": 1, "value_heads": 2, "key_dim": 32, "value_dim": 40, "sequences": 3})"},
      {R"({"op": "gated_delta_advance", "sequences": 3})"},
      of("gated_delta_prefill", rule + R"("sequences": 2, "length": 70)"),
      of("gated_delta_backward", rule + R"("sequences": 2, "length": 70)"),
      of("gated_delta_layer", rule + R"("sequences": 3)"),
      of("gated_delta_layer",
         rule + R"("sequences": 2, "length": 6, "conv_bias": "fp32", "quant": "mxfp8")"),
      of("gated_delta_layer", rule + R"("sequences": 9, "record_dtype": "fp32")"),
      of("gated_delta_layer",
         rule + R"("sequences": 9, "record_dtype": "bf16", "channel_decay": true)"),
      of("mhc_post", streams + R"("tokens": 3)"),
      of("mhc_fused", streams + R"("tokens": 1)"),
      of("mhc_fused", streams + R"("tokens": 11, "pre_form": "shifted", "comb_form": "none")"),
      of("mhc_head", streams + R"("tokens": 3, "pre_form": "mean", "quant": "fp8_token")"),
      of("mhc_pre", streams + R"("tokens": 20, "streams": 2, "fn_dtype": "fp16")"),
      of("mhc_head", streams + R"("tokens": 11, "batch_invariant": true)"),
      of("mhc_fused", R"("hidden": 72, "tokens": 9, "streams": 3)"),
      of("mhc_fused", R"("hidden": 264, "tokens": 9)", "single=1,splits=1"),
      of("mhc_pre_backward", R"("hidden": 72, "tokens": 9, "streams": 5)"),
      of("mhc_post_backward", R"("hidden": 72, "tokens": 9, "comb_form": "none")"),
      of("mhc_fused_backward", R"("hidden": 264, "tokens": 41)"),
      of("mhc_fused_backward", R"("hidden": 72, "tokens": 9)", "single=0"),
      of("mhc_head_backward", R"("hidden": 72, "tokens": 9, "pre_form": "mean")"),
      of("log_softmax_topk", R"("vocabulary": 3001, "k": 5, "rows": 3, "bias_place": "after")"),
      of("beam_step", R"("vocabulary": 3001, "beams": 4, "requests": 2, "logits": "flat")"),
      {R"({"op": "beam_reset", "requests": 3})"},
      {R"({"op": "beam_finalize", "requests": 3})"}};
  if (emulated()) return all;
  const std::string many_heads =
      R"("key_heads": 32, "value_heads": 32, "key_dim": 128, "value_dim": 64, )";
  all.insert(
      all.end(),
      {of("rms_norm", R"("hidden": 131072, "rows": 2)"),
       of("rms_norm", R"("hidden": 600000, "rows": 2)"),
       of("layer_norm_backward", R"("hidden": 32768, "rows": 3)"),
       of("rms_norm_backward", R"("hidden": 300000, "rows": 2)"),
       of("gated_delta_prefill", rule + R"("length": 330)"),
       of("gated_delta_prefill", rule + R"("length": 1100)", "split=1"),
       // With so many heads, a block prepares one chunk after another.
       of("gated_delta_prefill", many_heads + R"("length": 1600)", "split=1,prepared=0"),
       of("gated_delta_prefill", many_heads + R"("length": 1150, "channel_decay": true)",
          "split=1,prepared=0"),
       of("gated_delta_prefill", rule + R"("length": 330)", "wgmma=0,groups=1"),
       of("gated_delta_prefill", rule + R"("length": 20)"),
       of("gated_delta_prefill", rule + R"("sequences": 90, "length": 3)"),
       of("gated_delta_prefill", rule + R"("length": 1100, "channel_decay": true)"),
       // Under a chunk: initcheck does not see the copy engine store whole ones, which the norm
       // reads.
       of("gated_delta_layer", rule + R"("sequences": 2, "length": 60, "batch_invariant": true)"),
       of("gated_delta_prefill", rule + R"("sequences": 70, "length": 130)"),
       of("gated_delta_layer", rule + R"("sequences": 34, "length": 260, "quant": "fp8_group")"),
       of("gated_delta_backward", rule + R"("length": 1100)", "split=1"),
       of("gated_delta_backward", rule + R"("length": 200, "channel_decay": true)"),
       of("gated_delta_backward", rule + R"("length": 200)", "wgmma=0,groups=1"),
       of("mhc_fused", streams + R"("tokens": 300)"),
       of("mhc_fused", R"("hidden": 7168, "tokens": 70, "batch_invariant": true)"),
       of("mhc_fused", R"("hidden": 7168, "tokens": 300, "quant": "fp8_group")"),
       of("mhc_fused", streams + R"("tokens": 300, "quant": "fp8_token")"),
       of("mhc_pre", streams + R"("tokens": 2, "quant": "fp8_token")"),
       of("beam_step", R"("vocabulary": 50257, "beams": 33, "requests": 2)")});
  return all;
}

std::vector<Sample> smallest_samples() {
  std::vector<Sample> smallest;
  std::set<const ops::Op*> seen;
  for (const Sample& sample : samples()) {
    const ops::Problem problem = tools::parse_problem(sample.problem.c_str());
    if (!seen.insert(&problem.op()).second) continue;
    lathe::Json entry = lathe::Json::parse(problem.entry());
    // The copy engine takes only whole chunks.
    if (problem.op().name == std::string_view("gated_delta_prefill")) entry["length"] = 130;
    smallest.push_back({entry.dump()});
  }
  return smallest;
}

ops::Context context_with(const char* cache_dir, lathe_jit jit, const char* record) {
  lathe_context_options options{};
  options.cache_dir = cache_dir;
  options.jit = jit;
  options.record = record;
  return {jit::Runtime(jit::resolve_settings(options)), {{}, tools::shipped_tuning()}};
}

SampleRun::SampleRun(const Sample& given)
    : sample(given),
      problem(tools::parse_problem(sample.problem.c_str())),
      plan(ops::decide(problem, current_device().target(), {{}, tools::shipped_tuning()},
                       config_of(sample))
               .plan),
      workload(tools::workload_of(problem)),
      data(workload, 2),
      workspace_(plan.workspace_bytes) {}

tools::Views SampleRun::views(int set) const {
  return {workload.buffers, data.buffers(set), workspace_.data(), plan.workspace_bytes,
          config_of(sample)};
}

void SampleRun::restart(ops::Context& context, CUstream stream) const {
  data.poison_outputs();
  for (const tools::Invocation& call : workload.restart(views(0))) call.launch(context, stream);
}

void SampleRun::launch(ops::Context& context, CUstream stream) const {
  invocation().launch(context, stream);
}

bool SampleRun::runs_correctly(ops::Context& context, CUstream stream) const {
  restart(context, stream);
  launch(context, stream);
  return data.check_outputs().correct;
}

}  // namespace lathe::test
