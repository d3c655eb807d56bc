// Real cubins, from the real NVRTC, with no GPU.
#include "cache/store.h"
#include "jit/compiler.h"
#include "tests/support/catch.h"
#include "tests/support/context.h"
#include "tests/support/scratch.h"

using namespace lathe;
using namespace lathe::test;

namespace {

// sm_89 differs from sm_86 only where it quantises.
const std::vector<const char*> kDesktopTargets{"sm_80", "sm_86", "sm_90", "sm_100", "sm_120"};

void check_no_spills(const char* ops, const std::vector<const char*>& targets) {
  const Scratch folder;
  const Json report = Context(folder.path()).warm_up(Json::parse(ops), targets);
  CHECK(report["compiled"] == report["kernels"]);
  CHECK(report["kernels"] >= targets.size());
  for (const Json& entry : report["entries"]) {
    INFO(entry.dump());
    REQUIRE(entry["status"] == "compiled");
    CHECK(entry["registers"] > 0);
    CHECK(entry["spill_bytes"] == 0);
    CHECK(entry["stack_bytes"] == 0);
  }
  for (const auto& file : std::filesystem::recursive_directory_iterator(folder.path())) {
    if (file.is_regular_file())
      CHECK(cache::decode(read_text(file))->binary.starts_with("\177ELF"));
  }
}

// All kernels of a prefill take half a minute to compile, and those of one call a few seconds.
void check_no_spills_in_call(const char* problem, const std::vector<const char*>& targets) {
  for (const char* target : targets) {
    const Json report = Context("").explain(Json::parse(problem), target, nullptr, false);
    CHECK(!report["kernels"].empty());
    for (const Json& kernel : report["kernels"]) {
      INFO(target << ": " << kernel.dump());
      CHECK(kernel["registers"] > 0);
      CHECK(kernel["spill_bytes"] == 0);
      CHECK(kernel["stack_bytes"] == 0);
    }
  }
}

}  // namespace

TEST_CASE("every target compiles without spills", "[cubins]") {
  check_no_spills(R"([
    {"op": ["rms_norm", "layer_norm_backward"], "hidden": [128, 4096, 4099, 131072], "dtype": "bf16"}])",
                  kDesktopTargets);
  check_no_spills(R"([
    {"op": ["layer_norm", "rms_norm_backward"], "hidden": [768, 7168], "dtype": ["fp16", "fp32"], "residual": true},
    {"op": "rms_norm", "hidden": 128, "dtype": "bf16", "gate": "silu", "rounding": "twice"},
    {"op": ["layer_norm", "layer_norm_backward"], "hidden": 1000, "dtype": "fp64"}])",
                  {"sm_80", "sm_90", "sm_120"});
}

TEST_CASE("the norms' quantised outputs do not spill", "[cubins]") {
  check_no_spills(R"([{"op": "rms_norm", "hidden": 4096, "dtype": "bf16", "residual": true,
                       "quant": ["fp8_group", "int8_token", "nvfp4"]},
    {"op": "rms_norm", "hidden": 128, "dtype": "bf16", "gate": "silu", "quant": "fp8_token",
     "quant_heads": [32, 128]}])",
                  {"sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"});
}

TEST_CASE("the options that need the most registers do not spill", "[cubins]") {
  check_no_spills(R"([
    {"op": "layer_norm", "hidden": [100, 4099, 16384, 65537], "dtype": ["bf16", "fp64"], "weight": "fp32",
     "residual": true, "gate": "silu_before", "batch_invariant": [false, true]},
    {"op": "layer_norm_backward", "hidden": [100, 4099, 16384, 65537], "dtype": ["bf16", "fp64"],
     "weight": "fp32", "residual": true, "batch_invariant": [false, true]}])",
                  {"sm_90"});
}

