#include "ops/core/op.h"

#include <algorithm>

namespace lathe::ops {
namespace {

using Role = Field::Role;

std::vector<Field> with_roles(std::span<const Field> list, int variant,
                              std::initializer_list<Role> roles) {
  std::vector<Field> chosen;
  for (const Role role : roles) {
    std::ranges::copy_if(flattened(list, variant), std::back_inserter(chosen),
                         [&](const Field& field) { return field.role == role; });
  }
  return chosen;
}

Field count_in(std::span<const Field> list, int variant) {
  for (const Field& field : flattened(list, variant)) {
    if (field.is_count) return field;
  }
  fail(LATHE_ERROR_INTERNAL, "a problem has no count");
}

Box with_variant(std::span<const Field> list, int variant) {
  Box problem;
  for (const Field& field : with_roles(list, variant, {Role::variant}))
    field.member.set(problem.data(), variant);
  return problem;
}

}  // namespace

Op::Op(const Identity& identity, const Tables& tables, std::size_t args_size,
       std::size_t params_size)
    : index(identity.index),
      name(identity.name),
      variant(identity.variant),
      summary(identity.summary),
      arguments(tables.arguments),
      args_bytes(args_size),
      params_bytes(params_size),
      companions(tables.companions),
      former_knobs(tables.former_knobs),
      fields(with_roles(tables.problem, variant, {Role::key, Role::size})),
      knobs(with_roles(tables.config, variant, {Role::knob})),
      count(count_in(tables.problem, variant)),
      blank_problem(with_variant(tables.problem, variant)),
      config_(find_argument(Argument::Role::config)) {}

const Field* Op::find_field(std::string_view field_name) const {
  const auto found = std::ranges::find(fields, field_name, &Field::name);
  return found == fields.end() ? nullptr : &*found;
}

const Argument* Op::find_argument(Argument::Role role) const {
  const auto found = std::ranges::find(arguments, role, &Argument::role);
  return found == arguments.end() ? nullptr : &*found;
}

const Op* find_op(std::string_view name) {
  const auto found = std::ranges::find(registry(), name, &Op::name);
  return found == registry().end() ? nullptr : *found;
}

}  // namespace lathe::ops
