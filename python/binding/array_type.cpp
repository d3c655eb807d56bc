#include "python/binding/array_type.h"

#include <map>
#include <string_view>

namespace lathe::python {
namespace {

// Null if there is none.
Reference attribute(PyObject* type, const char* name) {
  Reference found(PyObject_GetAttrString(type, name));
  PyErr_Clear();
  return found;
}

const ExchangeTable* table_of(PyObject* type) {
  const Reference capsule = attribute(type, "__dlpack_c_exchange_api__");
  const auto* table = static_cast<const ExchangeTable*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  while (table != nullptr && table->major != 1) table = table->older;
  return table != nullptr && table->view != nullptr ? table : nullptr;
}

bool is_immutable(PyObject* type) {
  const Reference module = own(PyObject_Str(own(PyObject_GetAttrString(type, "__module__")).get()));
  const std::string_view name = text_of(module.get());
  const std::string_view package = name.substr(0, name.find('.'));
  return package == "jax" || package == "jaxlib" || package == "tensorflow";
}

}  // namespace

// A program has few array types. They are kept alive, so that their addresses stay theirs.
const ArrayType& type_of(PyObject* array) {
  static auto& known = *new std::map<PyObject*, ArrayType>;
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(array));
  if (const auto found = known.find(type); found != known.end()) return found->second;
  ArrayType described{table_of(type), attribute(type, "is_neg"), is_immutable(type)};
  return known.emplace(Py_NewRef(type), std::move(described)).first->second;
}

}  // namespace lathe::python
