#include "ops/common/knobs.h"

#include <algorithm>
#include <charconv>

#include "jit/error.h"

namespace lathe::ops {

std::string knobs_text(std::span<const Knob> knobs) {
  std::string text;
  for (const Knob& knob : knobs) append_item(text, concat(knob.name, "=", *knob.value), ",");
  return text;
}

void set_knobs(std::span<const Knob> knobs, std::string_view text) {
  constexpr int kMaxValue = 1024;
  while (!text.empty()) {
    std::string_view item = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), item.size() + 1));
    item.remove_prefix(std::min(item.size(), item.find_first_not_of(' ')));
    const std::string_view name = item.substr(0, item.find('='));
    const auto knob = std::find_if(knobs.begin(), knobs.end(),
                                   [&](const Knob& known) { return known.name == name; });
    if (knob == knobs.end() || name == item) {
      reject("config has '", item, "'; expected text like '", knobs_text(knobs), "'");
    }
    const char* end = item.data() + item.size();
    const auto [stop, error] = std::from_chars(item.data() + name.size() + 1, end, *knob->value);
    if (error != std::errc() || stop != end || *knob->value < 0 || *knob->value > kMaxValue) {
      reject("config has '", item, "'; expected a whole number from 0 to ", kMaxValue);
    }
  }
}

}  // namespace lathe::ops
