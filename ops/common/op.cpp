#include "ops/common/op.h"

#include "jit/error.h"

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

}  // namespace lathe::ops
