// Which formats a quantised model's matrix products read, from its quantization_config.
#pragma once

#include "tools/documents/json.h"

namespace lathe::tools {

// Each is a manifest's keys, such as {"quant": "fp8_token"}. There is none for a model of which
// only the weights are quantised, or whose method lathe does not know.
std::vector<Json> activation_formats(const nlohmann::json& quantization_config);

}  // namespace lathe::tools
