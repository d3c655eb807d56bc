// An op's fields to and from JSON.
#pragma once

#include "ops/core/problem.h"
#include "tools/documents/json.h"

namespace lathe::tools {

// As people spell it: 4096, 4096.0 or "4096".
std::int64_t parse_integer(const char* name, std::int64_t least, std::int64_t most,
                           const Json& value);

// One value of a field, such as "BF16", "bfloat16", true or "same". It may be Field::kSame.
std::int64_t parse_value(const Field& field, const Json& value);

// Those that a field may have, apart from numbers.
std::vector<std::int64_t> listed_values(const Field& field);

// With every field spelled out.
Json problem_json(const ops::Problem& problem);

}  // namespace lathe::tools
