// Everything about a call that its planner may look at, for any op.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/json_name.h"
#include "ops/core/op.h"

namespace lathe::ops {

class Problem {
 public:
  // From what the op's check returned.
  Problem(const Op& op, const Box& unsettled) : op_(&op), box_(op.settle(unsettled)) {}

  // With a value for each of op.fields, which may be Field::kSame.
  Problem(const Op& op, std::span<const std::int64_t> values);

  // With every field at its default.
  explicit Problem(const Op& op);

  const Op& op() const { return *op_; }
  const Box& box() const { return box_; }

  std::int64_t operator[](const Field& field) const { return field.member.get(box_.data()); }
  std::int64_t count() const { return (*this)[op_->count]; }
  std::vector<std::int64_t> values() const;

  // Whether the op has this flag, and it has this value.
  bool has_flag(std::string_view name, bool value) const;

  // The other fields stay as they are, but for the derived ones.
  Problem with(const Field& field, std::int64_t value) const;

  // As an entry of a manifest, on one line.
  std::string entry(const std::string& config = "") const;

 private:
  const Op* op_;
  Box box_;
};

// A field's value, in its proper spelling.
Json value_json(const Field& field, std::int64_t value);

}  // namespace lathe::ops
