// What each kind of model needs: config/models.json, which describes the format, and a user's own.
#pragma once

#include "tools/documents/model_config.h"

namespace lathe::tools {

class ModelRules {
 public:
  // The parts and models of `own`, which may name no file, come before those that ship.
  explicit ModelRules(const lathe_manifest& own);

  struct Match {
    Json model;
    bool is_inferred;  // no rule names the model
    bool is_nested;    // the rule is that of its language model alone
  };
  Match match(const ModelConfig& config) const;

  // Each is a manifest's entry, with formulas for values. The engine may be empty.
  const Json& entries_of(const std::string& part, const std::string& engine) const;

 private:
  void add(const Json& document);
  void check_model(const Json& model) const;

  Json parts_ = Json::object();
  Json models_ = Json::object();
};

}  // namespace lathe::tools
