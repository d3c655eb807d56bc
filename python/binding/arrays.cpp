#include "python/binding/arrays.h"

namespace lathe::python {
namespace {

// The table of C functions that DLPack 1.3 lets an array type offer, to spare a Python call for
// each array. Distributions still ship headers from before it.
struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeTable* older;
  void* allocate;
  void* export_owning;
  void* import_owning;
  int (*view)(void* array, DLTensor* tensor);
  int (*current_stream)(DLDeviceType type, std::int32_t ordinal, void** stream);
};

const ExchangeTable* look_up_table(PyObject* type) {
  const Reference capsule(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"));
  const auto* table = static_cast<const ExchangeTable*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  while (table != nullptr && table->major != 1) table = table->older;
  return table != nullptr && table->view != nullptr ? table : nullptr;
}

// A program has few array types. Those remembered are kept alive, so their addresses stay theirs.
const ExchangeTable* table_of(PyObject* array) {
  static std::array<std::pair<PyObject*, const ExchangeTable*>, 8> known{};
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(array));
  for (auto& entry : known) {
    if (entry.first == nullptr) entry = {Py_NewRef(type), look_up_table(type)};
    if (entry.first == type) return entry.second;
  }
  return look_up_table(type);
}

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

Arrays::Arrays(const char* op, PyObject* stream) : op_(op), knows_stream_(stream != Py_None) {
  if (!knows_stream_) return;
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

DLTensor Arrays::describe(const char* name, PyObject* array) {
  const ExchangeTable* table = table_of(array);
  if (table == nullptr) return describe_by_capsule(name, array);
  DLTensor tensor{};
  if (table->view(array, &tensor) != 0) refuse(name, "cannot be viewed: " + take_error_text());
  check_device(name, tensor.device.device_type, tensor.device.device_id);
  if (!knows_stream_ && table->current_stream(kDLCUDA, device_, &stream_) != 0) throw Raised{};
  knows_stream_ = true;
  return tensor;
}

DLTensor Arrays::describe_by_capsule(const char* name, PyObject* array) {
  const Reference place(PyObject_CallMethod(array, "__dlpack_device__", nullptr));
  int type = 0;
  int ordinal = 0;
  if (!place || PyArg_ParseTuple(place.get(), "ii", &type, &ordinal) == 0) {
    refuse(name, "must be a tensor or another DLPack array: " + take_error_text());
  }
  check_device(name, type, ordinal);
  knows_stream_ = true;
  // Its framework makes this stream wait for the array. DLPack calls the default stream 1.
  const Reference keywords = own(Py_BuildValue(
      "{sK}", "stream", stream_ == nullptr ? 1ULL : reinterpret_cast<std::uintptr_t>(stream_)));
  const Reference exporter = own(PyObject_GetAttrString(array, "__dlpack__"));
  Reference& capsule = capsules_.at(capsule_count_++);
  capsule.reset(PyObject_Call(exporter.get(), own(PyTuple_New(0)).get(), keywords.get()));
  const void* managed = capsule ? PyCapsule_GetPointer(capsule.get(), "dltensor") : nullptr;
  if (managed == nullptr) refuse(name, "cannot be viewed: " + take_error_text());
  return static_cast<const DLManagedTensor*>(managed)->dl_tensor;
}

void Arrays::view(const char* name, PyObject* array, lathe_tensor& tensor) {
  const DLTensor source = describe(name, array);
  if (lathe_dtype_from_dlpack(source.dtype) == LATHE_DTYPE_NONE) {
    refuse(name, "has the dtype " + dtype_name(source.dtype) + ", which lathe does not support");
  }
  if (const char* reason = lathe_tensor_from_dlpack(&source, &tensor)) refuse(name, reason);
}

void Arrays::view_bytes(const char* name, PyObject* array, void*& data, std::size_t& bytes) {
  const DLTensor source = describe(name, array);
  if (source.ndim != 1 ||
      (source.strides != nullptr && source.shape[0] > 1 && source.strides[0] != 1)) {
    refuse(name, "must have one axis, and be contiguous");
  }
  data = static_cast<char*>(source.data) + source.byte_offset;
  bytes = source.shape[0] * source.dtype.bits * source.dtype.lanes / 8;
}

}  // namespace lathe::python
