#include "tools/documents/template_entry.h"

#include <cmath>
#include <deque>

#include "base/text.h"
#include "tools/documents/combinations.h"

namespace lathe::tools {
namespace {

constexpr std::size_t kMaxTemplates = 2000;
constexpr std::size_t kMaxTotalBytes = std::size_t{64} << 20;

std::string text_or_file(const Json& entry, const std::filesystem::path& folder,
                         Manifest& manifest) {
  if (entry.contains("text") == entry.contains("path")) reject("give either \"path\" or \"text\"");
  if (entry.contains("text")) return text_at(entry, "text");
  const std::string path = folder / text_at(entry, "path");
  std::string text;
  at_place(path, [&] {
    text = read_document({path.c_str(), nullptr}, jit::kMaxTextBytes);
    if (text.find('\0') != std::string::npos) reject("it holds a zero byte; save it as UTF-8");
  });
  manifest.template_bytes += text.size();
  if (manifest.template_bytes > kMaxTotalBytes)
    reject("the templates' files are larger than 64 MiB in all");
  return text;
}

lathe_dtype type_of(const Json& constant) {
  constexpr std::array<std::pair<std::string_view, lathe_dtype>, 10> kTypes{
      {{"int32", LATHE_INT32},
       {"int64", LATHE_INT64},
       {"bool", LATHE_BOOL},
       {"fp32", LATHE_FP32},
       {"fp64", LATHE_FP64},
       {"int", LATHE_INT32},
       {"float", LATHE_FP32},
       {"double", LATHE_FP64},
       {"float32", LATHE_FP32},
       {"float64", LATHE_FP64}}};
  const std::string given = folded(text_at(constant, "type"));
  for (const auto& [name, type] : kTypes) {
    if (name == given) return type;
  }
  reject_unknown("type", given, {"int32", "int64", "bool", "fp32", "fp64"});
}

lathe_constant constant_of(const char* name, lathe_dtype type, const Json& given) {
  const std::string word = given.is_string() ? folded(given.get<std::string>()) : "";
  const bool is_short = word.size() < 64 && word.find_first_of("[{") == std::string::npos;
  const Json value = !given.is_string() || !is_short ? given : Json::parse(word, nullptr, false);
  if (type == LATHE_FP32 || type == LATHE_FP64) {
    if (word == "infinity" || word == "-infinity")
      return {name, type, 0, word[0] == '-' ? -HUGE_VAL : HUGE_VAL};
    if (value.is_number()) return {name, type, 0, value.get<double>()};
  } else if (type == LATHE_BOOL) {
    if (value.is_boolean() || value == 0 || value == 1)
      return {name, type, value.is_boolean() ? value.get<bool>() : value == 1, 0};
  } else if (value.is_number_float()) {
    const double number = value;
    if (number == std::floor(number) && std::abs(number) <= 0x1p53)
      return {name, type, static_cast<std::int64_t>(number), 0};
  } else if (value.is_number_unsigned() ? value.get<u64>() <= INT64_MAX : value.is_number()) {
    return {name, type, value.get<std::int64_t>(), 0};
  }
  reject("\"value\" is ", excerpt(given), ", which is no value of its type");
}

}  // namespace

void expand_template(const Json& entry, const std::filesystem::path& folder, Manifest& manifest) {
  check_keys(entry, {"entry", "path", "text", "headers", "constants"});
  std::deque<std::string> texts;
  const auto kept = [&](std::string text) { return texts.emplace_back(std::move(text)).c_str(); };
  std::vector<lathe_header> headers;
  for_each_at(entry, "headers", [&](const Json& header) {
    check_keys(header, {"name", "path", "text"});
    headers.push_back(
        {kept(text_at(header, "name")), kept(text_or_file(header, folder, manifest))});
  });
  const jit::UserTemplate bare({sizeof(lathe_template), kept(text_or_file(entry, folder, manifest)),
                                kept(text_at(entry, "entry")), headers.data(), headers.size(),
                                nullptr, 0});

  Combinations<lathe_constant> all;
  for_each_at(entry, "constants", [&](const Json& constant) {
    check_keys(constant, {"name", "type", "value"});
    if (all.list_count() == jit::kMaxConstants)
      reject("there may be up to ", jit::kMaxConstants, " constants");
    const char* name = kept(text_at(constant, "name"));
    const lathe_dtype type = type_of(constant);
    const Json value = constant.value("value", Json::array());
    std::vector<lathe_constant> values;
    for (const Json& one : value.is_array() ? value : Json::array({value}))
      values.push_back(constant_of(name, type, one));
    if (values.empty()) reject("\"value\" is missing or empty");
    all.add_list(std::move(values));
  });
  const std::size_t count = all.count(kMaxTemplates);
  if (manifest.templates.size() + count > kMaxTemplates)
    reject("the lists multiply out to more than ", kMaxTemplates, " kernels");
  for (std::size_t number = 0; number < count; ++number)
    manifest.templates.push_back(bare.with(all[number]));
}

}  // namespace lathe::tools
