#include "python/binding/arguments.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace lathe::python {
namespace {

using Role = Argument::Role;

void require_number(bool failed, const char* op, const char* name, const char* kind) {
  if (!failed || PyErr_Occurred() == nullptr) return;
  PyErr_Clear();
  raise(LATHE_ERROR_INVALID_ARGUMENT, std::string(op) + ": " + name + " must be " + kind);
}

}  // namespace

std::int64_t integer_of(const char* op, const char* name, PyObject* value, std::size_t bytes) {
  const long number = PyLong_AsLong(value);
  require_number(number == -1, op, name, "an int");
  if (bytes == sizeof(int32_t) && !std::in_range<int32_t>(number)) {
    raise(LATHE_ERROR_INVALID_ARGUMENT,
          std::string(op) + ": " + name + " must fit in 32 bits, got " + std::to_string(number));
  }
  return number;
}

Arguments::Arguments(const Op& called, PyObject* dict) : op(called) {
  static PyObject* const stream_key = PyUnicode_InternFromString("stream");
  PyObject* key = nullptr;
  PyObject* given = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &given) != 0;) {
    if (PyObject* number = PyDict_GetItem(op.places.get(), key)) {
      const std::size_t place = PyLong_AsSize_t(number);
      values_[place] = given;
      named_.add(place);
      if (given != Py_None) given_.add(place);
    } else if (PyObject_RichCompareBool(key, stream_key, Py_EQ) == 1) {
      stream_ = given;
    } else {
      op.refuse_keyword(key);
    }
  }
  std::memset(struct_.data(), 0, op.struct_size);
  member<std::size_t>(0) = op.struct_size;
}

void Arguments::refuse(const Argument& argument, const std::string& reason) const {
  raise(LATHE_ERROR_INVALID_ARGUMENT, op.name + ": " + argument.name + " " + reason);
}

std::int64_t Arguments::choice_of(const Argument& argument, PyObject* value) const {
  for (std::int64_t code = 0; PyUnicode_Check(value) && code < std::ssize(argument.words); ++code) {
    if (PyUnicode_CompareWithASCIIString(value, argument.words[code].c_str()) == 0) return code;
  }
  std::string list;
  for (const std::string& word : argument.words) list += (list.empty() ? "'" : ", '") + word + "'";
  refuse(argument, "must be one of " + list + ", got " + text_of(own(PyObject_Repr(value)).get()));
}

void Arguments::set_option(const Argument& argument, PyObject* value) {
  const char* name = argument.name.c_str();
  bool is_zero = false;
  if (argument.role == Role::config) {
    member<const char*>(argument.offset) = text_of(value);
  } else if (argument.role == Role::real) {
    const double number = member<double>(argument.offset) = PyFloat_AsDouble(value);
    require_number(number == -1, op.name.c_str(), name, "a float");
    is_zero = number == 0;
  } else {
    const std::int64_t number = argument.role == Role::choice
                                    ? choice_of(argument, value)
                                    : integer_of(op.name.c_str(), name, value, argument.bytes);
    if (argument.bytes == sizeof(number)) {
      member<std::int64_t>(argument.offset) = number;
    } else {
      member<std::int32_t>(argument.offset) = static_cast<std::int32_t>(number);
    }
    is_zero = number == 0;
  }
  // The C API would take it for the default.
  if (is_zero && argument.zero_means_default) refuse(argument, "must not be 0");
}

void Arguments::set_options() {
  named_.among(op.options).for_each([&](std::size_t place) {
    const Argument& argument = op.arguments[place];
    const bool may_be_none = argument.zero_means_default || argument.role == Role::choice ||
                             argument.role == Role::config;
    if (given_.has(place) || !may_be_none) set_option(argument, values_[place]);
  });
}

lathe_output Arguments::shape_of(std::size_t place) const {
  lathe_output output{};
  output.struct_size = sizeof(output);
  check(lathe_op_output(op.number, c_struct(), op.arguments[place].number, &output));
  return output;
}

}  // namespace lathe::python
