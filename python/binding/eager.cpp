#include "python/binding/eager.h"

#include <algorithm>

#include "python/binding/op_table.h"

namespace lathe::python {
namespace {

Reference find(PyObject* root, std::initializer_list<const char*> path) {
  Reference found(Py_NewRef(root));
  for (const char* name : path) {
    if (found) found.reset(PyObject_GetAttrString(found.get(), name));
  }
  PyErr_Clear();
  return found;
}

bool says_yes(const Reference& function) {
  return PyObject_IsTrue(own(PyObject_CallNoArgs(function.get())).get()) != 0;
}

}  // namespace

Eager::Eager(PyObject* torch)
    : tensor_type_(find(torch, {"Tensor"})),
      empty_like_(find(torch, {"empty_like"})),
      is_grad_enabled_(find(torch, {"is_grad_enabled"})),
      count_dispatch_modes_(find(torch, {"_C", "_len_torch_dispatch_stack"})),
      is_tracing_(find(torch, {"_C", "_is_tracing"})),
      increment_version_(find(torch, {"_C", "_increment_version"})),
      forward_ad_(find(torch, {"autograd", "forward_ad"})),
      empty_strided_(find(torch, {"_C", "_dynamo", "guards", "_empty_strided_cuda"})),
      current_device_(find(torch, {"_C", "_cuda_getDevice"})),
      scratch_{find(torch, {"_C", "_cuda_cudaCachingAllocator_raw_alloc"}),
               find(torch, {"_C", "_cuda_cudaCachingAllocator_raw_delete"})},
      requires_grad_name_(own(PyUnicode_InternFromString("requires_grad"))),
      dual_level_name_(own(PyUnicode_InternFromString("_current_level"))),
      complete_(find(torch, {"Tensor", "__dlpack_c_exchange_api__"}) && empty_like_ &&
                is_grad_enabled_ && count_dispatch_modes_ && is_tracing_ && increment_version_ &&
                find(torch, {"autograd", "forward_ad", "_current_level"})) {
  for (const std::string& name : op_table().dtypes) dtypes_.push_back(find(torch, {name.c_str()}));
}

bool Eager::may_have_tangents() const {
  return PyLong_AsLong(own(PyObject_GetAttr(forward_ad_.get(), dual_level_name_.get())).get()) >= 0;
}

const Eager* Eager::for_call(PyObject* x, std::span<PyObject* const> tensors) {
  static const Eager* eager = nullptr;
  if (eager == nullptr) {
    PyObject* torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (torch == nullptr) return nullptr;
    eager = new Eager(torch);
  }
  if (!eager->complete_ || reinterpret_cast<PyObject*>(Py_TYPE(x)) != eager->tensor_type_.get() ||
      says_yes(eager->count_dispatch_modes_) || says_yes(eager->is_tracing_) ||
      eager->may_have_tangents()) {
    return nullptr;
  }
  const auto requires_grad = [](PyObject* tensor) {
    const Reference flag(PyObject_GetAttr(tensor, eager->requires_grad_name_.get()));
    if (!flag) PyErr_Clear();
    return flag.get() == Py_True;
  };
  const bool differentiated = says_yes(eager->is_grad_enabled_) &&
                              std::any_of(tensors.begin(), tensors.end(), requires_grad);
  return differentiated ? nullptr : eager;
}

bool Eager::is_current(int device) const {
  return current_device_ &&
         PyLong_AsLong(own(PyObject_CallNoArgs(current_device_.get())).get()) == device;
}

Reference Eager::empty_like(PyObject* x, const lathe_tensor& view, int code,
                            bool on_current_device) const {
  const lathe_tensor dense = lathe_contiguous(nullptr, LATHE_FP32, view.rank, view.shape);
  if (std::equal(view.strides, view.strides + view.rank, dense.strides))
    return empty(x, code, {view.shape, view.shape + view.rank}, on_current_device);
  return own(PyObject_Call(empty_like_.get(), own(PyTuple_Pack(1, x)).get(),
                           own(Py_BuildValue("{sO}", "dtype", dtypes_.at(code).get())).get()));
}

// They are kept: a model asks for the same few in every layer, and making them would add a third
// to an allocation's time.
Reference Eager::allocator_arguments(int code, std::span<const std::int64_t> shape) const {
  std::size_t hash = code;
  for (const std::int64_t size : shape) hash = 31 * hash + size;
  Request& kept = requests_[hash % kKeptRequests];
  if (!kept.arguments || kept.code != code || !std::ranges::equal(kept.shape, shape)) {
    const lathe_tensor dense =
        lathe_contiguous(nullptr, LATHE_FP32, static_cast<int>(shape.size()), shape.data());
    kept = {
        code,
        {shape.begin(), shape.end()},
        own(PyTuple_Pack(3, tuple_of(shape).get(), tuple_of({dense.strides, shape.size()}).get(),
                         dtypes_.at(code).get()))};
  }
  return Reference(Py_NewRef(kept.arguments.get()));
}

Reference Eager::empty(PyObject* x, int code, std::span<const std::int64_t> shape,
                       bool on_current_device) const {
  // The allocator that torch.compile's code calls takes 0.9 us less, but knows only one device.
  if (!empty_strided_ || !on_current_device) {
    return own(PyObject_Call(own(PyObject_GetAttrString(x, "new_empty")).get(),
                             own(PyTuple_Pack(1, tuple_of(shape).get())).get(),
                             own(Py_BuildValue("{sO}", "dtype", dtypes_.at(code).get())).get()));
  }
  return own(PyObject_CallObject(empty_strided_.get(), allocator_arguments(code, shape).get()));
}

void Eager::mark_written(std::span<PyObject* const> outputs) const {
  if (outputs.empty()) return;
  const Reference tensors = own(PyList_New(0));
  for (PyObject* output : outputs) {
    if (PyObject_IsInstance(output, tensor_type_.get()) == 1 &&
        PyList_Append(tensors.get(), output) != 0)
      throw Raised{};
  }
  own(PyObject_CallFunctionObjArgs(increment_version_.get(), tensors.get(), nullptr));
}

}  // namespace lathe::python
