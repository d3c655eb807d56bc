// Seeded mutations of what users and disks hand over. scripts/sanitize.sh runs them under ASan too.
#include <random>

#include "cache/entry.h"
#include "ops/core/planning.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"
#include "tools/documents/manifest.h"
#include "tools/documents/tuning.h"
#include "tools/tools.h"

using namespace lathe;
using namespace lathe::test;

namespace {

// Most changes swap a value for another, so that the text stays JSON and gets past the parser.
std::string mutated(std::string text, std::mt19937& random) {
  static const std::vector<std::string> values{"0",
                                               "-1",
                                               "1",
                                               "3",
                                               "8",
                                               "1e308",
                                               "4096.0",
                                               "0.5",
                                               "2147483648",
                                               "18446744073709551615",
                                               "Infinity",
                                               "NaN",
                                               "null",
                                               "true",
                                               "[]",
                                               "{}",
                                               "[[1]]",
                                               "[1, 2, 8, 16]",
                                               R"("")",
                                               R"("same")",
                                               R"("none")",
                                               R"("fp64")",
                                               R"("=tp")",
                                               R"("\u0000")",
                                               R"("mhc_head")",
                                               R"("beam_reset")",
                                               R"("x;//")",
                                               "1048576"};
  for (int changes = 1 + static_cast<int>(random() % 2); changes > 0; --changes) {
    const std::size_t at = random() % (text.size() + 1);
    const std::size_t colon = text.find(": ", at);
    if (random() % 4 != 0 && colon != std::string::npos) {
      text.replace(colon + 2, text.find_first_of(",}", colon) - colon - 2,
                   values[random() % values.size()]);
    } else {
      text.replace(at, random() % 4, random() % 3, static_cast<char>(random()));
    }
  }
  return text;
}

// Each is taken or refused as a wrong argument.
template <class Read>
void fuzz(const std::string& seed, int rounds, const Read& read) {
  read(seed);
  std::mt19937 random(1);
  int taken = 0;
  for (int round = 0; round < rounds; ++round) {
    const std::string text = mutated(seed, random);
    CAPTURE(text);
    try {
      read(text);
      ++taken;
    } catch (const Error& error) {
      REQUIRE(error.status() == LATHE_ERROR_INVALID_ARGUMENT);
    }
  }
  CHECK((taken > rounds / 100 && taken < rounds));
}

}  // namespace

TEST_CASE("the entry reader, also behind a right checksum", "[fuzz]") {
  const std::string whole =
      cache::encode({cache::hash("a"), {13, 0}, {}, "sm_90", "op", "name", "binary"});
  std::mt19937 random(1);
  int taken = 0;
  for (int round = 0; round < 50000; ++round) {
    std::string bytes = whole.substr(0, whole.size() - sizeof(cache::Key));
    for (int changes = 0; changes <= round % 3; ++changes)
      bytes.replace(random() % bytes.size(), random() % 5, random() % 5,
                    static_cast<char>(round % 2 == 0 ? random() : 255));
    const cache::Key checksum = cache::hash(bytes);
    bytes.append(reinterpret_cast<const char*>(&checksum), sizeof(checksum));
    const std::optional<cache::Entry> entry = cache::decode(bytes);
    if (entry && cache::encode(*entry) != bytes)
      FAIL("round " << round << " is read as another entry");
    taken += entry ? 1 : 0;
  }
  CHECK(taken > 100);
}

TEST_CASE("manifests, down to their kernels' source", "[fuzz]") {
  const std::string entry = GENERATE(
      R"("ops": [{"op": ["rms_norm", "layer_norm_backward"], "hidden": [64, 4099], "dtype": "bf16", "weight": "fp32", "aligned": false}])",
      R"("ops": [{"op": ["gated_delta_prefill", "gated_delta_decode"], "key_heads": 2, "value_heads": 4, "key_dim": 64, "value_dim": 128, "dtype": "bf16", "state_dtype": "fp32"}])",
      R"("ops": [{"op": "causal_conv1d", "channels": 100, "width": 3, "dtype": "fp16", "bias": "fp32"}])",
      R"("ops": [{"op": "mhc_fused", "hidden": 4096, "streams": 2, "dtype": "bf16", "config": "ahead=2"}])",
      R"("ops": [{"op": "beam_step", "vocabulary": 50257, "beams": 4, "dtype": "fp16", "bias_place": "after"}])",
      R"("templates": [{"entry": "k", "text": "x", "headers": [{"name": "a.h", "text": "y"}], "constants": [{"name": "N", "type": "int32", "value": 4}, {"name": "E", "type": "fp32", "value": 0.5}]}])");
  const jit::Architecture& architecture = jit::architecture_named("sm_90");
  fuzz(R"({"version": 1, )" + entry + "}", 1000, [&](const std::string& text) {
    const lathe_manifest file{nullptr, text.c_str()};
    const tools::Manifest manifest = tools::read_manifests(&file, 1);
    for (const tools::ManifestEntry& read : manifest.entries)
      jit::render(
          ops::kernels_of(read.problem, architecture, {{}, tools::shipped_tuning()}, read.forced())
              .back(),
          architecture);
    for (const jit::UserTemplate& custom : manifest.templates) custom.source(architecture);
  });
}

TEST_CASE("models' configs", "[fuzz]") {
  fuzz(
      R"({"model_type": "qwen3_5", "dtype": "bfloat16", "vision_config": {"hidden_size": 1152}, "text_config":
           {"hidden_size": 5120, "linear_num_key_heads": 16, "linear_key_head_dim": 128, "vocab_size": 1000}})",
      1000, [](const std::string& text) {
        tools::model_manifest(
            {0, {nullptr, text.c_str()}, nullptr, nullptr, 2, 4, 1, {}, nullptr, nullptr});
      });
}

TEST_CASE("tuning files", "[fuzz]") {
  const Scratch folder;
  jit::Binaries binaries(
      {.store = {}, .log_level = LATHE_LOG_OFF, .tuning = folder / "tuning.json"});
  fuzz(read_text(LATHE_SOURCE_DIR "/tests/host/data/tuning-v1.json"), 1000,
       [&](const std::string& text) {
         write_text(folder / "tuning.json", text);
         tools::read_tuning(binaries);
       });
}
