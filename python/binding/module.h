// What the parts of the extension module share. All of it needs the GIL.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <new>
#include <span>
#include <string>
#include <vector>

#include "lathe/lathe.h"

namespace lathe::python {

// Thrown once Python's error indicator has been set.
struct Raised {};

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

inline Reference own(PyObject* object) {
  if (object == nullptr) throw Raised{};
  return Reference(object);
}

[[noreturn]] void raise(lathe_status status, const std::string& message);

inline void check(lathe_status status) {
  if (status != LATHE_OK) raise(status, lathe_last_error());
}

// Made on first use. A caller's copy keeps it alive while another thread replaces it.
std::shared_ptr<lathe_context> context();

// A call may compile, or wait for room in the GPU's queue.
template <class Call>
void call_without_gil(const Call& call) {
  const std::shared_ptr<lathe_context> held = context();
  PyThreadState* state = PyEval_SaveThread();
  const lathe_status status = call(held.get());
  PyEval_RestoreThread(state);
  check(status);
}

// Null for None.
const char* text_of(PyObject* object);

Reference tuple_of(std::span<const std::int64_t> numbers);

// convert(item) for each item of a tuple, in order.
template <class Convert>
auto converted(PyObject* tuple, const Convert& convert) {
  const Py_ssize_t count = PyTuple_Size(tuple);
  if (count < 0) throw Raised{};
  std::vector<decltype(convert(tuple))> values(count);
  for (Py_ssize_t i = 0; i < count; ++i) values[i] = convert(PyTuple_GetItem(tuple, i));
  return values;
}

using Function = PyObject* (*)(PyObject* const* args, Py_ssize_t count);

template <Function kFunction>
PyMethodDef method(const char* name) {
  PyObject* (*guarded)(PyObject*, PyObject* const*, Py_ssize_t) =
      [](PyObject* /*module*/, PyObject* const* args, Py_ssize_t count) -> PyObject* {
    try {
      return kFunction(args, count);
    } catch (const Raised&) {
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    }
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(guarded)), METH_FASTCALL,
          nullptr};
}

void require_count(Py_ssize_t count, std::size_t expected);

// Each list ends with an empty entry.
PyMethodDef* kernel_methods();
PyMethodDef* op_methods();
PyMethodDef* tool_methods();

}  // namespace lathe::python
