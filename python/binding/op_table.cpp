#include "python/binding/op_table.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

namespace lathe::python {
namespace {

using Role = Argument::Role;

Reference add_place(const Reference& places, const std::string& name, std::size_t place) {
  Reference key = own(PyUnicode_InternFromString(name.c_str()));
  if (PyDict_SetItem(places.get(), key.get(), own(PyLong_FromSize_t(place)).get()) != 0)
    throw Raised{};
  return key;
}

bool is_floating(const std::string& dtype) { return dtype.find("float") != std::string::npos; }

void read_op(const nlohmann::json& listed, Op& op) {
  const std::map<std::string, Role> roles{
      {"input", Role::input}, {"output", Role::output}, {"updated", Role::updated},
      {"flag", Role::flag},   {"choice", Role::choice}, {"integer", Role::integer},
      {"real", Role::real},   {"config", Role::config}, {"workspace", Role::workspace}};
  op.name = listed["name"];
  op.struct_size = listed["struct_size"];
  op.places = own(PyDict_New());
  int number = -1;
  for (const nlohmann::json& argument : listed["arguments"]) {
    ++number;
    if (argument["role"] == "workspace_bytes") op.workspace_bytes_offset = argument["offset"];
    const auto role = roles.find(argument["role"]);
    if (role == roles.end() || argument["used"] == false) continue;
    if (std::ranges::any_of(argument["dtypes"], is_floating)) op.floating.add(op.arguments.size());
    op.arguments.push_back({argument["name"],
                            add_place(op.places, argument["name"], op.arguments.size()),
                            role->second, number, argument["offset"], argument["bytes"],
                            argument["zero_means_default"], argument["words"]});
  }
  if (op.arguments.size() > Op::kMaxArguments || op.struct_size > Op::kMaxStructBytes)
    raise(LATHE_ERROR_INTERNAL, op.name + " has more arguments than the extension has room for");
  for (std::size_t place = 0; place < op.arguments.size(); ++place) {
    const Role role = op.arguments[place].role;
    if (role == Role::output || role == Role::updated) op.written.add(place);
    if (role == Role::input || op.written.has(place)) {
      op.tensors.add(place);
    } else if (role == Role::workspace) {
      op.workspace = &op.arguments[place];
    } else {
      op.options.add(place);
    }
  }
}

OpTable read_table() {
  char* text = nullptr;
  check(lathe_list_ops(&text));
  const std::unique_ptr<char, decltype(&lathe_free)> owned(text, lathe_free);
  const nlohmann::json report = nlohmann::json::parse(text);
  OpTable table{text, std::vector<Op>(report["ops"].size()), own(PyDict_New()), report["dtypes"]};
  for (std::size_t i = 0; i < table.ops.size(); ++i) {
    table.ops[i].number = static_cast<int>(i);
    read_op(report["ops"][i], table.ops[i]);
    add_place(table.places, table.ops[i].name, i);
  }
  return table;
}

}  // namespace

std::size_t Op::place_of(PyObject* key) const {
  PyObject* place = PyDict_GetItem(places.get(), key);
  if (place == nullptr) refuse_keyword(key);
  return PyLong_AsSize_t(place);
}

void Op::refuse_keyword(PyObject* key) const {
  PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument %R", name.c_str(), key);
  throw Raised{};
}

std::size_t Op::place_of(int argument_number) const {
  return std::ranges::find(arguments, argument_number, &Argument::number) - arguments.begin();
}

const Op& OpTable::operator[](PyObject* name) const {
  PyObject* place = PyDict_GetItem(places.get(), name);
  if (place != nullptr) return ops[PyLong_AsSize_t(place)];
  PyErr_Format(PyExc_KeyError, "there is no op %R", name);
  throw Raised{};
}

const OpTable& op_table() {
  static const OpTable& table = *new OpTable(read_table());
  return table;
}

}  // namespace lathe::python
