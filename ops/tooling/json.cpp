#include "ops/tooling/json.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <set>

#include "cache/files.h"
#include "jit/text.h"

namespace lathe::tooling {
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

std::string to_utf8(std::string_view bytes) {
  const char* encoding = utf16_encoding(bytes);
  if (encoding == nullptr) return std::string(bytes);
  const bool little = encoding == std::string_view("UTF-16LE");
  if (bytes.size() % 2 != 0)
    reject("it looks like ", encoding, " but is cut short; save it as UTF-8");
  const auto unit_at = [&](std::size_t at) -> unsigned {
    return static_cast<unsigned char>(bytes[at + (little ? 0 : 1)]) |
           static_cast<unsigned char>(bytes[at + (little ? 1 : 0)]) << 8;
  };
  std::string text;
  for (std::size_t at = unit_at(0) == 0xfeff ? 2 : 0; at < bytes.size(); at += 2) {
    const unsigned unit = unit_at(at);
    // In a string this is the character itself. Elsewhere it is a comment's, or an error anyway.
    std::array<char, 7> escape{};
    if (unit >= 0x80) std::snprintf(escape.data(), escape.size(), "\\u%04x", unit & 0xffff);
    text += unit < 0x80 ? std::string(1, static_cast<char>(unit)) : escape.data();
  }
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

// Checks the limits and the keys before anything is built.
struct Inspector : nlohmann::json_sax<Json> {
  bool checks_keys = true;
  std::vector<std::set<std::string>> open;

  bool enter() {
    if (open.size() == kMaxNesting) reject("it nests deeper than ", kMaxNesting, " levels");
    open.emplace_back();
    return true;
  }
  bool leave() {
    open.pop_back();
    return true;
  }
  bool start_object(std::size_t /*count*/) override { return enter(); }
  bool start_array(std::size_t /*count*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(string_t& name) override {
    if (!checks_keys) return true;
    if (!open.back().insert(folded(name)).second)
      reject("the key ", excerpt(name), " is given twice");
    if (open.back().size() > kMaxKeys) reject("an object has more than ", kMaxKeys, " keys");
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view message = error.what();
    reject("it is not valid JSON: ", message.substr(message.find("] ") + 2, 300),
           message.find("unexpected '}'") != std::string_view::npos ||
                   message.find("unexpected ']'") != std::string_view::npos
               ? ". Is there a comma too many?"
               : "");
  }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
};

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

std::string inspected(std::string_view bytes, bool checks_keys) {
  std::string text = with_quoted_infinities(to_utf8(bytes));
  if (folded(text).empty()) reject("it is empty");
  // The parser would take a zero byte for the end, and drop the rest.
  if (text.find('\0') != std::string::npos) reject("it holds a zero byte; save it as UTF-8");
  Inspector inspector;
  inspector.checks_keys = checks_keys;
  Json::sax_parse(text, &inspector, Json::input_format_t::json, true, true);
  return text;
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
  return with_folded_keys(Json::parse(inspected(bytes, true), nullptr, true, true));
}

nlohmann::json parse_foreign_document(std::string_view bytes) {
  return nlohmann::json::parse(inspected(bytes, false), nullptr, true, true);
}

// JSON has no comments, so people write keys such as "_note".
void check_keys(const Json& object, const std::vector<std::string_view>& known) {
  if (!object.is_object()) reject("expected an object, got ", excerpt(object));
  for (auto item = object.begin(); item != object.end(); ++item) {
    const std::string& key = item.key();
    if (key.starts_with('_') || key == "comment" || key == "$schema") continue;
    if (std::find(known.begin(), known.end(), key) == known.end())
      reject_unknown("key", key, known);
  }
}

void check_version(const Json& document, int known, const char* example) {
  if (!document.is_object()) reject("expected an object such as ", example);
  if (document.contains("version") && document["version"] != known &&
      document["version"] != std::to_string(known)) {
    reject("\"version\" is ", excerpt(document["version"]), ", but this lathe reads version ",
           known);
  }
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

}  // namespace lathe::tooling
