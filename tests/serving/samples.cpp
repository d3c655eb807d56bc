#include "tests/serving/samples.h"

#include "ops/tooling/manifest.h"
#include "tests/support/backend.h"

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
      of("layer_norm", R"("hidden": 771, "rows": 5, "weight": "fp32")"),
      of("rms_norm_backward", R"("hidden": 512, "rows": 20, "aligned": false)"),
      of("layer_norm_backward", R"("hidden": 771, "rows": 7)"),
      of("causal_conv1d", R"("channels": 200, "sequences": 3, "silu": true)"),
      of("causal_conv1d", R"("channels": 200, "sequences": 2, "length": 70, "bias": "fp32")"),
      of("gated_delta_decode", rule + R"("sequences": 3)"),
      of("gated_delta_prefill", rule + R"("sequences": 2, "length": 70)"),
      of("mhc_post", streams + R"("tokens": 3)"),
      of("mhc_fused", streams + R"("tokens": 1)"),
      of("mhc_pre", streams + R"("tokens": 20, "streams": 2)"),
      of("mhc_head", streams + R"("tokens": 11, "batch_invariant": true)"),
      of("log_softmax_topk", R"("vocabulary": 3001, "k": 5, "rows": 3, "bias_place": "after")"),
      of("beam_step", R"("vocabulary": 3001, "beams": 4, "requests": 2, "logits": "flat")")};
  if (emulated()) return all;
  all.insert(all.end(),
             {of("rms_norm", R"("hidden": 131072, "rows": 2)"),
              of("rms_norm", R"("hidden": 600000, "rows": 2)"),
              of("layer_norm_backward", R"("hidden": 32768, "rows": 3)"),
              of("rms_norm_backward", R"("hidden": 300000, "rows": 2)"),
              of("gated_delta_prefill", rule + R"("length": 330)"),
              of("gated_delta_prefill", rule + R"("length": 1100)", "split=1"),
              of("gated_delta_prefill", rule + R"("length": 1100)", "split=1,prepared=0"),
              of("gated_delta_prefill", rule + R"("length": 330)", "wgmma=0,groups=1,helpers=1"),
              of("gated_delta_prefill", rule + R"("length": 20)"),
              of("gated_delta_prefill", rule + R"("sequences": 70, "length": 130)"),
              of("mhc_fused", streams + R"("tokens": 300)"),
              of("mhc_fused", R"("hidden": 7168, "tokens": 70, "batch_invariant": true)"),
              of("beam_step", R"("vocabulary": 50257, "beams": 33, "requests": 2)")});
  return all;
}

jit::Settings settings_with(const char* cache_dir, lathe_jit jit, const char* record) {
  lathe_context_options options{};
  options.cache_dir = cache_dir;
  options.jit = jit;
  options.record = record;
  return jit::resolve_settings(options);
}

SampleRun::SampleRun(const Sample& given)
    : sample(given),
      spec(tooling::parse_problem(sample.problem.c_str())),
      plan(spec.op->plan(spec, current_device().target(), config_of(sample))),
      workload(spec.op->workload(spec)),
      data(workload, 2),
      workspace_(plan.workspace_bytes) {}

void SampleRun::call(const std::function<void(const ops::Call&)>& function, jit::Runtime& runtime,
                     CUstream stream) const {
  if (function)
    function({runtime, data.buffers(0), workspace_.data(), plan.workspace_bytes, config_of(sample),
              stream});
}

void SampleRun::restart(jit::Runtime& runtime, CUstream stream) const {
  data.poison_outputs();
  call(workload.restart, runtime, stream);
}

void SampleRun::launch(jit::Runtime& runtime, CUstream stream) const {
  call(workload.run, runtime, stream);
}

bool SampleRun::runs_correctly(jit::Runtime& runtime, CUstream stream) const {
  restart(runtime, stream);
  launch(runtime, stream);
  return data.check_outputs().correct;
}

}  // namespace lathe::test
