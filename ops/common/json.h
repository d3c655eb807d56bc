// The JSON of manifests, tuning files and reports.
#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>

#include "ops/common/op.h"

namespace lathe::ops {

using Json = nlohmann::ordered_json;

constexpr std::size_t kMaxDocumentBytes = std::size_t{1} << 20;
constexpr int kMaxNesting = 32;

// A field's value, in its proper spelling.
Json value_json(const Field& field, std::int64_t value);

}  // namespace lathe::ops
