// Views the arrays of one call through DLPack, with no copy.
#pragma once

#include <vector>

#include "python/binding/array_type.h"

namespace lathe::python {

// An array that lathe has just allocated is spared the checks that a caller's needs.
enum class Use { read, write, fill_new };

class Arrays {
 public:
  // `stream` is a number, or None for the first array's framework's current stream.
  Arrays(const char* op, PyObject* stream);

  // The view is good while this object lives. All arrays must be on one GPU.
  void view(const char* name, PyObject* array, lathe_tensor& tensor, Use use);
  void view_bytes(const char* name, PyObject* array, void*& data, std::size_t& bytes, Use use);
  // Of its first element, whatever its dtype and strides.
  void* address(const char* name, PyObject* array);

  int device() const { return device_; }
  void* stream() const { return stream_; }
  // Whether it is known to be the framework's, for which that allocates memory.
  bool is_on_current_stream() const { return is_on_current_stream_; }

  // Calls function(context, stream).
  template <class Function>
  void call_on_stream(const Function& function) const {
    call_without_gil([&](lathe_context* held) {
      // A framework's default stream is that of the arrays' GPU, whichever one is current.
      const int32_t before = lathe_use_device(device_);
      const lathe_status status = function(held, static_cast<lathe_stream>(stream_));
      lathe_use_device(before);
      return status;
    });
  }

 private:
  DLTensor describe(const char* name, PyObject* array, Use use);
  DLTensor describe_by_table(const char* name, PyObject* array, const ArrayType& type, Use use);
  DLTensor describe_by_capsule(const char* name, PyObject* array, Use use);
  void check_flags(const char* name, const VersionedTensor& exported) const;
  void check_device(const char* name, int type, int ordinal);
  [[noreturn]] void refuse(const char* name, const std::string& reason) const;

  const char* op_;
  void* stream_ = nullptr;
  bool is_stream_given_;
  bool is_on_current_stream_ = false;
  int device_ = -1;
  const char* first_name_ = nullptr;
  std::vector<Reference> capsules_;
};

}  // namespace lathe::python
