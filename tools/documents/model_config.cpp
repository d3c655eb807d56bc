#include "tools/documents/model_config.h"

#include <sstream>

#include "base/text.h"
#include "tools/documents/fields.h"

namespace lathe::tools {
namespace {

// Quantised models list their layers one by one.
constexpr std::size_t kMaxConfigBytes = std::size_t{8} << 20;
constexpr std::int64_t kMaxNumber = std::int64_t{1} << 30;

bool is_formula(const Json& rule) {
  return rule.is_string() && rule.get_ref<const std::string&>().starts_with('=');
}

}  // namespace

ModelConfig::ModelConfig(const lathe_manifest& file) {
  const nlohmann::json document = parse_foreign_document(read_document(file, kMaxConfigBytes));
  const auto take = [&](const nlohmann::json& object, const std::string& prefix) {
    for (auto item = object.begin(); object.is_object() && item != object.end(); ++item) {
      const std::string key = prefix + folded(item.key());
      if (key == "model_type" && item->is_string())
        types_.push_back(folded(item->get<std::string>()));
      // No rule looks into a list or an object, which may be large.
      const Json value = item->is_structured() ? Json("a list or an object") : Json(*item);
      if (!value.is_null() || !values_.contains(key)) values_[key] = value;
    }
  };
  take(document, "");
  for (auto item = document.begin(); document.is_object() && item != document.end(); ++item) {
    if (folded(item.key()) == "text_config") take(*item, "");
    if (folded(item.key()) == "vision_config") take(*item, "vision.");
  }
  if (types_.empty()) reject("it has no \"model_type\", so it is no Hugging Face config");
}

Json ModelConfig::find(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? Json() : found->second;
}

// A null says that the model has no such thing, unless the default follows from other keys.
void ModelConfig::add_defaults(const Json& defaults) {
  for (auto item = defaults.begin(); item != defaults.end(); ++item) {
    if (is_formula(*item) ? find(item.key()).is_null() : !values_.contains(item.key()))
      set(item.key(), *item);
    if (is_formula(*item) && find(item.key()) == *item) formulas_.insert(item.key());
  }
}

std::optional<std::int64_t> ModelConfig::number(const std::string& word, bool optional) const {
  if (word.front() >= '0' && word.front() <= '9') return std::stoll(word);
  const Json value =
      formulas_.contains(word) ? evaluate(find(word), optional).value_or(Json()) : find(word);
  if (optional && (value.is_null() || value == 0)) return std::nullopt;
  return parse_integer(word.c_str(), 1, kMaxNumber, value);
}

std::optional<Json> ModelConfig::evaluate(const Json& rule, bool optional) const {
  if (rule.is_array()) {
    Json values = Json::array();
    for (const Json& item : rule) {
      const std::optional<Json> value = evaluate(item, optional);
      if (!value) return std::nullopt;
      values.push_back(*value);
    }
    return values;
  }
  if (!is_formula(rule)) return rule;
  const std::string formula = rule.get<std::string>().substr(1);
  if (formula.ends_with("dtype")) return find(formula);

  std::istringstream words("+ " + formula);
  std::int64_t sum = 0;
  std::int64_t term = 0;
  for (std::string sign, word; words >> sign >> word;) {
    const std::optional<std::int64_t> value = number(word, optional);
    if (!value) return std::nullopt;
    if (sign == "/" && term % *value != 0)
      reject(formula, " is no whole number, with ", word, " = ", *value);
    if (sign == "+") sum += term;
    term = sign == "+" ? *value : sign == "*" ? term * *value : term / *value;
    if (term > kMaxNumber) reject(formula, " is above ", kMaxNumber);
  }
  return sum + term;
}

}  // namespace lathe::tools
