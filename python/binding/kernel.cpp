// Users' own templates. _native.pyi describes these functions, and kernel.py checks their input.
#include <array>
#include <deque>

#include "python/binding/arrays.h"

namespace lathe::python {
namespace {

constexpr const char* kCapsuleName = "lathe.Kernel";

struct Owned {
  std::shared_ptr<lathe_context> context = python::context();  // it must outlive the kernel
  std::unique_ptr<lathe_kernel, decltype(&lathe_kernel_destroy)> kernel{nullptr,
                                                                        lathe_kernel_destroy};
};

Owned* owned_by(PyObject* capsule) {
  return static_cast<Owned*>(PyCapsule_GetPointer(capsule, kCapsuleName));
}

lathe_header header_of(PyObject* pair) {
  lathe_header header{};
  if (PyArg_ParseTuple(pair, "ss", &header.name, &header.text) == 0) throw Raised{};
  return header;
}

lathe_constant constant_of(PyObject* members) {
  lathe_constant constant{};
  if (PyArg_ParseTuple(members, "slld", &constant.name, &constant.type, &constant.integer,
                       &constant.real) == 0)
    throw Raised{};
  return constant;
}

lathe_status load(Owned& owned, const lathe_template& source, std::vector<std::size_t>& sizes) {
  lathe_kernel* kernel = nullptr;
  lathe_status status = lathe_kernel_create(owned.context.get(), &source, nullptr, &kernel);
  owned.kernel.reset(kernel);
  std::size_t count = 0;
  if (status == LATHE_OK) status = lathe_kernel_parameters(kernel, nullptr, nullptr, 0, &count);
  if (status != LATHE_OK) return status;
  sizes.resize(count);
  return lathe_kernel_parameters(kernel, nullptr, sizes.data(), count, &count);
}

PyObject* create_kernel(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 5);
  const std::vector<lathe_header> headers = converted(values[2], header_of);
  const std::vector<lathe_constant> constants = converted(values[3], constant_of);
  const lathe_template source{sizeof(source),  text_of(values[0]), text_of(values[1]),
                              headers.data(),  headers.size(),     constants.data(),
                              constants.size()};
  int device = 0;
  if (PyArg_Parse(values[4], "i", &device) == 0) throw Raised{};

  auto owned = std::make_unique<Owned>();
  std::vector<std::size_t> sizes;
  call_without_gil([&](lathe_context* /*held*/) {
    const int32_t before = lathe_use_device(device);
    const lathe_status status = load(*owned, source, sizes);
    lathe_use_device(before);
    return status;
  });
  const Reference listed = tuple_of(std::vector<std::int64_t>(sizes.begin(), sizes.end()));
  const Reference capsule = own(
      PyCapsule_New(owned.release(), kCapsuleName, [](PyObject* self) { delete owned_by(self); }));
  return PyTuple_Pack(2, capsule.get(), listed.get());
}

PyObject* launch_kernel(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 5);
  const Owned* owned = owned_by(values[0]);
  if (owned == nullptr) throw Raised{};
  lathe_launch_args args{};
  args.struct_size = sizeof(args);
  if (PyArg_ParseTuple(values[3], "IIIIIIII", args.grid, args.grid + 1, args.grid + 2, args.block,
                       args.block + 1, args.block + 2, &args.cluster, &args.shared_bytes) == 0) {
    throw Raised{};
  }

  Arrays arrays(text_of(values[1]), values[4]);
  std::deque<std::string> names;
  std::deque<void*> addresses;
  std::vector<void*> arguments = converted(values[2], [&](PyObject* item) -> void* {
    const std::string& name = names.emplace_back("argument " + std::to_string(names.size()));
    if (PyBytes_Check(item)) return PyBytes_AsString(item);
    return &addresses.emplace_back(arrays.address(name.c_str(), item));
  });
  args.arguments = arguments.data();
  arrays.call_on_stream([&](lathe_context* /*held*/, lathe_stream stream) {
    return lathe_kernel_launch(owned->kernel.get(), &args, stream);
  });
  Py_RETURN_NONE;
}

}  // namespace

PyMethodDef* kernel_methods() {
  static std::array methods{method<create_kernel>("create_kernel"),
                            method<launch_kernel>("launch_kernel"), PyMethodDef{}};
  return methods.data();
}

}  // namespace lathe::python
