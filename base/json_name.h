// For headers that only name JSON values: the whole library takes seconds to compile.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace lathe {

using Json = nlohmann::ordered_json;

}  // namespace lathe
