// The JSON of manifests, tuning files and reports.
#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>

namespace lathe {

using Json = nlohmann::ordered_json;

constexpr std::size_t kMaxDocumentBytes = std::size_t{1} << 20;
constexpr int kMaxNesting = 32;

}  // namespace lathe
