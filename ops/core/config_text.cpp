#include "ops/core/config_text.h"

#include <algorithm>
#include <charconv>

namespace lathe::ops {

std::string config_text(const Op& op, const Box& config) {
  std::string text;
  for (const Field& knob : op.knobs)
    append_item(text, knob.name + ("=" + std::to_string(knob.member.get(config.data()))), ",");
  return text;
}

void set_knobs(const Op& op, Box& config, std::string_view text) {
  constexpr int kMaxValue = 1024;
  while (!text.empty()) {
    std::string_view item = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), item.size() + 1));
    item.remove_prefix(std::min(item.size(), item.find_first_not_of(' ')));
    const std::string_view name = item.substr(0, item.find('='));
    if (std::ranges::count(op.former_knobs, name) > 0) continue;
    const auto knob = std::ranges::find(op.knobs, name, &Field::name);
    if (knob == op.knobs.end() || name == item)
      reject("config has '", item, "'; expected text like '", config_text(op, config), "'");
    int value = 0;
    const char* end = item.data() + item.size();
    const auto [stop, error] = std::from_chars(item.data() + name.size() + 1, end, value);
    if (error != std::errc() || stop != end || value < 0 || value > kMaxValue)
      reject("config has '", item, "'; expected a whole number from 0 to ", kMaxValue);
    knob->member.set(config.data(), value);
  }
}

}  // namespace lathe::ops
