#include "ops/tooling/fields.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "jit/error.h"
#include "jit/text.h"
#include "ops/common/dtype.h"

namespace lathe::tooling {
namespace {

using ops::Field;
using Kind = Field::Kind;

using Words = std::vector<std::pair<std::string_view, std::int64_t>>;

// The proper spelling of each value that a field may have.
Words words_of(const Field& field) {
  Words words;
  if (field.kind == Kind::flag) words = {{"false", 0}, {"true", 1}};
  if (field.kind == Kind::parameter) words = {{"none", 0}, {"same", Field::kSame}};
  if (field.kind == Kind::integer && field.fallback == Field::kSame)
    words = {{"same", Field::kSame}};
  if (field.kind == Kind::parameter || field.kind == Kind::dtype) {
    for (const DType type : {DType::f16, DType::bf16, DType::f32, DType::f64}) {
      words.emplace_back(ops::name_of(type), static_cast<std::int64_t>(type));
    }
  }
  for (const char* choice : field.choices) words.emplace_back(choice, words.size());
  return words;
}

std::string properly_spelled(const Field& field, const Json& value) {
  static const auto& aliases = *new std::map<std::string, std::string>{
      {"float16", "fp16"}, {"f16", "fp16"},    {"half", "fp16"},  {"bfloat16", "bf16"},
      {"float32", "fp32"}, {"f32", "fp32"},    {"float", "fp32"}, {"float64", "fp64"},
      {"f64", "fp64"},     {"double", "fp64"}, {"null", "none"},  {"1", "true"},
      {"0", "false"},      {"yes", "true"},    {"no", "false"}};
  std::string word = folded(value.is_string() ? value.get<std::string>() : excerpt(value));
  if (word.starts_with("torch.")) word.erase(0, std::string_view("torch.").size());
  if (const auto alias = aliases.find(word); alias != aliases.end()) word = alias->second;
  if (field.kind != Kind::flag && word == "false") return "none";
  if (field.kind == Kind::parameter && word == "true") return "same";
  return word;
}

std::int64_t parse_integer(const Field& field, const Json& value) {
  double number = value.is_number() ? value.get<double>() : 0;
  if (value.is_string()) {
    const std::string text = folded(value.get<std::string>());
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data(), end, number).ptr != end) number = 0;
  }
  if (number != std::floor(number) || number < 1 || number > static_cast<double>(field.max)) {
    reject("\"", field.name, "\" must be a whole number from 1 to ", field.max, ", got ",
           excerpt(value));
  }
  return static_cast<std::int64_t>(number);
}

}  // namespace

std::int64_t parse_value(const Field& field, const Json& value) {
  const std::string given = properly_spelled(field, value);
  std::string list;
  for (const auto& [word, meaning] : words_of(field)) {
    if (word == given) return meaning;
    append_item(list, word);
  }
  if (field.kind == Kind::integer) return parse_integer(field, value);
  reject("\"", field.name, "\" must be one of ", list, ", got ", excerpt(value));
}

Json problem_json(const ops::Spec& spec) {
  Json problem{{"op", spec.op->name}};
  for (const Field& field : spec.op->fields)
    problem[field.name] = value_json(field, spec[field.name]);
  return problem;
}

Json list_ops() {
  Json listed = Json::array();
  for (const ops::Op& op : ops::registry()) {
    Json fields = Json::array();
    for (const Field& field : op.fields) {
      Json values = Json::array();
      for (const auto& word : words_of(field)) values.push_back(value_json(field, word.second));
      fields.push_back(
          {{"name", field.name},
           {"help", field.help},
           {"values", values},
           {"default",
            field.fallback == Field::kRequired ? Json() : value_json(field, field.fallback)},
           {"run_time", field.run_time}});
      if (field.alias != nullptr) fields.back()["alias"] = field.alias;
    }
    listed.push_back({{"name", op.name}, {"summary", op.summary}, {"fields", fields}});
  }
  return {{"ops", listed}};
}

}  // namespace lathe::tooling
