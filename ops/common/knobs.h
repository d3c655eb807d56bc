// A Config's free choices as text, such as "threads=256,items=2".
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace lathe::ops {

struct Knob {
  const char* name;
  int* value;
};

std::string knobs_text(std::span<const Knob> knobs);

// Sets the knobs that the text names, each to a value from 0 to 1024.
void set_knobs(std::span<const Knob> knobs, std::string_view text);

}  // namespace lathe::ops
