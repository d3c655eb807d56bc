#include "jit/user_template.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/dtype.h"
#include "base/error.h"

namespace lathe::jit {
namespace {

constexpr std::size_t kMaxName = 255;

std::string checked_name(const char* what, const char* name, std::string_view marks) {
  std::string text = name == nullptr ? "" : std::string(name, ::strnlen(name, kMaxName + 1));
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  const auto is_allowed = [&](char c) {
    return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' ||
           marks.find(c) != std::string_view::npos;
  };
  if (text.empty() || text.size() > kMaxName || !std::ranges::all_of(text, is_allowed) ||
      (marks.empty() && is_digit(text[0]))) {
    reject(what, " must be ", marks.empty() ? "an identifier" : "letters, digits and _./+-",
           " of up to ", kMaxName, " characters, got '", text, "'");
  }
  return text;
}

std::string plain_text(const std::string& what, const char* given, std::size_t& total) {
  if (given == nullptr) reject(what, " is null");
  std::string_view text(given, ::strnlen(given, kMaxTextBytes + 1));
  total += text.size();
  if (total > kMaxTextBytes) reject("the source and its headers are larger than 16 MiB");
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  std::string plain;
  for (const char letter : text) {
    if (letter == '\n' && plain.ends_with('\r')) plain.pop_back();
    plain += letter;
  }
  return plain;
}

// NVRTC reads an absolute #include from the disk, where no key covers it, unless it has a header of
// that name. A macro may hold the name, so this finds every path in quotes or brackets.
void find_absolute_paths(std::string_view text, std::set<std::string>& paths) {
  constexpr std::string_view kOpening = "\"<(";
  constexpr std::string_view kClosing = "\">)";
  for (std::size_t at = text.find('/', 1); at != std::string_view::npos;
       at = text.find('/', at + 1)) {
    const std::size_t kind = kOpening.find(text[at - 1]);
    if (kind == std::string_view::npos) continue;
    const std::size_t end = text.find_first_of(std::string{kClosing[kind], '\n', '*'}, at);
    if (end == std::string_view::npos) return;
    if (text[end] == kClosing[kind]) paths.emplace(text.substr(at, end - at));
    at = end;
    if (paths.size() > kMaxHeaders)
      reject("the texts name more than ", kMaxHeaders, " absolute paths");
  }
}

template <class T>
std::span<const T> checked_list(const char* name, const T* items, std::size_t count,
                                std::size_t most) {
  if (count > most) reject("there may be up to ", most, " ", name, ", got ", count);
  if (items == nullptr && count > 0) reject(name, " is null");
  return {items, count};
}

bool is_real(const lathe_constant& constant) {
  return constant.type == LATHE_FP32 || constant.type == LATHE_FP64;
}

// Only numbers are written, so a constant can add no code.
std::string declaration(const std::string& name, const lathe_constant& constant) {
  if (constant.type == LATHE_BOOL)
    return concat("bool ", name, constant.integer != 0 ? " = true" : " = false");
  if (!is_real(constant)) {
    const char* type = constant.type == LATHE_INT32 ? "int" : "long long";
    return concat(type, " ", name, " = static_cast<", type, ">(",
                  static_cast<u64>(constant.integer), "ULL)");
  }
  return concat(constant.type == LATHE_FP32 ? "float " : "double ", name,
                " = __builtin_bit_cast(double, ", std::bit_cast<u64>(constant.real), "ULL)");
}

}  // namespace

UserTemplate::UserTemplate(const lathe_template& given) {
  Texts texts{checked_name("entry", given.entry, ""), {}, {}, {}};
  std::size_t bytes = 0;
  texts.source = plain_text("source", given.source, bytes);
  for (const lathe_header& header :
       checked_list("headers", given.headers, given.header_count, kMaxHeaders)) {
    const std::string name = checked_name("a header's name", header.name, "./+-");
    if (!texts.headers.emplace(name, plain_text("the text of " + name, header.text, bytes)).second)
      reject("the header ", name, " is given twice");
  }
  find_absolute_paths(texts.source, texts.absolute_paths);
  for (const auto& [name, text] : texts.headers) find_absolute_paths(text, texts.absolute_paths);
  texts_ = std::make_shared<const Texts>(std::move(texts));
  set(checked_list("constants", given.constants, given.constant_count, kMaxConstants));
}

UserTemplate UserTemplate::with(std::span<const lathe_constant> constants) const {
  UserTemplate other = *this;
  other.set(constants);
  return other;
}

void UserTemplate::set(std::span<const lathe_constant> constants) {
  constants_.clear();
  for (lathe_constant constant : constants) {
    const std::string name =
        checked_name("a constant's name", std::exchange(constant.name, nullptr), "");
    if (constant.type < LATHE_FP32 || constant.type > LATHE_BOOL)
      reject(name, " must have the type int32, int64, bool, fp32 or fp64");
    if (is_real(constant) ? constant.integer != 0 : constant.real != 0)
      reject(name, " must have its value in the field ", is_real(constant) ? "real" : "integer");
    if (std::isnan(constant.real)) reject(name, " is not a number");
    if ((constant.type == LATHE_INT32 &&
         (constant.integer < INT32_MIN || constant.integer > INT32_MAX)) ||
        (constant.type == LATHE_FP32 && std::isfinite(constant.real) &&
         std::abs(constant.real) > FLT_MAX)) {
      reject(name, " is out of the range of ", name_of(static_cast<DType>(constant.type)));
    }
    if (constant.type == LATHE_FP32) constant.real = static_cast<float>(constant.real);
    if (!constants_.emplace(name, constant).second)
      reject("the constant ", name, " is given twice");
  }
}

Source UserTemplate::source(const Architecture& architecture) const {
  // The entry is named so that it is part of the key.
  std::string text = "// " + texts_->entry + "\n";
  for (const auto& [name, constant] : constants_)
    text += "constexpr " + declaration(name, constant) + ";\n";
  text += "#line 1\n" + texts_->source + "\n";
  Source result = make_source("template", texts_->entry, std::move(text), architecture, {});
  for (const auto& [name, header] : texts_->headers)
    result.headers.push_back({name.c_str(), header.c_str()});
  for (const std::string& path : texts_->absolute_paths) {
    if (!texts_->headers.contains(path))
      result.headers.push_back({path.c_str(), "#error files are not read; name it as a header\n"});
  }
  // Users expect nvcc's arithmetic, and all of its built-in functions.
  std::erase(result.options, "--fmad=false");
  std::erase(result.options, "--minimal");
  return result;
}

std::string UserTemplate::entry() const {
  using Json = nlohmann::ordered_json;
  Json entry{{"entry", texts_->entry}, {"text", texts_->source}};
  for (const auto& [name, text] : texts_->headers)
    entry["headers"].push_back({{"name", name}, {"text", text}});
  for (const auto& [name, constant] : constants_) {
    Json value = constant.integer;
    if (constant.type == LATHE_BOOL) value = constant.integer != 0;
    if (is_real(constant)) value = constant.real;
    if (std::isinf(constant.real)) value = constant.real > 0 ? "Infinity" : "-Infinity";
    entry["constants"].push_back(
        {{"name", name}, {"type", name_of(static_cast<DType>(constant.type))}, {"value", value}});
  }
  return entry.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace lathe::jit
