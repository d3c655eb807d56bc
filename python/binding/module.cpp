#include "python/binding/module.h"

#include <array>

namespace lathe::python {
namespace {

std::shared_ptr<lathe_context>& current_context() {
  static auto& current = *new std::shared_ptr<lathe_context>;
  return current;
}

void replace_context(const lathe_context_options* options) {
  lathe_context* made = nullptr;
  check(lathe_context_create(options, &made));
  current_context().reset(made, lathe_context_destroy);
}

PyObject* configure(PyObject* const* args, Py_ssize_t count) {
  require_count(count, 6);
  const lathe_context_options options{sizeof(options),
                                      text_of(args[0]),
                                      static_cast<int32_t>(PyLong_AsLong(args[1])),
                                      static_cast<int32_t>(PyLong_AsLong(args[2])),
                                      nullptr,
                                      nullptr,
                                      nullptr,
                                      text_of(args[3]),
                                      text_of(args[4]),
                                      text_of(args[5])};
  if (PyErr_Occurred() != nullptr) throw Raised{};
  replace_context(&options);
  Py_RETURN_NONE;
}

PyObject* counters(PyObject* const* /*args*/, Py_ssize_t /*count*/) {
  lathe_counters now{};
  now.struct_size = sizeof(now);
  check(lathe_get_counters(context().get(), &now));
  return Py_BuildValue("KKKK", now.memory_hits, now.disk_hits, now.compiles, now.cache_errors);
}

PyObject* add_nvrtc_path(PyObject* const* args, Py_ssize_t count) {
  require_count(count, 1);
  check(lathe_add_nvrtc_path(text_of(args[0])));
  Py_RETURN_NONE;
}

}  // namespace

void raise(lathe_status status, const std::string& message) {
  const Reference errors = own(PyImport_ImportModule("lathe.errors"));
  const Reference text = own(PyUnicode_DecodeFSDefault(message.c_str()));
  const Reference error = own(PyObject_CallMethod(errors.get(), "from_status", "Os", text.get(),
                                                  lathe_status_name(status)));
  PyErr_SetObject(own(PyObject_Type(error.get())).get(), error.get());
  throw Raised{};
}

std::shared_ptr<lathe_context> context() {
  if (!current_context()) replace_context(nullptr);
  return current_context();
}

const char* text_of(PyObject* object) {
  char* text = nullptr;
  if (object == Py_None) return nullptr;
  // Both refuse text with a zero byte in it.
  const bool taken = PyUnicode_Check(object) ? PyArg_Parse(object, "s", &text) != 0
                                             : PyBytes_AsStringAndSize(object, &text, nullptr) == 0;
  if (!taken) throw Raised{};
  return text;
}

Reference tuple_of(std::span<const std::int64_t> numbers) {
  Reference tuple = own(PyTuple_New(std::ssize(numbers)));
  for (Py_ssize_t i = 0; i < std::ssize(numbers); ++i)
    PyTuple_SetItem(tuple.get(), i, own(PyLong_FromLongLong(numbers[i])).release());
  return tuple;
}

void require_count(Py_ssize_t count, std::size_t expected) {
  if (static_cast<std::size_t>(count) == expected) return;
  PyErr_Format(PyExc_TypeError, "expected %zu arguments, got %zd", expected, count);
  throw Raised{};
}

}  // namespace lathe::python

PyMODINIT_FUNC PyInit__native() {  // NOLINT(bugprone-reserved-identifier): Python asks for it
  using namespace lathe::python;
  static std::array methods{method<configure>("configure"), method<counters>("counters"),
                            method<add_nvrtc_path>("add_nvrtc_path"), PyMethodDef{}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT,
                                "lathe._native",
                                nullptr,
                                -1,
                                methods.data(),
                                nullptr,
                                nullptr,
                                nullptr,
                                nullptr};
  Reference module(PyModule_Create(&definition));
  if (!module || PyModule_AddFunctions(module.get(), op_methods()) != 0 ||
      PyModule_AddFunctions(module.get(), kernel_methods()) != 0 ||
      PyModule_AddFunctions(module.get(), tool_methods()) != 0 ||
      PyModule_AddStringConstant(module.get(), "version", lathe_version()) != 0) {
    return nullptr;
  }
  return module.release();
}
