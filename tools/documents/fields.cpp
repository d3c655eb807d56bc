#include "tools/documents/fields.h"

#include <charconv>
#include <cmath>

#include "base/text.h"

namespace lathe::tools {
namespace {

// In lower case, and with lathe's name for a dtype that has NumPy's or PyTorch's.
std::string properly_spelled(const Json& value) {
  constexpr std::string_view kTorch = "torch.";
  if (value.is_null()) return "none";
  std::string word = folded(value.is_string() ? value.get<std::string>() : excerpt(value));
  for (const DTypeInfo& dtype : kDTypes) {
    if (word.substr(word.starts_with(kTorch) ? kTorch.size() : 0) == dtype.long_name)
      return dtype.name;
  }
  return word;
}

}  // namespace

std::int64_t parse_integer(const char* name, std::int64_t least, std::int64_t most,
                           const Json& value) {
  double number = value.is_number() ? value.get<double>() : 0;
  if (value.is_string()) {
    const std::string text = folded(value.get<std::string>());
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data(), end, number).ptr != end) number = 0;
  }
  if (number != std::floor(number) || number < static_cast<double>(least) ||
      number > static_cast<double>(most))
    reject("\"", name, "\" must be a whole number from ", least, " to ", most, ", got ",
           excerpt(value));
  return static_cast<std::int64_t>(number);
}

std::vector<std::int64_t> listed_values(const Field& field) {
  std::vector<std::int64_t> values;
  if (field.kind == Field::Kind::flag) values = {0, 1};
  if (field.may_be_none) values.push_back(static_cast<std::int64_t>(DType::none));
  if (field.models[0] != nullptr) values.push_back(Field::kSame);
  for (const DTypeInfo& dtype : kDTypes) {
    if (field.dtypes.holds(dtype.type)) values.push_back(dtype.code);
  }
  for (std::int64_t word = 0; word < std::ssize(field.words); ++word) values.push_back(word);
  return values;
}

std::int64_t parse_value(const Field& field, const Json& value) {
  const std::string given = properly_spelled(value);
  std::string list;
  for (const std::int64_t listed : listed_values(field)) {
    if (field.word_for(listed) == given) return listed;
    append_item(list, field.word_for(listed));
  }
  if (field.kind == Field::Kind::integer)
    return parse_integer(field.name, field.least, field.most, value);
  reject("\"", field.name, "\" must be one of ", list, ", got ", excerpt(value));
}

Json problem_json(const ops::Problem& problem) {
  Json spelled{{"op", problem.op().name}};
  for (const Field& field : problem.op().fields)
    spelled[field.name] = ops::value_json(field, problem[field]);
  return spelled;
}

}  // namespace lathe::tools
