// The tools of lathe/tools.h, which return JSON text, other helpers, and the command line.
#include <array>
#include <span>
#include <vector>

#include "cli/command_line.h"
#include "python/binding/arguments.h"

namespace lathe::python {
namespace {

template <class Tool>
PyObject* report_of(const Tool& tool) {
  char* text = nullptr;
  call_without_gil([&](lathe_context* held) { return tool(held, &text); });
  const std::unique_ptr<char, decltype(&lathe_free)> owned(text, lathe_free);
  return PyUnicode_FromString(text);
}

// The texts live as long as the tuple does.
std::vector<const char*> texts_of(PyObject* tuple) { return converted(tuple, text_of); }

int32_t number_of(PyObject* object) {
  int number = 0;
  if (PyArg_Parse(object, "i", &number) == 0) throw Raised{};
  return number;
}

// Lets Ctrl-C stop a warm-up. Python runs signal handlers on the main thread alone.
int32_t check_for_interrupt(void* /*user*/, int64_t /*done*/, int64_t /*total*/,
                            const char* /*kernel*/) {
  if (PyGILState_GetThisThreadState() == nullptr) return 0;
  const PyGILState_STATE state = PyGILState_Ensure();
  const int32_t interrupted = PyErr_CheckSignals();
  PyGILState_Release(state);
  return interrupted;
}

// From a tuple of paths and one of texts.
std::vector<lathe_manifest> manifests_of(PyObject* const* values) {
  const std::vector<const char*> paths = texts_of(values[0]);
  const std::vector<const char*> texts = texts_of(values[1]);
  require_count(static_cast<Py_ssize_t>(texts.size()), paths.size());
  std::vector<lathe_manifest> manifests(paths.size());
  for (std::size_t i = 0; i < paths.size(); ++i) manifests[i] = {paths[i], texts[i]};
  return manifests;
}

// Ctrl-C stops a tool by its callback, and leaves its exception behind.
template <class Tool>
PyObject* report_unless_interrupted(const Tool& tool) {
  Reference report = own(report_of(tool));
  return PyErr_Occurred() == nullptr ? report.release() : nullptr;
}

PyObject* warmup(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 5);
  const std::vector<lathe_manifest> manifests = manifests_of(values);
  const std::vector<const char*> targets = texts_of(values[2]);
  const lathe_warmup_args args{sizeof(args),        manifests.data(), manifests.size(),
                               targets.data(),      targets.size(),   number_of(values[3]),
                               check_for_interrupt, nullptr,          number_of(values[4])};
  return report_unless_interrupted(
      [&](lathe_context* held, char** text) { return lathe_warmup(held, &args, text); });
}

PyObject* prepare(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 4);
  const std::vector<lathe_manifest> manifests = manifests_of(values);
  const lathe_prepare_args args{
      sizeof(args),         manifests.data(),    manifests.size(), number_of(values[2]),
      number_of(values[3]), check_for_interrupt, nullptr};
  return report_unless_interrupted(
      [&](lathe_context* held, char** text) { return lathe_prepare(held, &args, text); });
}

PyObject* model_manifest(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 11);
  const lathe_model_args args{sizeof(args),         {text_of(values[0]), text_of(values[1])},
                              text_of(values[2]),   text_of(values[3]),
                              number_of(values[4]), number_of(values[5]),
                              number_of(values[6]), {text_of(values[7]), text_of(values[8])},
                              text_of(values[9]),   text_of(values[10])};
  return report_of(
      [&](lathe_context* /*held*/, char** text) { return lathe_model_manifest(&args, text); });
}

PyObject* explain(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 5);
  const lathe_explain_args args{sizeof(args),       text_of(values[0]),   text_of(values[1]),
                                text_of(values[2]), number_of(values[3]), number_of(values[4])};
  return report_of(
      [&](lathe_context* held, char** text) { return lathe_explain(held, &args, text); });
}

PyObject* bench(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 4);
  const lathe_bench_args args{sizeof(args), text_of(values[0]), text_of(values[1]),
                              number_of(values[2]), number_of(values[3])};
  return report_of(
      [&](lathe_context* held, char** text) { return lathe_bench(held, &args, text); });
}

PyObject* slot_size(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 2);
  const auto size = [&](const char* name, int i) {
    return static_cast<int32_t>(integer_of("BeamSearch", name, values[i], sizeof(int32_t)));
  };
  std::size_t bytes = 0;
  check(lathe_beam_slot_size(size("beams", 0), size("max_length", 1), &bytes));
  return PyLong_FromSize_t(bytes);
}

PyObject* doctor(PyObject* const* /*values*/, Py_ssize_t /*count*/) {
  return report_of(lathe_doctor);
}

PyObject* command_line(PyObject* const* values, Py_ssize_t count) {
  std::vector<const char*> words{"lathe"};
  for (PyObject* value : std::span(values, count)) words.push_back(text_of(value));
  return PyLong_FromLong(cli::run_command_line(static_cast<int>(words.size()), words.data()));
}

}  // namespace

PyMethodDef* tool_methods() {
  static std::array methods{method<warmup>("warmup"),
                            method<prepare>("prepare"),
                            method<model_manifest>("model_manifest"),
                            method<explain>("explain"),
                            method<bench>("bench"),
                            method<slot_size>("beam_slot_size"),
                            method<doctor>("doctor"),
                            method<command_line>("command_line"),
                            PyMethodDef{}};
  return methods.data();
}

}  // namespace lathe::python