TEST_CASE("decode and the convolution do not spill", "[cubins]") {
  check_no_spills(R"([
    {"op": "gated_delta_decode", "key_heads": 16, "value_heads": 32, "key_dim": 128, "value_dim": 128, "dtype": "bf16"},
    {"op": "causal_conv1d", "channels": 8192, "dtype": "bf16", "silu": true}])",
                  kDesktopTargets);
  check_no_spills(R"([
    {"op": "gated_delta_decode", "key_heads": 2, "value_heads": 6, "key_dim": [64, 96, 256], "value_dim": 192,
     "dtype": "fp16", "state_dtype": "bf16"},
    {"op": "gated_delta_decode", "key_heads": 2, "value_heads": 6, "key_dim": 500, "value_dim": 100, "dtype": "fp32"},
    {"op": "causal_conv1d", "channels": 1000, "dtype": ["fp16", "fp32"], "weight": "fp32", "bias": "fp32",
     "silu": true, "aligned": false}])",
                  {"sm_80", "sm_90"});
}

TEST_CASE("the gradients of gates and of the convolution do not spill", "[cubins]") {
  check_no_spills(R"([
    {"op": "rms_norm_backward", "hidden": [128, 4099], "dtype": "bf16", "gate": ["silu", "silu_before"]},
    {"op": "layer_norm_backward", "hidden": [4096, 131072], "dtype": "bf16", "gate": "silu", "bias": "fp32",
     "residual": true},
    {"op": "causal_conv1d_backward", "channels": 8192, "width": [4, 8], "dtype": "bf16", "silu": true}])",
                  {"sm_90"});
}

TEST_CASE("the fused layer does not spill", "[cubins]") {
  check_no_spills(R"([{"op": "gated_delta_layer", "key_heads": 16, "value_heads": [32, 48],
                       "key_dim": 128, "value_dim": 128, "dtype": "bf16"}])",
                  {"sm_80", "sm_90", "sm_120"});
  check_no_spills_in_call(R"({"op": "gated_delta_layer", "key_heads": 16, "value_heads": 32,
    "key_dim": 128, "value_dim": 128, "dtype": "bf16", "sequences": 8, "length": 256})",
                          {"sm_90"});
}

TEST_CASE("replay does not spill", "[cubins]") {
  check_no_spills(
      R"([{"op": ["gated_delta_decode", "gated_delta_layer"], "key_heads": 16, "value_heads": 32,
                       "key_dim": 128, "value_dim": 128, "dtype": "bf16", "record_dtype": ["fp32", "bf16"]}])",
      {"sm_90"});
}

TEST_CASE("a decay for each channel does not spill", "[cubins]") {
  check_no_spills(R"([{"op": ["gated_delta_decode", "gated_delta_layer"], "key_heads": 32,
    "value_heads": 32, "key_dim": 128, "value_dim": 128, "dtype": "bf16", "channel_decay": true,
    "record_dtype": ["none", "fp32"]}])",
                  {"sm_90"});
  check_no_spills_in_call(R"({"op": "gated_delta_prefill", "key_heads": 32, "value_heads": 32,
    "key_dim": 128, "value_dim": 128, "dtype": "bf16", "channel_decay": true, "length": 2048})",
                          {"sm_90"});
}

TEST_CASE("prefill does not spill", "[cubins]") {
  check_no_spills(R"([{"op": "gated_delta_prefill", "key_heads": 16, "value_heads": 32,
                       "key_dim": 128, "value_dim": 128, "dtype": "bf16"}])",
                  {"sm_90"});
  check_no_spills_in_call(R"({"op": "gated_delta_prefill", "key_heads": 16, "value_heads": 32,
    "key_dim": 128, "value_dim": 128, "dtype": "bf16", "sequences": 1, "length": 8192})",
                          {"sm_80", "sm_86", "sm_100", "sm_120"});
  check_no_spills_in_call(
      R"({"op": "gated_delta_prefill", "key_heads": 2, "value_heads": 6, "key_dim": 96,
    "value_dim": 192, "dtype": "fp16", "state_dtype": "bf16", "sequences": 1, "length": 8192})",
      {"sm_80", "sm_90"});
  // Without wgmma, a prefill with keys this wide spills a few registers.
  check_no_spills_in_call(R"({"op": "gated_delta_prefill", "key_heads": 2, "value_heads": 4,
    "key_dim": 256, "value_dim": 256, "dtype": "bf16", "sequences": 1, "length": 8192})",
                          {"sm_90"});
}

