// A Hugging Face config.json, as the rules in config/models.json ask it.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "tools/documents/json.h"

namespace lathe::tools {

class ModelConfig {
 public:
  explicit ModelConfig(const lathe_manifest& file);

  // The outer model's, and then its language model's.
  const std::vector<std::string>& types() const { return types_; }
  const std::vector<std::string>& architectures() const { return architectures_; }

  // As activation_formats gives them.
  const std::vector<Json>& formats() const { return formats_; }

  // Null if the config has none.
  Json find(const std::string& key) const;

  void set(const std::string& key, const Json& value) { values_[key] = value; }
  void add_defaults(const Json& defaults);

  // Works out each text that begins with "=", in a list too. For a key that is missing, null or 0,
  // it gives nothing if that is `optional`, and else fails.
  std::optional<Json> evaluate(const Json& rule, bool optional) const;

 private:
  void take(const nlohmann::json& object, const std::string& prefix);
  void take_nested(const std::string& key, const nlohmann::json& object);

  // `depth` counts the defaults that have led here.
  std::optional<std::int64_t> number(const std::string& word, bool optional, int depth) const;
  std::optional<std::int64_t> sum(const std::string& terms, bool optional, int depth) const;
  std::optional<std::int64_t> first_of(const std::string& formula, bool optional, int depth) const;

  std::vector<std::string> types_;
  std::vector<std::string> architectures_;
  std::vector<Json> formats_;
  std::map<std::string, Json> values_;
  std::set<std::string> formulas_;  // keys whose default is one; a config's own text never is
  // So that defaults which name each other many times stay quick.
  mutable std::map<std::string, std::optional<std::int64_t>> worked_out_;
};

}  // namespace lathe::tools
