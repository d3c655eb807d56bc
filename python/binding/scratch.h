// A workspace from PyTorch's allocator with no tensor around it, which would add half a
// microsecond.
#pragma once

#include "python/binding/module.h"

namespace lathe::python {

class Scratch {
 public:
  // What torch.cuda.caching_allocator_alloc and caching_allocator_delete call.
  struct Allocator {
    Reference allocate;
    Reference free;
  };

  // On the current device. Once this has ended, later work on `stream` may get the same memory.
  Scratch(const Allocator& allocator, std::size_t bytes, void* stream)
      : allocator_(allocator),
        address_(own(PyObject_CallFunctionObjArgs(
            allocator.allocate.get(), own(PyLong_FromSize_t(bytes)).get(),
            own(PyLong_FromVoidPtr(stream)).get(), nullptr))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Python may not be called while a refused launch's error is set.
  ~Scratch() {
    PyObject* type = nullptr;
    PyObject* value = nullptr;
    PyObject* traceback = nullptr;
    PyErr_Fetch(&type, &value, &traceback);
    Py_DecRef(PyObject_CallFunctionObjArgs(allocator_.free.get(), address_.get(), nullptr));
    PyErr_Restore(type, value, traceback);
  }

  void* data() const { return PyLong_AsVoidPtr(address_.get()); }

 private:
  const Allocator& allocator_;
  Reference address_;
};

}  // namespace lathe::python
