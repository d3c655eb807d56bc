// The one way to launch an op, and to ask for the shape of an output.
#include <algorithm>
#include <optional>

#include "python/binding/arguments.h"
#include "python/binding/arrays.h"
#include "python/binding/eager.h"

namespace lathe::python {
namespace {

// Through `allocate`, a Python function, or else straight from PyTorch.
class Launch {
 public:
  Launch(Arguments& call, PyObject* dict, PyObject* allocate, const Eager* eager)
      : call_(call),
        op_(call.op),
        dict_(dict),
        allocate_(allocate),
        eager_(eager),
        arrays_(op_.name.c_str(), call.stream()) {
    call.given().among(op_.tensors).for_each([&](std::size_t place) {
      view(place, call.value(place), op_.written.has(place) ? Use::write : Use::read);
    });
    call.set_options();
  }

  bool is_on_current_stream() const { return arrays_.is_on_current_stream(); }

  void add_output(PyObject* name) {
    const std::size_t place = op_.place_of(name);
    if (call_.value(place) != nullptr) return;
    const lathe_output shape = call_.shape_of(place);
    made_[place] = allocate_output(name, op_.place_of(shape.like), shape);
    made_places_.add(place);
    view(place, made_[place].get(), Use::fill_new);
  }

  // Only after the launch, so that a refused call can be tried again as it was.
  void hand_over_outputs() const {
    made_places_.for_each([&](std::size_t place) {
      if (PyDict_SetItem(dict_, op_.arguments[place].key.get(), made_[place].get()) != 0)
        throw Raised{};
    });
  }

  void run() {
    PyObject* given =
        op_.workspace == nullptr ? nullptr : call_.value(op_.workspace - op_.arguments.data());
    if (given != nullptr) {
      view_workspace(given, Use::write);
      return launch(nullptr);
    }
    // A model repeats its calls, so the last size mostly spares a second try. That counts only in
    // small calls, and a large guess would waste memory.
    constexpr std::size_t kLargestGuess = 1 << 20;
    const bool guesses = eager_ != nullptr && op_.last_workspace_bytes <= kLargestGuess;
    std::size_t bytes = guesses ? op_.last_workspace_bytes : 0;
    std::size_t needed = 0;
    while ((needed = try_with_workspace(bytes)) > bytes) bytes = needed;
    op_.last_workspace_bytes = needed;
  }

 private:
  void view(std::size_t place, PyObject* array, Use use) {
    arrays_.view(op_.arguments[place].name.c_str(), array, call_.tensor(place), use);
  }

  void view_workspace(PyObject* array, Use use) {
    arrays_.view_bytes("workspace", array, call_.member<void*>(op_.workspace->offset),
                       call_.member<std::size_t>(op_.workspace_bytes_offset), use);
  }

  void launch(std::size_t* needed) const {
    arrays_.call_on_stream([&](lathe_context* held, lathe_stream stream) {
      return lathe_op_launch(held, op_.number, call_.c_struct(), stream, needed);
    });
  }

  // Returns the bytes that the call needs. It has been launched unless those are more.
  std::size_t try_with_workspace(std::size_t bytes) {
    const Scratch::Allocator* allocator = eager_ == nullptr ? nullptr : eager_->scratch_allocator();
    std::optional<Scratch> scratch;
    Reference array;
    if (bytes > 0 && allocator != nullptr && is_on_current_device()) {
      call_.member<void*>(op_.workspace->offset) =
          scratch.emplace(*allocator, bytes, arrays_.stream()).data();
      call_.member<std::size_t>(op_.workspace_bytes_offset) = bytes;
    } else if (bytes > 0) {
      array = allocate_workspace(static_cast<std::int64_t>(bytes));
      view_workspace(array.get(), Use::fill_new);
    }
    std::size_t needed = 0;
    launch(&needed);
    return needed;
  }

  bool is_on_current_device() {
    if (!is_on_current_device_) is_on_current_device_ = eager_->is_current(arrays_.device());
    return *is_on_current_device_;
  }

  Reference allocate_output(PyObject* name, std::size_t like, const lathe_output& shape) {
    const lathe_tensor& model = call_.tensor(like);
    if (eager_ != nullptr) {
      if (shape.keeps_layout != 0)
        return eager_->empty_like(call_.value(like), model, shape.dtype, is_on_current_device());
      if (shape.by_columns == 0) {
        return eager_->empty(call_.value(0), shape.dtype, {shape.shape, shape.shape + shape.rank},
                             is_on_current_device());
      }
      const std::array turned{shape.shape[1], shape.shape[0]};
      const Reference rows =
          eager_->empty(call_.value(0), shape.dtype, turned, is_on_current_device());
      return own(PyObject_GetAttrString(rows.get(), "T"));
    }
    const Reference sizes = shape.keeps_layout != 0
                                ? Reference(Py_NewRef(Py_None))
                                : tuple_of({shape.shape, shape.shape + shape.rank});
    const char* dtype =
        shape.dtype == model.dtype ? nullptr : op_table().dtypes.at(shape.dtype).c_str();
    return own(PyObject_CallFunction(allocate_, "OOOzO", name, op_.arguments[like].key.get(),
                                     sizes.get(), dtype,
                                     shape.by_columns != 0 ? Py_True : Py_False));
  }

  Reference allocate_workspace(std::int64_t bytes) {
    if (eager_ != nullptr)
      return eager_->empty(call_.value(0), LATHE_BOOL, {&bytes, 1}, is_on_current_device());
    return own(PyObject_CallFunction(allocate_, "OO(L)sO", op_.workspace->key.get(),
                                     op_.arguments.front().key.get(), static_cast<long long>(bytes),
                                     "uint8", Py_False));
  }

