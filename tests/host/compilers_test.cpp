// Other releases of NVRTC, which scripts/setup.sh installs. Each test needs a process of its own,
// with LATHE_NVRTC_LIBRARY naming one of them.
#include <cstdlib>
#include <set>

#include "base/text.h"
#include "jit/compiler.h"
#include "ops/core/op.h"
#include "tests/support/catch.h"
#include "tests/support/context.h"
#include "tests/support/scratch.h"
#include "tools/bench/floor.h"

using namespace lathe;
using namespace lathe::test;

TEST_CASE("every template compiles", "[.][every_template]") {
  // All kernels of these ops, and those of one call for the ops that have many large ones.
  const Json small_ops = Json::parse(R"([
    {"op": ["layer_norm", "rms_norm_backward"], "hidden": 131072, "dtype": "bf16", "residual": true},
    {"op": ["rms_norm", "layer_norm_backward"], "hidden": 100, "dtype": "fp16"},
    {"op": "gated_delta_decode", "key_heads": 1, "value_heads": 2, "key_dim": 8, "value_dim": 8,
     "dtype": "bf16", "record_dtype": "bf16", "channel_decay": [false, true]},
    {"op": "gated_delta_flush", "key_heads": 1, "value_heads": 2, "key_dim": 8, "value_dim": 8},
    {"op": "gated_delta_advance"},
    {"op": ["causal_conv1d", "causal_conv1d_backward"], "channels": 8192, "dtype": "bf16", "silu": true},
    {"op": ["mhc_pre", "mhc_head"], "hidden": 64, "dtype": "fp16", "quant": "fp8_token"},
    {"op": "mhc_pre", "hidden": 64, "dtype": "bf16", "pre_form": "shifted", "comb_form": "none", "eps_outside": true},
    {"op": ["mhc_post", "mhc_fused", "mhc_post_backward", "mhc_fused_backward"], "hidden": 64, "dtype": "bf16", "streams": 3},
    {"op": ["mhc_pre_backward", "mhc_head_backward"], "hidden": 8, "dtype": "fp16", "streams": 2},
    {"op": "rms_norm", "hidden": 64, "dtype": "bf16", "quant": ["int8_token", "nvfp4"]},
    {"op": "beam_step", "vocabulary": 50257, "beams": 4, "dtype": "fp16", "bias_place": "after"},
    {"op": "log_softmax_topk", "vocabulary": 50257, "k": 4, "dtype": "fp32"}])");
  Json calls = Json::parse(R"([
    {"op": "gated_delta_prefill", "length": 8192},
    {"op": "gated_delta_prefill", "length": 100, "sequences": 64, "channel_decay": true},
    {"op": "gated_delta_layer", "length": 256, "sequences": 64},
    {"op": "gated_delta_layer", "length": 100, "sequences": 64, "batch_invariant": true},
    {"op": "gated_delta_backward", "length": 100},
    {"op": "gated_delta_backward", "length": 100, "channel_decay": true}])");
  for (Json& call : calls)
    call.update({{"key_heads", 16}, {"value_heads", 32}, {"key_dim", 128}, {"value_dim", 128}});
  calls.push_back({{"op", "mhc_fused"}, {"hidden", 4096}, {"tokens", 4096}});

  // Between them, the two targets take both sides of every branch on the architecture. The older
  // one's side has nothing that a later release could lack.
  std::vector<const char*> targets{"sm_90"};
  if (jit::nvrtc(jit::kAnyDriver, jit::architecture_named("sm_80")).version.text() == "12.4")
    targets.push_back("sm_80");
  const Scratch folder;
  std::set<std::string> compiled;
  const Json report = Context(folder.path()).warm_up(small_ops, targets);
  for (const Json& entry : report["entries"]) {
    INFO(entry.dump());
    CHECK(entry["status"] == "compiled");
    compiled.insert(entry["op"].get<std::string>());
  }
  for (Json& call : calls) {
    call["dtype"] = "bf16";
    INFO(call.dump());
    for (const char* target : targets) {
      const Json kernels = Context(folder.path()).explain(call, target, nullptr, false)["kernels"];
      CHECK(!kernels.empty());
      for (const Json& kernel : kernels) CHECK(kernel["registers"] > 0);
    }
    compiled.insert(call["op"].get<std::string>());
  }
  for (const ops::Op* op : ops::registry()) {
    INFO(op->name);
    CHECK(compiled.contains(op->name));
  }
  const jit::Architecture& hopper = jit::architecture_named("sm_90");
  const jit::Kernel floor = tools::floor_launch(tools::floor_configs(true).front(), 1).kernel;
  CHECK(!jit::compile(jit::nvrtc(jit::kAnyDriver, hopper), jit::render(floor, hopper))
             .binary.empty());
}

TEST_CASE("of several NVRTCs, each target gets the first that knows it", "[.][nvrtc_choice]") {
  jit::add_nvrtc_path(environment("LATHE_NVRTC_LIBRARY"));
  ::unsetenv("LATHE_NVRTC_LIBRARY");  // NOLINT(concurrency-mt-unsafe): there is one thread
  const auto chosen = [](const char* target) {
    const jit::Architecture& architecture = jit::architecture_named(target);
    const jit::Source source =
        jit::make_source("test", "k", "extern \"C\" __global__ void k() {}", architecture);
    return jit::compile(jit::nvrtc(jit::kAnyDriver, architecture), source).compiler.text();
  };
  CHECK(chosen("sm_120") != "12.4");
  CHECK(chosen("sm_90") == "12.4");
}
