// Failures inside the library. The C border turns them into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "lathe/core.h"

namespace lathe {

class Error : public std::runtime_error {
 public:
  Error(lathe_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  lathe_status status() const { return status_; }

 private:
  lathe_status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  // This text goes into source code too, where the host's thousands separator must not.
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// Appends `item` to a list with this separator.
inline void append_item(std::string& list, std::string_view item, const char* separator = ", ") {
  if (!list.empty()) list += separator;
  list += item;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(lathe_status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(LATHE_ERROR_INVALID_ARGUMENT, parts...);
}

}  // namespace lathe