  Arguments& call_;
  const Op& op_;
  PyObject* dict_;
  PyObject* allocate_;
  const Eager* eager_;
  std::array<Reference, Op::kMaxArguments> made_;
  Places made_places_;
  Arrays arrays_;
  std::optional<bool> is_on_current_device_;
};

// The tensors that a call was given.
class GivenTensors {
 public:
  GivenTensors(const Arguments& call, Places wanted) {
    call.given().among(wanted).for_each(
        [&](std::size_t place) { tensors_[count_++] = call.value(place); });
  }

  std::span<PyObject* const> all() const { return {tensors_.data(), count_}; }

 private:
  std::array<PyObject*, Op::kMaxArguments> tensors_;
  std::size_t count_ = 0;
};

// Null if the call needs more than PyTorch's allocator.
const Eager* eager_for(const Arguments& call) {
  if (call.value(0) == nullptr) return nullptr;
  return Eager::for_call(call.value(0), GivenTensors(call, call.op.floating).all());
}

PyObject* require_dict(PyObject* object) {
  if (PyDict_Check(object)) return object;
  PyErr_SetString(PyExc_TypeError, "the arguments must be a dict");
  throw Raised{};
}

// _native.pyi describes these.
PyObject* launch(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 4);
  Arguments call(op_table()[values[0]], require_dict(values[1]));
  const Eager* eager = values[3] == Py_None ? eager_for(call) : nullptr;
  if (values[3] == Py_None && eager == nullptr) Py_RETURN_FALSE;
  Launch launching(call, values[1], values[3], eager);
  if (eager != nullptr && !launching.is_on_current_stream()) Py_RETURN_FALSE;

  const Py_ssize_t outputs = PyTuple_Size(values[2]);
  if (outputs < 0) throw Raised{};
  for (Py_ssize_t i = 0; i < outputs; ++i) launching.add_output(PyTuple_GetItem(values[2], i));
  launching.run();
  launching.hand_over_outputs();
  if (eager != nullptr) eager->mark_written(GivenTensors(call, call.op.written).all());
  Py_RETURN_TRUE;
}

// From a dtype's name, a shape and strides.
lathe_tensor tensor_without_data(const Op& op, const Argument& argument, PyObject* described) {
  const char* dtype = nullptr;
  PyObject* sizes = nullptr;
  PyObject* strides = nullptr;
  if (PyArg_ParseTuple(described, "sO!O!", &dtype, &PyTuple_Type, &sizes, &PyTuple_Type,
                       &strides) == 0)
    throw Raised{};
  const std::vector<std::string>& dtypes = op_table().dtypes;
  const auto known = std::ranges::find(dtypes, std::string(dtype));
  if (known == dtypes.end()) {
    raise(LATHE_ERROR_INVALID_ARGUMENT, op.name + ": " + argument.name + " has the dtype " + dtype +
                                            ", which lathe does not support");
  }
  const auto number_of = [&](PyObject* item) {
    return integer_of(op.name.c_str(), "a size", item, sizeof(std::int64_t));
  };
  const std::vector<std::int64_t> shape = converted(sizes, number_of);
  lathe_tensor tensor = lathe_contiguous(nullptr, static_cast<lathe_dtype>(known - dtypes.begin()),
                                         static_cast<int32_t>(shape.size()), shape.data());
  const std::vector<std::int64_t> steps = converted(strides, number_of);
  std::copy_n(steps.begin(), std::min<std::size_t>(steps.size(), LATHE_MAX_RANK), tensor.strides);
  return tensor;
}

PyObject* describe_output(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 3);
  const Op& op = op_table()[values[0]];
  Arguments call(op, require_dict(values[1]));
  call.given().among(op.tensors).for_each([&](std::size_t place) {
    call.tensor(place) = tensor_without_data(op, op.arguments[place], call.value(place));
  });
  call.set_options();
  const lathe_output shape = call.shape_of(op.place_of(values[2]));
  const auto each_axis = [&](const auto& values) {
    return tuple_of(std::vector<std::int64_t>(values, values + shape.rank));
  };
  return Py_BuildValue("OOOsOO(OOO)", op.arguments[op.place_of(shape.like)].key.get(),
                       each_axis(shape.axes).get(), each_axis(shape.shape).get(),
                       op_table().dtypes.at(shape.dtype).c_str(),
                       shape.keeps_layout != 0 ? Py_True : Py_False,
                       shape.by_columns != 0 ? Py_True : Py_False, each_axis(shape.spans).get(),
                       each_axis(shape.multiples).get(), each_axis(shape.divisors).get());
}

PyObject* list_ops(PyObject* const* /*values*/, Py_ssize_t /*count*/) {
  return PyUnicode_FromString(op_table().listing.c_str());
}

PyObject* wait_for_call(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 2);
  Arrays arrays("wait_for_call", values[0]);
  lathe_tensor unused{};
  arrays.view("array", values[1], unused, Use::read);
  arrays.call_on_stream(
      [](lathe_context* /*held*/, lathe_stream stream) { return lathe_wait_for_stream(stream); });
  Py_RETURN_NONE;
}

}  // namespace

PyMethodDef* op_methods() {
  static std::array methods{method<launch>("launch"), method<describe_output>("describe_output"),
                            method<list_ops>("list_ops"), method<wait_for_call>("wait_for_call"),
                            PyMethodDef{}};
  return methods.data();
}

}  // namespace lathe::python
