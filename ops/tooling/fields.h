// An op's fields to and from JSON.
#pragma once

#include "ops/common/op.h"
#include "ops/tooling/json.h"

namespace lathe::tooling {

// One value of a field, spelled as people spell it: 4096.0, "4096", "BF16", "bfloat16", "true".
std::int64_t parse_value(const ops::Field& field, const Json& value);

// The spec as a problem, with every field spelled out.
Json problem_json(const ops::Spec& spec);

// The report of lathe_list_ops.
Json list_ops();

}  // namespace lathe::tooling
