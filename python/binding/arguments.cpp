#include "python/binding/arguments.h"

#include <utility>

namespace lathe::python {
namespace {

struct Workspace {
  void* data;
  std::size_t bytes;
};

void require_number(bool failed, const char* op, const char* name, const char* kind) {
  if (!failed || PyErr_Occurred() == nullptr) return;
  PyErr_Clear();
  raise(LATHE_ERROR_INVALID_ARGUMENT, std::string(op) + ": " + name + " must be " + kind);
}

}  // namespace

int32_t integer_of(const char* op, const char* name, PyObject* value) {
  const long number = PyLong_AsLong(value);
  require_number(number == -1, op, name, "an int");
  if (!std::in_range<int32_t>(number)) {
    raise(LATHE_ERROR_INVALID_ARGUMENT,
          std::string(op) + ": " + name + " must fit in 32 bits, got " + std::to_string(number));
  }
  return static_cast<int32_t>(number);
}

void set_field(const char* op, const Field& field, PyObject* value, void* member, Arrays& arrays) {
  if (field.kind == Field::Kind::real) {
    const double number = *static_cast<double*>(member) = PyFloat_AsDouble(value);
    require_number(number == -1, op, field.name, "a float");
  } else if (field.kind == Field::Kind::integer) {
    *static_cast<int32_t*>(member) = integer_of(op, field.name, value);
  } else if (value == Py_None) {
    return;
  } else if (field.kind == Field::Kind::tensor || field.kind == Field::Kind::output) {
    arrays.view(field.name, value, *static_cast<lathe_tensor*>(member),
                field.kind == Field::Kind::output ? Use::write : Use::read);
  } else if (field.kind == Field::Kind::text) {
    *static_cast<const char**>(member) = text_of(value);
  } else {
    auto& workspace = *static_cast<Workspace*>(member);
    arrays.view_bytes(field.name, value, workspace.data, workspace.bytes);
  }
}

}  // namespace lathe::python
