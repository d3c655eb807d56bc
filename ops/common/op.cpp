#include "ops/common/op.h"

#include <algorithm>
#include <bit>

#include "jit/error.h"
#include "ops/common/dtype.h"
#include "ops/common/json.h"

namespace lathe::ops {

std::int64_t Spec::operator[](std::string_view field) const {
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (op->fields[i].name == field) return values[i];
  }
  fail(LATHE_ERROR_INTERNAL, op->name, " has no field ", field);
}

DType Spec::dtype(std::string_view field) const {
  const std::int64_t value = (*this)[field];
  return static_cast<DType>(value == Field::kSame ? (*this)["dtype"] : value);
}

Json value_json(const Field& field, std::int64_t value) {
  if (field.kind == Field::Kind::flag) return value != 0;
  if (field.kind == Field::Kind::choice) return field.choices[value];
  if (value == Field::kSame) return "same";
  if (field.kind == Field::Kind::integer) return value;
  return value == 0 ? "none" : name_of(static_cast<DType>(value));
}

std::string Spec::entry() const {
  Json entry{{"op", op->name}};
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Field& field = op->fields[i];
    if (!field.run_time && values[i] != field.fallback)
      entry[field.name] = value_json(field, values[i]);
  }
  if (!config.empty()) entry["config"] = config;
  return entry.dump(-1, ' ', true, Json::error_handler_t::replace);
}

std::vector<std::int64_t> Spec::rounded_sizes() const {
  std::vector<std::int64_t> sizes;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (op->fields[i].run_time && op->fields[i].kind == Field::Kind::integer)
      sizes.push_back(static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(values[i])));
  }
  return sizes;
}

Spec make_spec(std::string_view op, std::initializer_list<Setting> settings,
               std::initializer_list<Setting> more) {
  Spec spec{&*std::ranges::find(registry(), op, &Op::name), {}};
  for (const Field& field : spec.op->fields) {
    std::int64_t& value = spec.values.emplace_back(field.fallback);
    for (const auto& list : {settings, more}) {
      for (const Setting& setting : list)
        value = setting.field == field.name ? setting.value : value;
    }
  }
  return spec;
}

}  // namespace lathe::ops
