// JSON as the tools read and write it.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "lathe/tools.h"

namespace lathe::tools {

// Takes a document as people save it: UTF-8 or UTF-16, with a BOM, CRLF or comments. Keys come back
// in lower case. A key given twice is an error, since one of its values would be lost.
Json parse_document(std::string_view bytes);

// The same for another program's file, whose keys stay as they are, however many.
nlohmann::json parse_foreign_document(std::string_view bytes);

// Its text, or else the bytes at its path.
std::string read_document(const lathe_manifest& file, std::size_t max_bytes = kMaxDocumentBytes);

// Puts the place in front of what `function` fails with.
template <class Function>
auto at_place(const std::string& place, const Function& function) {
  try {
    return function();
  } catch (const Error& error) {
    fail(error.status(), place, ": ", error.what());
  }
}

// Calls visit(item) for each of a list that may be absent.
template <class Visit>
void for_each_at(const Json& object, const char* key, const Visit& visit) {
  if (!object.contains(key)) return;
  if (!object[key].is_array()) reject("\"", key, "\" must be a list");
  for (std::size_t i = 0; i < object[key].size(); ++i)
    at_place(concat(key, "[", i, "]"), [&] { visit(object[key][i]); });
}

// JSON has no comments, so people write keys such as "_note".
bool is_comment(const std::string& key);

void check_keys(const Json& object, const std::vector<std::string_view>& known);

// It comes before the keys, since a later version may have others.
void check_version(const Json& document, int newest, const char* example);

std::string text_at(const Json& object, const char* key);

// Short enough for a message.
std::string excerpt(const Json& value);

// Fails, naming the nearest of the `known` words.
[[noreturn]] void reject_unknown(std::string_view what, std::string_view word,
                                 const std::vector<std::string_view>& known);

}  // namespace lathe::tools
