#include "base/field.h"

namespace lathe {

std::string Field::word_for(std::int64_t value) const {
  if (value == kSame) return "same";
  if (kind == Kind::flag) return value != 0 ? "true" : "false";
  if (kind == Kind::choice) return words[value];
  return kind == Kind::dtype ? name_of(static_cast<DType>(value)) : std::to_string(value);
}

std::vector<Field> flattened(std::span<const Field> list, int variant) {
  std::vector<Field> all;
  for (const Field& field : list) {
    if (!field.variants.hold(variant)) continue;
    if (field.role != Field::Role::nested) all.push_back(field);
    for (Field inner : flattened({field.inner, field.inner_count}, variant)) {
      inner.member.offset += field.member.offset;
      all.push_back(inner);
    }
  }
  return all;
}

}  // namespace lathe
