// Views the arrays of one call through DLPack, with no copy.
#pragma once

#include <array>

#include "lathe/dlpack.h"
#include "python/binding/module.h"

namespace lathe::python {

class Arrays {
 public:
  // `stream` is a number, or None for the first array's framework's current stream.
  Arrays(const char* op, PyObject* stream);

  // The view is good while this object lives. All arrays must be on one GPU.
  void view(const char* name, PyObject* array, lathe_tensor& tensor);
  void view_bytes(const char* name, PyObject* array, void*& data, std::size_t& bytes);

  int device() const { return device_; }
  lathe_stream stream() const { return static_cast<lathe_stream>(stream_); }

 private:
  DLTensor describe(const char* name, PyObject* array);
  DLTensor describe_by_capsule(const char* name, PyObject* array);
  void check_device(const char* name, int type, int ordinal);
  [[noreturn]] void refuse(const char* name, const std::string& reason) const;

  const char* op_;
  void* stream_ = nullptr;
  bool knows_stream_ = false;
  int device_ = -1;
  const char* first_name_ = nullptr;
  std::array<Reference, 24> capsules_;
  std::size_t capsule_count_ = 0;
};

}  // namespace lathe::python
