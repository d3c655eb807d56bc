// From a model's config to its manifest, by the rules in config/models.json.
#include <algorithm>
#include <filesystem>

#include "base/dtype.h"
#include "base/text.h"
#include "tools/documents/checkpoint.h"
#include "tools/documents/fields.h"
#include "tools/documents/manifest.h"
#include "tools/documents/model_rules.h"
#include "tools/tools.h"

namespace lathe::tools {

namespace {

Json dtype_word(const char* name, const Json& value) {
  const Field field = fields::key(Member::of<DType>(name, 0), "").of(kReals);
  return field.word_for(parse_value(field, value));
}

// The one that transformers would load the model in. The folder may be empty.
Json loaded_dtype(const ModelConfig& config, const std::filesystem::path& folder) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    const Json value = config.find(key);
    if (!value.is_null() && value != "auto") return value;
  }
  if (const std::optional<std::string> stored = checkpoint_dtype(folder)) return *stored;
  // What is not quantised in such a model is nearly always in bf16.
  return config.find("quantization_config").is_null() ? "fp32" : "bf16";
}

// Empty for none.
std::string engine_of(const lathe_model_args& args) {
  if (args.engine == nullptr) return "";
  const std::string engine = folded(args.engine);
  const std::vector<std::string_view> known{"vllm", "sglang"};
  if (std::ranges::count(known, engine) == 0) reject_unknown("engine", engine, known);
  if (args.beams > 0 || args.training != 0) reject("an engine's plug-in has no beams or training");
  return engine;
}

void set_choices(ModelConfig& config, const lathe_model_args& args,
                 const std::filesystem::path& folder) {
  config.set("tp", larger(args.tensor_parallel, 1));
  config.set("dtype", dtype_word("dtype", args.dtype == nullptr ? loaded_dtype(config, folder)
                                                                : Json(args.dtype)));
  const Json named =
      args.state_dtype == nullptr ? config.find("mamba_ssm_dtype") : Json(args.state_dtype);
  const Json usual = engine_of(args) == "vllm" ? config.find("dtype") : Json("fp32");
  const Json state = dtype_word("state_dtype", named.is_null() ? usual : named);
  // The engines follow the config, and transformers keeps its states in fp32.
  const bool needs_both = args.state_dtype == nullptr && args.engine == nullptr && state != "fp32";
  config.set("state_dtype", needs_both ? Json::array({state, "fp32"}) : state);
  config.set("record_dtype",
             args.record_dtype == nullptr ? Json() : dtype_word("record_dtype", args.record_dtype));
  const Json gate = config.find("output_gate_type");
  config.set("output_gate_type", gate == "sigmoid" ? gate : Json("silu"));
}

// Replay's flush and cursors never see the activations.
bool takes_dtype(const Json& entry) {
  const Json name = entry.value("op", Json());
  return std::ranges::none_of(ops::registry(), [&](const ops::Op* op) {
    return name == op->name &&
           std::ranges::count(op->fields, std::string_view("dtype"), &Field::name) == 0;
  });
}

std::optional<Json> entry_of(const Json& rule, const ModelConfig& config) {
  if (rule.contains("unless") && !config.find(folded(text_at(rule, "unless"))).is_null())
    return std::nullopt;
  if (rule.contains("if") && config.find(folded(text_at(rule, "if"))).is_null())
    return std::nullopt;
  const bool is_optional = rule.contains("optional") && rule["optional"] != false;
  Json entry;
  for (auto item = rule.begin(); item != rule.end(); ++item) {
    const bool is_for_rules = item.key() == "optional" || item.key() == "if" ||
                              item.key() == "unless" || item.key() == "if_quantised" ||
                              item.key() == "if_servable";
    if (is_for_rules || is_comment(item.key())) continue;
    const std::optional<Json> value = config.evaluate(*item, is_optional);
    if (!value) return std::nullopt;
    entry[item.key()] = *value;
  }
  if (takes_dtype(entry)) entry.emplace("dtype", config.find("dtype"));
  return entry;
}

// A guess may be past an op's limits. A patched model then runs its own code there.
bool is_servable(const Json& entry) {
  try {
    check_manifest(Json{{"version", kManifestVersion}, {"ops", Json::array({entry})}}.dump(), {});
    return true;
  } catch (const Error&) {
    return false;
  }
}

Json with(Json object, const Json& members) {
  object.update(members);
  return object;
}

