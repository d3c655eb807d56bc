// The ops. Each takes the stream, and then its C struct's fields in order.
#include <algorithm>
#include <climits>
#include <cstddef>
#include <vector>

#include "python/binding/arrays.h"

namespace lathe::python {
namespace {

struct Field {
  enum class Kind { tensor, real, integer, text, workspace };

  const char* name;
  Kind kind;
  std::size_t offset;
};

#define FIELD(kind, name) \
  Field { #name, Field::Kind::kind, offsetof(Args, name) }

struct Norm {
  using Args = lathe_norm_args;
  static constexpr std::array kFields{FIELD(tensor, x),
                                      FIELD(tensor, out),
                                      FIELD(tensor, weight),
                                      FIELD(tensor, bias),
                                      FIELD(tensor, residual),
                                      FIELD(tensor, residual_out),
                                      FIELD(tensor, gate),
                                      FIELD(tensor, rstd),
                                      FIELD(tensor, mean),
                                      FIELD(tensor, variance),
                                      FIELD(real, eps),
                                      FIELD(integer, axes),
                                      FIELD(integer, weight_offset),
                                      FIELD(integer, gate_mode),
                                      FIELD(integer, rounding),
                                      FIELD(integer, batch_invariant),
                                      FIELD(text, config)};
};

struct NormBackward {
  using Args = lathe_norm_backward_args;
  static constexpr std::array kFields{FIELD(tensor, x),
                                      FIELD(tensor, dy),
                                      FIELD(tensor, dresidual),
                                      FIELD(tensor, weight),
                                      FIELD(tensor, rstd),
                                      FIELD(tensor, mean),
                                      FIELD(tensor, variance),
                                      FIELD(tensor, dx),
                                      FIELD(tensor, dweight),
                                      FIELD(tensor, dbias),
                                      FIELD(real, eps),
                                      FIELD(integer, axes),
                                      FIELD(integer, weight_offset),
                                      FIELD(integer, batch_invariant),
                                      FIELD(text, config),
                                      FIELD(workspace, workspace)};
};

struct Workspace {
  void* data;
  std::size_t bytes;
};

void set_field(const char* op, const Field& field, PyObject* value, void* member, Arrays& arrays) {
  const auto require_number = [&](bool failed) {
    if (!failed || PyErr_Occurred() == nullptr) return;
    PyErr_Clear();
    raise(LATHE_ERROR_INVALID_ARGUMENT, std::string(op) + ": " + field.name + " must be a" +
                                            (field.kind == Field::Kind::real ? " float" : "n int"));
  };
  if (field.kind == Field::Kind::real) {
    const double number = *static_cast<double*>(member) = PyFloat_AsDouble(value);
    require_number(number == -1);
  } else if (field.kind == Field::Kind::integer) {
    const long number = PyLong_AsLong(value);
    require_number(number == -1);
    *static_cast<int32_t*>(member) =
        static_cast<int32_t>(std::clamp<long>(number, INT_MIN, INT_MAX));
  } else if (value == Py_None) {
    return;
  } else if (field.kind == Field::Kind::tensor) {
    arrays.view(field.name, value, *static_cast<lathe_tensor*>(member));
  } else if (field.kind == Field::Kind::text) {
    *static_cast<const char**>(member) = text_of(value);
  } else {
    auto& workspace = *static_cast<Workspace*>(member);
    arrays.view_bytes(field.name, value, workspace.data, workspace.bytes);
  }
}

template <class Family, class Call>
void call_op(const char* op, PyObject* const* values, Py_ssize_t count, const Call& call) {
  require_count(count, 1 + Family::kFields.size());
  Arrays arrays(op, *values++);
  typename Family::Args args{};
  args.struct_size = sizeof(args);
  for (const Field& field : Family::kFields) {
    set_field(op, field, *values++, reinterpret_cast<char*>(&args) + field.offset, arrays);
  }
  call_without_gil([&](lathe_context* held) {
    // A framework's default stream is that of the arrays' GPU, whichever one is current.
    const int32_t before = lathe_use_device(arrays.device());
    const lathe_status status = call(held, &args, arrays.stream());
    lathe_use_device(before);
    return status;
  });
}

template <class Family, const char* kName, auto kLaunch, auto kWorkspaceSize>
struct Op {
  static PyObject* launch(PyObject* const* values, Py_ssize_t count) {
    call_op<Family>(kName, values, count, kLaunch);
    Py_RETURN_NONE;
  }

  static PyObject* workspace_size(PyObject* const* values, Py_ssize_t count) {
    std::size_t bytes = 0;
    call_op<Family>(kName, values, count,
                    [&](lathe_context* held, auto* args, lathe_stream stream) {
                      return kWorkspaceSize(held, args, 0, stream, &bytes);
                    });
    return PyLong_FromSize_t(bytes);
  }
};

}  // namespace

PyMethodDef* op_methods() {
  static auto& methods = *new std::vector<PyMethodDef>;
#define ADD_OP(Family, name)                                                      \
  {                                                                               \
    static constexpr char kName[] = #name;                                        \
    using Bound = Op<Family, kName, lathe_##name, lathe_##name##_workspace_size>; \
    methods.push_back(method<Bound::launch>(kName));                              \
    methods.push_back(method<Bound::workspace_size>(#name "_workspace_size"));    \
  }
  if (methods.empty()) {
    ADD_OP(Norm, rms_norm)
    ADD_OP(Norm, layer_norm)
    ADD_OP(NormBackward, rms_norm_backward)
    ADD_OP(NormBackward, layer_norm_backward)
    methods.emplace_back();
  }
  return methods.data();
}

}  // namespace lathe::python
