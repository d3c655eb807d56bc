#include "tools/documents/model_rules.h"

#include "base/text.h"
#include "jit/source.h"

namespace lathe::tools {

// config/models.json, embedded at build time.
std::span<const jit::Header> embedded_model_rules();

namespace {

constexpr int kRulesVersion = 1;
constexpr const char* kRulesExample =
    R"({"version": 1, "models": {"my_model": {"parts": ["rms", "rms_heads"]}}})";

// Calls visit(name, value) for each member of an object that may be absent.
template <class Visit>
void for_each_member(const Json& document, const char* key, const Visit& visit) {
  if (!document.contains(key)) return;
  if (!document[key].is_object()) reject("\"", key, "\" must be an object");
  for (auto item = document[key].begin(); item != document[key].end(); ++item) {
    if (!is_comment(item.key()))
      at_place(concat(key, ".", item.key()), [&] { visit(item.key(), *item); });
  }
}

// So that the class DeepseekV3ForCausalLM meets the type deepseek_v3.
std::string family_of(std::string name) {
  for (const char* head : {"forcausallm", "forconditionalgeneration", "lmheadmodel"})
    name = name.substr(0, name.find(head));
  std::erase(name, '_');
  return name;
}

}  // namespace

ModelRules::ModelRules(const lathe_manifest& own) {
  add(parse_document(embedded_model_rules().front().text));
  if (own.path == nullptr && own.text == nullptr) return;
  at_place(own.path == nullptr ? "rules" : own.path,
           [&] { add(parse_document(read_document(own))); });
}

void ModelRules::add(const Json& document) {
  check_version(document, kRulesVersion, kRulesExample);
  check_keys(document, {"version", "parts", "models"});
  for_each_member(document, "parts", [&](const std::string& name, const Json& entries) {
    const auto is_entry = [](const Json& entry) { return entry.contains("op"); };
    if (!entries.is_array() || !std::all_of(entries.begin(), entries.end(), is_entry))
      reject("it must be a list of entries, each with an \"op\"");
    parts_[name] = entries;
  });
  for_each_member(document, "models", [&](const std::string& name, const Json& model) {
    check_model(model);
    models_[name] = model;
  });
}

void ModelRules::check_model(const Json& model) const {
  if (!model.contains("parts")) reject("it must be an object with \"parts\"");
  check_keys(model, {"parts", "defaults", "decodes"});
  std::vector<std::string_view> known;
  for (auto part = parts_.begin(); part != parts_.end(); ++part) known.emplace_back(part.key());
  for_each_at(model, "parts", [&](const Json& part) {
    if (!part.is_string()) reject("it must be the name of a part, got ", excerpt(part));
    const std::string name = folded(part.get<std::string>());
    if (!parts_.contains(name)) reject_unknown("part", name, known);
  });
  for_each_member(model, "defaults", [](const std::string& /*key*/, const Json& value) {
    if (value.is_structured()) reject("it must be a number, a word or a formula");
  });
  if (model.contains("decodes") && !model["decodes"].is_boolean())
    reject("\"decodes\" must be true or false");
}

const Json& ModelRules::entries_of(const std::string& part, const std::string& engine) const {
  if (engine.empty()) return parts_.at(part);
  for (const std::string& name : {concat(engine, ".", part), "engines." + part}) {
    if (parts_.contains(name)) return parts_.at(name);
  }
  return parts_.at(part);
}

ModelRules::Match ModelRules::match(const ModelConfig& config) const {
  const std::vector<std::string>& types = config.types();
  for (std::size_t i = 0; i < types.size(); ++i) {
    // The language model of gemma3 calls itself gemma3_text.
    for (const std::string& type : {types[i], types[i].substr(0, types[i].rfind("_text"))}) {
      if (models_.contains(type)) return {models_[type], false, i > 0};
    }
  }
  for (const std::string& name : config.architectures()) {
    for (auto model = models_.begin(); model != models_.end(); ++model) {
      if (family_of(model.key()) == family_of(name)) return {*model, false, types.size() > 1};
    }
  }
  return {models_["any"], true, false};
}

}  // namespace lathe::tools
