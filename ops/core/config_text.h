// A Config's knobs as text, such as "threads=256,items=2".
#pragma once

#include <string>
#include <string_view>

#include "ops/core/op.h"

namespace lathe::ops {

std::string config_text(const Op& op, const Box& config);

// Sets the knobs that the text names, each to a value from 0 to 1024.
void set_knobs(const Op& op, Box& config, std::string_view text);

}  // namespace lathe::ops