TEST_CASE("the kernels of mHC and beam search do not spill", "[cubins]") {
  check_no_spills(R"([{"op": "mhc_fused", "hidden": 4096, "dtype": "bf16"},
    {"op": "beam_step", "vocabulary": 50257, "beams": 4, "dtype": "fp16"}])",
                  kDesktopTargets);
  check_no_spills(
      R"([{"op": ["mhc_pre", "mhc_post", "mhc_fused", "mhc_head"], "hidden": 4096, "dtype": "fp16"},
    {"op": "mhc_fused_backward", "hidden": 4096, "dtype": "bf16"},
    {"op": "mhc_fused", "hidden": [5120, 7168], "streams": [2, 4], "dtype": "bf16"},
    {"op": "beam_step", "vocabulary": 151936, "beams": 128, "dtype": ["bf16", "fp32"], "bias_place": "after"},
    {"op": "log_softmax_topk", "vocabulary": 151936, "k": 50, "dtype": "bf16", "bias_place": ["none", "before"]}])",
      {"sm_90"});
}

TEST_CASE("the kernels for other layouts and dtypes do not spill", "[cubins]") {
  check_no_spills(R"([
    {"op": ["rms_norm", "layer_norm_backward"], "hidden": [128, 4099], "dtype": "bf16", "three_strides": true},
    {"op": "layer_norm", "hidden": [4099, 7168, 131072], "dtype": "bf16", "residual": true,
     "residual_dtype": "fp32", "out_dtype": "fp32"},
    {"op": "causal_conv1d", "channels": 8192, "dtype": ["bf16", "fp32"], "width": [4, 8], "bias": "fp32",
     "silu": true, "channels_first": [false, true]},
    {"op": "mhc_fused", "hidden": 4096, "dtype": "bf16", "fn_dtype": "bf16"},
    {"op": "beam_step", "vocabulary": 8192, "beams": 1024, "dtype": "bf16"}])",
                  {"sm_90"});
}

TEST_CASE("Jetsons and cards that lathe does not know have kernels", "[cubins]") {
  const Scratch folder;
  const Json ops = Json::parse(R"([{"op": "rms_norm", "hidden": 4096, "dtype": "bf16"}])");
  const Json report = Context(folder.path()).warm_up(ops, {"sm_87", "sm_110", "sm_199"});
  CHECK(report["targets"].size() == 3);
  CHECK(report["compiled"] == report["kernels"]);
}

TEST_CASE("a card that NVRTC does not know gets PTX", "[cubins]") {
  const auto compile = [](const char* text) {
    const jit::Architecture& future = jit::architecture_named("sm_199");
    return jit::compile(jit::nvrtc(jit::kAnyDriver, future),
                        jit::make_source("test", "k", text, future));
  };
  const std::string ptx = compile("extern \"C\" __global__ void k(int* p) { *p = 1; }").binary;
  CHECK(ptx.find(".target sm_90\n") != std::string::npos);
  CHECK(ptx.back() == '\0');
  CHECK_THROWS_WITH(compile("__global__ void k(int* p) { *p = 1; }"), Catch::Contains("extern"));
}

TEST_CASE("a spill is reported", "[cubins]") {
  const jit::Source source = jit::make_source("test", "crowded", R"(
    extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* data) {
      float values[100];
      #pragma unroll
      for (int i = 0; i < 100; ++i) values[i] = data[i];
      #pragma unroll
      for (int i = 0; i < 100; ++i) data[i] = values[99 - i];
    })",
                                              jit::architecture_named("sm_90"));
  const cache::Resources resources =
      jit::compile(jit::nvrtc(jit::kAnyDriver, *source.architecture), source).resources;
  CHECK(resources.registers == 32);
  CHECK(resources.spill_bytes > 0);
  CHECK(resources.stack_bytes > 0);
}
