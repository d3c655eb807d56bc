// From a model's config to its manifest, by the rules in config/models.json.
#include <filesystem>

#include "base/dtype.h"
#include "tools/documents/fields.h"
#include "tools/documents/manifest.h"
#include "tools/documents/model_config.h"
#include "tools/tools.h"

namespace lathe::tools {

// config/models.json, embedded at build time.
std::span<const jit::Header> embedded_model_rules();

namespace {

const Json& rules() {
  static const Json& parsed = *new Json(parse_document(embedded_model_rules().front().text));
  return parsed;
}

// The language model of gemma3 calls itself gemma3_text.
const Json& model_of(const ModelConfig& config) {
  const Json& models = rules()["models"];
  for (std::string type : config.types()) {
    if (type.ends_with("_text")) type.resize(type.rfind('_'));
    if (models.contains(type)) return models[type];
  }
  std::string known;
  for (auto model = models.begin(); model != models.end(); ++model) append_item(known, model.key());
  reject("there are no rules for the model_type ", excerpt(config.types().front()),
         ". Known: ", known, ". For another, list its ops in a manifest such as ", kManifestExample,
         ", or run it once with LATHE_RECORD=FILE");
}

void set_dtype(ModelConfig& config, const char* name, const char* given,
               std::initializer_list<const char*> keys) {
  Json value = given == nullptr ? Json() : Json(given);
  for (const char* key : keys) value = value.is_null() ? config.find(key) : value;
  const Field field = fields::key(Member::of<DType>(name, 0), "").of(kReals);
  config.set(name, field.word_for(parse_value(field, value.is_null() ? Json("fp32") : value)));
}

void add_entry(const Json& rule, const ModelConfig& config, Json& entries) {
  Json entry;
  for (auto item = rule.begin(); item != rule.end(); ++item) {
    if (item.key() == "optional") continue;
    const std::optional<Json> value = config.evaluate(*item, rule.contains("optional"));
    if (!value) return;
    entry[item.key()] = *value;
  }
  entry.emplace("dtype", config.find("dtype"));
  entries.push_back(entry);
}

// What autograd calls for a norm, with its parameters trained or frozen.
void add_gradients(Json entry, Json& entries) {
  const std::string op = entry["op"].is_string() ? entry["op"] : "";
  if (!op.ends_with("_norm")) return;
  entry.erase("rounding");
  if (entry.erase("gate") > 0) {
    // The backward kernel has no gate, so that part is done around it, in fp32.
    entry["weight"] = entry["dtype"];
    entry["dtype"] = "fp32";
    entries.push_back(entry);
  }
  entry["op"] = op + "_backward";
  entries.push_back(entry);
  entry["dweight"] = "none";
  if (op == "layer_norm") entry["dbias"] = "none";
  entries.push_back(entry);
}

Json derive(const lathe_manifest& file, const lathe_model_args& args) {
  ModelConfig config(file);
  const Json& model = model_of(config);
  config.add_defaults(model["defaults"]);
  config.set("tp", larger(args.tensor_parallel, 1));
  set_dtype(config, "dtype", args.dtype, {"dtype", "torch_dtype"});
  set_dtype(config, "state_dtype", args.state_dtype, {"mamba_ssm_dtype"});

  Json entries = Json::array();
  for (const Json& part : model["parts"]) {
    for (const Json& rule : rules()["parts"][part.get<std::string>()])
      add_entry(rule, config, entries);
  }
  for (std::size_t i = 0, count = entries.size(); args.training != 0 && i < count; ++i)
    add_gradients(entries[i], entries);
  if (args.beams > 0) {
    if (!model.value("decodes", true))
      reject("this model does not decode, so it has no beam search");
    // Many engines widen the logits first.
    const Json dtypes =
        config.find("dtype") == "fp32" ? Json("fp32") : Json::array({"=dtype", "fp32"});
    add_entry({{"op", "beam_step"},
               {"vocabulary", "=vocab_size"},
               {"beams", args.beams},
               {"dtype", dtypes}},
              config, entries);
  }
  Json manifest{{"version", kManifestVersion}, {"ops", entries}};
  const std::string text = manifest.dump();
  const lathe_manifest derived{"its manifest", text.c_str()};
  read_manifests(&derived, 1);
  return manifest;
}

}  // namespace

Json model_manifest(const lathe_model_args& args) {
  if (args.tensor_parallel < 0 || args.beams < 0)
    reject("tensor_parallel and beams must not be negative");
  std::filesystem::path path = args.config.path == nullptr ? "config" : args.config.path;
  std::error_code unused;
  if (args.config.text == nullptr && std::filesystem::is_directory(path, unused))
    path /= "config.json";
  Json manifest;
  at_place(path, [&] {
    manifest =
        derive({args.config.path == nullptr ? nullptr : path.c_str(), args.config.text}, args);
  });
  return manifest;
}

}  // namespace lathe::tools
