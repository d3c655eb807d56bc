#include "python/binding/arrays.h"

#include <array>

namespace lathe::python {
namespace {

std::string take_error_text() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  const std::array<Reference, 3> owned{Reference(type), Reference(value), Reference(traceback)};
  const std::string text = text_of(own(PyObject_Str(value)).get());
  return text.substr(0, text.find('\n'));
}

std::string dtype_name(DLDataType dtype) {
  constexpr std::array kKinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  return (dtype.code < kKinds.size() ? kKinds[dtype.code] : "float") + std::to_string(dtype.bits);
}

}  // namespace

Arrays::Arrays(const char* op, PyObject* stream) : op_(op), is_stream_given_(stream != Py_None) {
  if (!is_stream_given_) return;
  if (!PyLong_Check(stream)) refuse("stream", "must be a CUDA stream's handle, as an int");
  stream_ = PyLong_AsVoidPtr(stream);
  if (PyErr_Occurred() != nullptr) refuse("stream", take_error_text());
}

void Arrays::refuse(const char* name, const std::string& reason) const {
  raise(LATHE_ERROR_INVALID_ARGUMENT, std::string(op_) + ": " + name + " " + reason);
}

void Arrays::check_device(const char* name, int type, int ordinal) {
  if (type != kDLCUDA && type != kDLCUDAManaged) {
    const bool on_cpu = type == kDLCPU || type == kDLCUDAHost;
    refuse(name, std::string("must be on a CUDA device, but is on ") +
                     (on_cpu ? "the CPU" : "another kind"));
  }
  if (device_ < 0) {
    device_ = ordinal;
    first_name_ = name;
  }
  if (ordinal != device_) {
    refuse(name, "is on cuda:" + std::to_string(ordinal) + ", but " + first_name_ +
                     " is on cuda:" + std::to_string(device_));
  }
}

void Arrays::check_flags(const char* name, const VersionedTensor& exported) const {
  if ((exported.flags & VersionedTensor::kReadOnly) != 0)
    refuse(name, "is read-only, so it cannot be written");
  if ((exported.flags & VersionedTensor::kCopied) != 0)
    refuse(name, "is exported as a copy, so it cannot be written");
}

DLTensor Arrays::describe(const char* name, PyObject* array, Use use) {
  const ArrayType& type = type_of(array);
  if (use == Use::write && type.is_immutable)
    refuse(name, "is an immutable array, so it cannot be written");
  if (use != Use::fill_new && type.is_negated &&
      own(PyObject_CallFunctionObjArgs(type.is_negated.get(), array, nullptr)).get() == Py_True) {
    refuse(name, "has its negative bit set; pass its resolve_neg()");
  }
  return type.table == nullptr ? describe_by_capsule(name, array, use)
                               : describe_by_table(name, array, type, use);
}

DLTensor Arrays::describe_by_table(const char* name, PyObject* array, const ArrayType& type,
                                   Use use) {
  const ExchangeTable& table = *type.table;
  DLTensor tensor{};
  if (table.view(array, &tensor) != 0) refuse(name, "cannot be viewed: " + take_error_text());
  const bool is_first = device_ < 0;
  check_device(name, tensor.device.device_type, tensor.device.device_id);
  // A view has no flags. PyTorch, which has no read-only tensors, is spared the export.
  if (use == Use::write && !type.is_negated) {
    VersionedTensor* exported = nullptr;
    if (table.export_owning(array, &exported) != 0) throw Raised{};
    const VersionedTensor seen = *exported;
    if (seen.release != nullptr) seen.release(exported);
    check_flags(name, seen);
  }
  if (is_first) {
    void* current = nullptr;
    if (table.current_stream(kDLCUDA, device_, &current) != 0) throw Raised{};
    if (!is_stream_given_) stream_ = current;
    is_on_current_stream_ = stream_ == current;
  }
  return tensor;
}

DLTensor Arrays::describe_by_capsule(const char* name, PyObject* array, Use use) {
  const Reference place(PyObject_CallMethod(array, "__dlpack_device__", nullptr));
  int type = 0;
  int ordinal = 0;
  if (!place || PyArg_ParseTuple(place.get(), "ii", &type, &ordinal) == 0) {
    refuse(name, "must be a tensor or another DLPack array: " + take_error_text());
  }
  check_device(name, type, ordinal);
  // Its framework makes this stream wait for the array. DLPack calls the default stream 1.
  const Reference keywords = own(Py_BuildValue(
      "{sKs(ii)}", "stream", stream_ == nullptr ? 1ULL : reinterpret_cast<std::uintptr_t>(stream_),
      "max_version", 1, 0));
  const Reference exporter = own(PyObject_GetAttrString(array, "__dlpack__"));
  const Reference nothing = own(PyTuple_New(0));
  Reference& capsule = capsules_.emplace_back();
  capsule.reset(PyObject_Call(exporter.get(), nothing.get(), keywords.get()));
  // This is how DLPack tells an exporter from before 1.0.
  if (!capsule && PyErr_ExceptionMatches(PyExc_TypeError) != 0) {
    PyErr_Clear();
    PyDict_DelItemString(keywords.get(), "max_version");
    capsule.reset(PyObject_Call(exporter.get(), nothing.get(), keywords.get()));
  }
  constexpr const char* kVersioned = "dltensor_versioned";
  if (capsule && PyCapsule_IsValid(capsule.get(), kVersioned) != 0) {
    const auto& exported =
        *static_cast<VersionedTensor*>(PyCapsule_GetPointer(capsule.get(), kVersioned));
    if (exported.major != 1)
      refuse(name, "has DLPack " + std::to_string(exported.major) + ", not 1");
    if (use == Use::write) check_flags(name, exported);
    return exported.tensor;
  }
  const void* managed = capsule ? PyCapsule_GetPointer(capsule.get(), "dltensor") : nullptr;
  if (managed == nullptr) refuse(name, "cannot be viewed: " + take_error_text());
  return static_cast<const DLManagedTensor*>(managed)->dl_tensor;
}

void Arrays::view(const char* name, PyObject* array, lathe_tensor& tensor, Use use) {
  const DLTensor source = describe(name, array, use);
  if (lathe_dtype_from_dlpack(source.dtype) == LATHE_DTYPE_NONE) {
    refuse(name, "has the dtype " + dtype_name(source.dtype) + ", which lathe does not support");
  }
  if (const char* reason = lathe_tensor_from_dlpack(&source, &tensor)) refuse(name, reason);
}

void* Arrays::address(const char* name, PyObject* array) {
  const DLTensor source = describe(name, array, Use::read);
  return static_cast<char*>(source.data) + source.byte_offset;
}

void Arrays::view_bytes(const char* name, PyObject* array, void*& data, std::size_t& bytes,
                        Use use) {
  const DLTensor source = describe(name, array, use);
  if (source.ndim != 1 ||
      (source.strides != nullptr && source.shape[0] > 1 && source.strides[0] != 1)) {
    refuse(name, "must have one axis, and be contiguous");
  }
  data = static_cast<char*>(source.data) + source.byte_offset;
  bytes = source.shape[0] * source.dtype.bits * source.dtype.lanes / 8;
}

}  // namespace lathe::python
