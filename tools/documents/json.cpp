#include "tools/documents/json.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <set>

#include "base/text.h"
#include "cache/files.h"

namespace lathe::tools {
namespace {

constexpr std::size_t kMaxKeys = 256;
constexpr std::size_t kExcerptLength = 60;

// JSON begins with an ASCII character, so a zero byte there gives UTF-16 away without a BOM too.
const char* utf16_encoding(std::string_view bytes) {
  if (bytes.size() < 2) return nullptr;
  if (bytes.starts_with("\xff\xfe") || bytes[1] == '\0') return "UTF-16LE";
  if (bytes.starts_with("\xfe\xff") || bytes[0] == '\0') return "UTF-16BE";
  return nullptr;
}

// A BOM stays, and the parser passes over it.
std::string to_utf8(std::string_view bytes) {
  const char* encoding = utf16_encoding(bytes);
  if (encoding == nullptr) return std::string(bytes);
  iconv_t converter = ::iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1)
    reject("it is ", encoding, ", which this system cannot convert; save it as UTF-8");
  std::string text(2 * bytes.size(), '\0');
  char* from = const_cast<char*>(bytes.data());
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  ::iconv(converter, &from, &unread, &to, &room);
  ::iconv_close(converter);
  if (unread > 0)
    reject("it looks like ", encoding, " but is cut short or damaged; save it as UTF-8");
  text.resize(text.size() - room);
  return text;
}

// Python's json module writes these bare, though JSON has no such numbers.
std::string with_quoted_infinities(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto through = [&](std::string_view end) {
      return std::min(text.find(end, 2), text.size()) + end.size();
    };
    std::size_t length = text.starts_with("//")   ? through("\n")
                         : text.starts_with("/*") ? through("*/")
                                                  : 1;
    if (text[0] == '"') {
      while (length < text.size() && text[length] != '"') length += text[length] == '\\' ? 2 : 1;
      ++length;
    }
    const char* quote = "";
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (text[0] != word[0] || !text.starts_with(word)) continue;
      length = word.size();
      quote = "\"";
    }
    result.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(std::min(length, text.size()));
  }
  return result;
}

Json with_folded_keys(const Json& value) {
  if (!value.is_structured()) return value;
  Json result = value.is_array() ? Json::array() : Json::object();
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (value.is_array()) {
      result.push_back(with_folded_keys(*item));
    } else {
      result[folded(item.key())] = with_folded_keys(*item);
    }
  }
  return result;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 0; j < b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({replaced, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

// on_key(depth, key) sees each key of an object, after on_key(depth, null) for its start.
template <class Document, class OnKey>
Document parse(std::string_view bytes, const OnKey& on_key) {
  using Event = typename Document::parse_event_t;
  const std::string text = with_quoted_infinities(to_utf8(bytes));
  if (folded(text).empty()) reject("it is empty");
  // The parser would take a zero byte for the end, and drop the rest.
  if (text.find('\0') != std::string::npos) reject("it holds a zero byte; save it as UTF-8");
  const auto inspect = [&](int depth, Event event, Document& parsed) {
    const bool opens = event == Event::object_start || event == Event::array_start;
    if (opens && depth == kMaxNesting) reject("it nests deeper than ", kMaxNesting, " levels");
    if (event == Event::object_start) on_key(depth + 1, nullptr);
    if (event == Event::key) on_key(depth, parsed.template get_ptr<const std::string*>());
    return true;
  };
  try {
    return Document::parse(text, inspect, true, true);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    const bool ends_early = message.find("unexpected '}'") != std::string_view::npos ||
                            message.find("unexpected ']'") != std::string_view::npos;
    reject("it is not valid JSON: ", message.substr(message.find("] ") + 2, 300),
           ends_early ? ". Is there a comma too many?" : "");
  }
}

}  // namespace

std::string read_document(const lathe_manifest& file, std::size_t max_bytes) {
  if (file.text == nullptr && file.path == nullptr) reject("it has neither a path nor text");
  try {
    if (file.text == nullptr) return cache::read_file(file.path, max_bytes);
    if (::strnlen(file.text, max_bytes + 1) <= max_bytes) return file.text;
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::file_too_large) reject(error.code().message());
  }
  reject("it is larger than ", max_bytes >> 20, " MiB");
}

Json parse_document(std::string_view bytes) {
  if (bytes.size() > kMaxDocumentBytes) reject("it is larger than 1 MiB");
  std::array<std::set<std::string>, kMaxNesting + 1> seen;
  return with_folded_keys(parse<Json>(bytes, [&](int depth, const std::string* key) {
    if (key == nullptr) return seen[depth].clear();
    if (!seen[depth].insert(folded(*key)).second)
      reject("the key ", excerpt(*key), " is given twice");
    if (seen[depth].size() > kMaxKeys) reject("an object has more than ", kMaxKeys, " keys");
  }));
}

nlohmann::json parse_foreign_document(std::string_view bytes) {
  return parse<nlohmann::json>(bytes, [](int /*depth*/, const std::string* /*key*/) {});
}

bool is_comment(const std::string& key) {
  return key.starts_with('_') || key == "comment" || key == "$schema";
}

void check_keys(const Json& object, const std::vector<std::string_view>& known) {
  if (!object.is_object()) reject("expected an object, got ", excerpt(object));
  for (auto item = object.begin(); item != object.end(); ++item) {
    const std::string& key = item.key();
    if (is_comment(key)) continue;
    if (std::find(known.begin(), known.end(), key) == known.end())
      reject_unknown("key", key, known);
  }
}

void check_version(const Json& document, int newest, const char* example) {
  if (!document.is_object()) reject("expected an object such as ", example);
  if (!document.contains("version")) return;
  for (int known = 1; known <= newest; ++known) {
    if (document["version"] == known || document["version"] == std::to_string(known)) return;
  }
  reject("\"version\" is ", excerpt(document["version"]), ", but this lathe reads ",
         newest == 1 ? "version " : "versions 1 to ", newest);
}

std::string text_at(const Json& object, const char* key) {
  if (!object.contains(key)) reject("\"", key, "\" is missing");
  if (!object[key].is_string() ||
      object[key].get_ref<const std::string&>().find('\0') != std::string::npos)
    reject("\"", key, "\" must be text, got ", excerpt(object[key]));
  return object[key];
}

std::string excerpt(const Json& value) {
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kExcerptLength ? text : text.substr(0, kExcerptLength) + "...";
}

void reject_unknown(std::string_view what, std::string_view word,
                    const std::vector<std::string_view>& known) {
  const std::string_view start = word.substr(0, kExcerptLength);
  // "hidden_size" is nearer to "hidden" than its edit distance says.
  const auto distance = [&](std::string_view other) {
    return start.starts_with(other) ? 1 : edit_distance(start, other);
  };
  const auto nearest = std::min_element(known.begin(), known.end(), [&](auto a, auto b) {
    return std::pair(distance(a), b.size()) < std::pair(distance(b), a.size());
  });
  std::string list;
  for (const std::string_view other : known) append_item(list, other);
  reject("unknown ", what, " ", excerpt(word), "; did you mean \"", *nearest, "\"? Known: ", list);
}

}  // namespace lathe::tools
