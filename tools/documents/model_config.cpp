#include "tools/documents/model_config.h"

#include <sstream>

#include "base/text.h"
#include "tools/documents/fields.h"
#include "tools/documents/model_quantisation.h"

namespace lathe::tools {
namespace {

// Quantised models list their layers one by one.
constexpr std::size_t kMaxConfigBytes = std::size_t{8} << 20;
constexpr std::int64_t kMaxNumber = std::int64_t{1} << 30;
constexpr int kMaxDepth = 16;
constexpr const char* kStructured = "a list or an object";

bool is_formula(const Json& rule) {
  return rule.is_string() && rule.get_ref<const std::string&>().starts_with('=');
}

bool holds_language_model(const std::string& key) {
  static constexpr std::array kKeys{"text_config",           "llm_config",     "language_config",
                                    "language_model_config", "thinker_config", "decoder"};
  return std::ranges::find(kKeys, key) != kKeys.end();
}

}  // namespace

ModelConfig::ModelConfig(const lathe_manifest& file) {
  take(parse_foreign_document(read_document(file, kMaxConfigBytes)), "");
  if (types_.empty() && architectures_.empty())
    reject("it has no \"model_type\", so it is no Hugging Face config");
}

void ModelConfig::take(const nlohmann::json& object, const std::string& prefix) {
  if (!object.is_object()) return;
  for (auto item = object.begin(); item != object.end(); ++item) {
    std::string key = prefix + folded(item.key());
    if (key == "model_type" && item->is_string())
      types_.push_back(folded(item->get<std::string>()));
    if (key == "architectures" && item->is_array() && !item->empty() && item->front().is_string())
      architectures_.push_back(folded(item->front().get<std::string>()));
    // No rule looks into a list or an object, which may be large.
    const Json value = item->is_structured() ? Json(kStructured) : Json(*item);
    // transformers loads all parts of a model in the outer dtype.
    const bool is_dtype = key == "dtype" || key == "torch_dtype";
    if (is_dtype && !(find("dtype").is_null() && find("torch_dtype").is_null())) continue;
    if (!value.is_null() || !values_.contains(key)) values_[key] = value;
  }
  for (auto item = object.begin(); prefix.empty() && item != object.end(); ++item)
    take_nested(folded(item.key()), *item);
}

void ModelConfig::take_nested(const std::string& key, const nlohmann::json& object) {
  if (holds_language_model(key)) {
    take(object, "");
  } else if (key == "per_layer_config" && object.is_object()) {
    for (const nlohmann::json& layer : object) take(layer, "layer.");
  } else if (key == "quantization_config") {
    std::ranges::copy(activation_formats(object), std::back_inserter(formats_));
  } else if (key.ends_with("_config")) {
    take(object, key.substr(0, key.rfind('_')) + ".");
  }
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

std::optional<std::int64_t> ModelConfig::number(const std::string& word, bool optional,
                                                int depth) const {
  if (word.front() >= '0' && word.front() <= '9')
    return parse_integer("a formula's number", 1, kMaxNumber, word);
  if (formulas_.contains(word)) {
    if (depth == kMaxDepth) reject("the default of ", word, " depends on itself");
    if (!worked_out_.contains(word) || (!optional && !worked_out_[word]))
      worked_out_[word] =
          first_of(folded(find(word).get<std::string>().substr(1)), optional, depth + 1);
    return worked_out_[word];
  }
  const Json value = find(word);
  // A model may use one of these keys for something else, such as a list with a size for each
  // layer.
  const bool is_size = value.is_string() ? value != kStructured : value.is_number() && value > 0;
  if (optional && !is_size) return std::nullopt;
  return parse_integer(word.c_str(), 1, kMaxNumber, value);
}

std::optional<std::int64_t> ModelConfig::sum(const std::string& terms, bool optional,
                                             int depth) const {
  constexpr const char* kWordLetters = "abcdefghijklmnopqrstuvwxyz0123456789_.";
  std::istringstream words("+ " + terms);
  std::int64_t total = 0;
  std::int64_t term = 0;
  for (std::string sign, word; words >> sign;) {
    // An optional entry would take a mistyped formula for a missing key.
    if (!(words >> word) || word.find_first_not_of(kWordLetters) != std::string::npos ||
        (sign != "+" && sign != "*" && sign != "/"))
      reject(excerpt(terms), " is no formula: put + * or / between keys and numbers, with spaces");
    const std::optional<std::int64_t> value = number(word, optional, depth);
    if (!value) return std::nullopt;
    if (sign == "/" && term % *value != 0) {
      if (optional && word != "tp") return std::nullopt;
      reject(terms, " is no whole number, with ", word, " = ", *value);
    }
    if (sign == "+") total += term;
    term = sign == "+" ? *value : sign == "*" ? term * *value : term / *value;
    if (total + term > kMaxNumber) reject(terms, " is above ", kMaxNumber);
  }
  return total + term;
}

std::optional<std::int64_t> ModelConfig::first_of(const std::string& formula, bool optional,
                                                  int depth) const {
  std::size_t start = 0;
  for (std::size_t bar = 0; (bar = formula.find('|', start)) != std::string::npos;
       start = bar + 1) {
    if (const auto value = sum(formula.substr(start, bar - start), true, depth)) return value;
  }
  return sum(formula.substr(start), optional, depth);
}

std::optional<Json> ModelConfig::evaluate(const Json& rule, bool optional) const {
  if (rule.is_array()) {
    Json values = Json::array();
    for (const Json& item : rule) {
      const std::optional<Json> value = evaluate(item, optional);
      if (value && std::find(values.begin(), values.end(), *value) == values.end())
        values.push_back(*value);
    }
    return values.empty() ? std::nullopt : std::optional(values);
  }
  if (!is_formula(rule)) return rule;
  const std::string formula = folded(rule.get<std::string>().substr(1));
  if (formula.ends_with("type"))
    return optional && find(formula).is_null() ? std::nullopt : std::optional(find(formula));
  const std::optional<std::int64_t> value = first_of(formula, optional, 0);
  return value ? std::optional<Json>(*value) : std::nullopt;
}

}  // namespace lathe::tools