// What autograd calls for an entry's ops, with their parameters trained or frozen.
std::vector<Json> gradient_entries(Json entry) {
  std::vector<Json> entries;
  if (entry.contains("quant")) return entries;
  entry.erase("rounding");
  for (const Json& name : entry["op"].is_array() ? entry["op"] : Json::array({entry["op"]})) {
    const std::string op = folded(name.get<std::string>());
    const auto add = [&](const Json& keys) {
      entries.push_back(with(with(entry, {{"op", op + "_backward"}}), keys));
    };
    if (op.ends_with("_norm")) {
      add(Json::object());
      add(op == "layer_norm" ? Json{{"dweight", "none"}, {"dbias", "none"}}
                             : Json{{"dweight", "none"}});
    }
    if (op == "causal_conv1d") add({{"frozen", {false, true}}});
    if (op.starts_with("mhc_")) add(Json::object());
    if (op == "gated_delta_prefill") add({{"op", "gated_delta_backward"}});
  }
  return entries;
}

// An entry for each width, so that a wrong guess at one costs no other.
std::vector<Json> by_width(const Json& entry) {
  const Json widths = entry.value("hidden", Json());
  if (!widths.is_array()) return {entry};
  std::vector<Json> entries;
  for (const Json& width : widths) entries.push_back(with(entry, {{"hidden", width}}));
  return entries;
}

// The rule's entry once more for each of the model's formats that it may have, and has kernels for.
std::vector<Json> quantised_entries(const Json& rule, const ModelConfig& config) {
  std::vector<Json> entries;
  if (!rule.contains("if_quantised")) return entries;
  const Json& keys = rule["if_quantised"];
  if (!keys.is_object()) reject("\"if_quantised\" must be an object");
  for (const Json& format : config.formats()) {
    if (keys.value("quant", format["quant"]) != format["quant"]) continue;
    const std::optional<Json> entry = entry_of(with(with(rule, keys), format), config);
    for (const Json& one : entry ? by_width(*entry) : std::vector<Json>()) {
      if (is_servable(one)) entries.push_back(one);
    }
  }
  return entries;
}

Json derive(const lathe_manifest& file, const ModelRules& rules, const lathe_model_args& args) {
  ModelConfig config(file);
  const ModelRules::Match match = rules.match(config);
  const Json& model = match.model;
  config.add_defaults(model.value("defaults", Json::object()));
  const bool is_file = file.text == nullptr;
  set_choices(config, args, is_file ? std::filesystem::absolute(file.path).parent_path() : "");

  Json parts = model["parts"];
  if (match.is_nested) parts.push_back("any_tower");
  Json entries = Json::array();
  const auto add = [&](const Json& entry) {
    if (std::find(entries.begin(), entries.end(), entry) == entries.end()) entries.push_back(entry);
  };
  for (const Json& part : parts) {
    const std::string name = folded(part.get<std::string>());
    for (const Json& rule : rules.entries_of(name, engine_of(args))) {
      const std::optional<Json> entry = entry_of(rule, config);
      for (const Json& one : entry ? by_width(*entry) : std::vector<Json>()) {
        const bool may_go = match.is_inferred || rule.value("if_servable", Json()) == true;
        if (!may_go || is_servable(one)) add(one);
      }
      std::ranges::for_each(quantised_entries(rule, config), add);
    }
  }
  if (match.is_inferred && entries.empty()) {
    reject(
        "no rule names this model, and it has no key for its width, such as hidden_size. Give "
        "rules of your own, list its ops in a manifest such as ",
        kManifestExample, ", or run it once with LATHE_RECORD=FILE");
  }
  if (entries.empty()) reject("the rules for this model give it no op");
  const auto check = [](const Json& document) {
    const std::string text = document.dump();
    const lathe_manifest derived{"its manifest", text.c_str()};
    read_manifests(&derived, 1);
  };
  if (args.training != 0) check({{"version", kManifestVersion}, {"ops", entries}});
  for (std::size_t i = 0, count = entries.size(); args.training != 0 && i < count; ++i)
    std::ranges::for_each(gradient_entries(entries[i]), add);
  if (args.beams > 0) {
    if (!model.value("decodes", true))
      reject("this model does not decode, so it has no beam search");
    // Many engines widen the logits first.
    const Json dtypes =
        config.find("dtype") == "fp32" ? Json("fp32") : Json::array({"=dtype", "fp32"});
    const Json rule{{"op", "beam_step"}, {"vocabulary", "=vocab_size"}, {"beams", args.beams}};
    // In generate(), logits processors reach the step as a bias.
    entries.push_back(*entry_of(with(rule, {{"dtype", "fp32"}, {"bias_place", "after"}}), config));
    entries.push_back(*entry_of(with(rule, {{"dtype", dtypes}}), config));
  }
  Json manifest{{"version", kManifestVersion}};
  if (match.is_inferred) {
    manifest["comment"] =
        "No rule names this model, so its ops are inferred from its config's keys. They may be too "
        "few or too many.";
  }
  manifest["ops"] = entries;
  check(manifest);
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
  const ModelRules rules(args.rules);
  const lathe_manifest file{args.config.path == nullptr ? nullptr : path.c_str(), args.config.text};
  return at_place(path, [&] { return derive(file, rules, args); });
}

}  // namespace lathe::tools
