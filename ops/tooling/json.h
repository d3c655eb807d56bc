// JSON as the tools read and write it.
#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace lathe::tooling {

using Json = nlohmann::ordered_json;

constexpr std::size_t kMaxDocumentBytes = std::size_t{1} << 20;
constexpr int kMaxNesting = 32;

// Takes a document as people save it: UTF-8 or UTF-16, with a BOM, CRLF or comments. Keys come back
// in lower case. A key given twice is an error, since one of its values would be lost.
Json parse_document(std::string_view bytes);

// Short enough for a message.
std::string excerpt(const Json& value);

// Fails, naming the nearest of the `known` words.
[[noreturn]] void reject_unknown(std::string_view what, std::string_view word,
                                 const std::vector<std::string_view>& known);

}  // namespace lathe::tooling
