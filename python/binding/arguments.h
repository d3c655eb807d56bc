// Turns a dict of a call's Python values into its op's C struct.
#pragma once

#include <array>
#include <span>

#include "python/binding/op_table.h"

namespace lathe::python {

std::int64_t integer_of(const char* op, const char* name, PyObject* value, std::size_t bytes);

class Arguments {
 public:
  // The dict must keep its values alive. Besides the op's arguments, it may have "stream".
  Arguments(const Op& op, PyObject* dict);

  // Fills in all but the tensors and the workspace.
  void set_options();

  // Null for what is missing or None.
  PyObject* value(std::size_t place) const { return given_.has(place) ? values_[place] : nullptr; }
  Places given() const { return given_; }
  PyObject* stream() const { return stream_; }

  template <class T>
  T& member(std::size_t offset) {
    return *reinterpret_cast<T*>(struct_.data() + offset);
  }
  lathe_tensor& tensor(std::size_t place) {
    return member<lathe_tensor>(op.arguments[place].offset);
  }
  const void* c_struct() const { return struct_.data(); }

  // What to allocate for an output, from the tensors that have been filled in.
  lathe_output shape_of(std::size_t place) const;

  const Op& op;

 private:
  void set_option(const Argument& argument, PyObject* value);
  std::int64_t choice_of(const Argument& argument, PyObject* value) const;
  [[noreturn]] void refuse(const Argument& argument, const std::string& reason) const;

  PyObject* stream_ = Py_None;
  Places named_;
  Places given_;                                     // named, and not None
  std::array<PyObject*, Op::kMaxArguments> values_;  // of those named
  alignas(std::max_align_t) std::array<std::byte, Op::kMaxStructBytes> struct_;
};

}  // namespace lathe::python
