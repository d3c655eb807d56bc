// Small helpers for text that people type.
#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

namespace lathe {

// In lower case, and without white space at the ends.
inline std::string folded(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return "";
  std::string result(text.substr(first, text.find_last_not_of(kSpace) + 1 - first));
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

// Empty if the variable is not set.
inline std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace lathe
