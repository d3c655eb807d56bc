#include "ops/core/problem.h"

#include "base/json.h"

namespace lathe::ops {
namespace {

// What `value` means for this field, beside these values of all fields.
std::int64_t resolved(const Op& op, const Field& field, std::int64_t value,
                      std::span<const std::int64_t> values) {
  if (value != Field::kSame) return value;
  for (const char* name : field.models) {
    if (name == nullptr) break;
    const Field& model = *op.find_field(name);
    const std::int64_t same = resolved(op, model, values[&model - op.fields.data()], values);
    if (same != 0) return same;
  }
  return 0;
}

Box box_of(const Op& op, std::span<const std::int64_t> values) {
  Box box = op.blank_problem;
  for (std::size_t i = 0; i < values.size(); ++i)
    op.fields[i].member.set(box.data(), resolved(op, op.fields[i], values[i], values));
  return box;
}

std::vector<std::int64_t> defaults_of(const Op& op) {
  std::vector<std::int64_t> values;
  values.reserve(op.fields.size());
  for (const Field& field : op.fields) values.push_back(field.fallback);
  return values;
}

}  // namespace

Problem::Problem(const Op& op, std::span<const std::int64_t> values)
    : Problem(op, box_of(op, values)) {}

Problem::Problem(const Op& op) : Problem(op, defaults_of(op)) {}

std::vector<std::int64_t> Problem::values() const {
  std::vector<std::int64_t> all;
  all.reserve(op_->fields.size());
  for (const Field& field : op_->fields) all.push_back((*this)[field]);
  return all;
}

bool Problem::has_flag(std::string_view name, bool value) const {
  const Field* field = op_->find_field(name);
  return field != nullptr && ((*this)[*field] != 0) == value;
}

Problem Problem::with(const Field& field, std::int64_t value) const {
  Box changed = box_;
  field.member.set(changed.data(), value);
  return {*op_, changed};
}

std::string Problem::entry(const std::string& config) const {
  const std::vector<std::int64_t> all = values();
  Json entry{{"op", op_->name}};
  for (const Field& field : op_->fields) {
    if (field.role == Field::Role::key &&
        (*this)[field] != resolved(*op_, field, field.fallback, all)) {
      entry[field.name] = value_json(field, (*this)[field]);
    }
  }
  if (!config.empty()) entry["config"] = config;
  return entry.dump(-1, ' ', true, Json::error_handler_t::replace);
}

Json value_json(const Field& field, std::int64_t value) {
  if (field.kind == Field::Kind::flag) return value != 0;
  if (field.kind == Field::Kind::integer && value != Field::kSame) return value;
  return field.word_for(value);
}

}  // namespace lathe::ops
