// The JSON of manifests, tuning files and reports.
#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>

#include "base/json_name.h"

namespace lathe {

constexpr std::size_t kMaxDocumentBytes = std::size_t{1} << 20;
constexpr int kMaxNesting = 32;

}  // namespace lathe
