// The ops. Each takes the stream, and then its C struct's fields in order.
#include <algorithm>
#include <climits>
#include <cstddef>
#include <vector>

#include "python/binding/arrays.h"
#include "python/binding/eager.h"
#include "python/binding/fields.h"

namespace lathe::python {
namespace {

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

// One call's arguments, as the op's C struct.
template <class Family>
struct Arguments {
  // The caller has checked the count.
  Arguments(const char* op, PyObject* const* values) : arrays(op, *values) {
    args.struct_size = sizeof(args);
    for (const Field& field : Family::kFields) {
      set_field(op, field, *++values, reinterpret_cast<char*>(&args) + field.offset, arrays);
    }
  }

  template <class Function>
  void pass_to(const Function& function) const {
    call_without_gil([&](lathe_context* held) {
      // A framework's default stream is that of the arrays' GPU, whichever one is current.
      const int32_t before = lathe_use_device(arrays.device());
      const lathe_status status = function(held, &args, arrays.stream());
      lathe_use_device(before);
      return status;
    });
  }

  Arrays arrays;
  typename Family::Args args{};
};

template <class Family, const char* kName, auto kLaunch, auto kWorkspaceSize>
struct Op {
  static PyObject* launch(PyObject* const* values, Py_ssize_t count) {
    require_count(count, 1 + Family::kFields.size());
    Arguments<Family>(kName, values).pass_to(kLaunch);
    Py_RETURN_NONE;
  }

  static PyObject* workspace_size(PyObject* const* values, Py_ssize_t count) {
    require_count(count, 1 + Family::kFields.size());
    std::size_t bytes = 0;
    Arguments<Family>(kName, values)
        .pass_to([&](lathe_context* held, auto* args, lathe_stream stream) {
          return kWorkspaceSize(held, args, 0, stream, &bytes);
        });
    return PyLong_FromSize_t(bytes);
  }
};

// A forward norm on PyTorch's tensors, which allocates the outputs that are None. Returns what
// the Python function does, or None if the call needs PyTorch's dispatcher.
template <const char* kName, auto kLaunch>
PyObject* eager_norm(PyObject* const* values, Py_ssize_t count) {
  enum { kX = 1, kOut, kWeight, kBias, kResidual, kSum, kGate, kRstd, kMean, kVariance };
  require_count(count, 1 + Norm::kFields.size());
  const Eager* eager = Eager::for_call(
      values[kX], {values[kX], values[kWeight], values[kBias], values[kResidual], values[kGate]});
  if (eager == nullptr) Py_RETURN_NONE;

  Arguments<Norm> call(kName, values);
  const auto output = [&](const char* name, PyObject* given, lathe_tensor& view) {
    if (given != Py_None) return Reference(Py_NewRef(given));
    Reference made = eager->empty_like(values[kX], call.args.x, call.arrays.device());
    call.arrays.view(name, made.get(), view);
    return made;
  };
  Reference out = output("out", values[kOut], call.args.out);
  Reference sum;
  if (values[kResidual] != Py_None)
    sum = output("residual_out", values[kSum], call.args.residual_out);
  call.pass_to(kLaunch);
  eager->mark_written(
      {values[kOut], values[kSum], values[kRstd], values[kMean], values[kVariance]});
  return sum ? PyTuple_Pack(2, out.get(), sum.get()) : out.release();
}

// The same for an op whose one new tensor is `out`. `shape_of` gives its shape, from the struct.
template <class Family, class ShapeOf, class Launch>
PyObject* finish_eagerly(const char* op, const Eager* eager, PyObject* const* values,
                         PyObject* given, const ShapeOf& shape_of, const Launch& launch,
                         std::initializer_list<PyObject*> written) {
  if (eager == nullptr) Py_RETURN_NONE;
  Arguments<Family> call(op, values);
  Reference out = given != Py_None
                      ? Reference(Py_NewRef(given))
                      : eager->empty(values[1], shape_of(call.args), call.arrays.device());
  if (given == Py_None) call.arrays.view("out", out.get(), call.args.out);
  call.pass_to(launch);
  eager->mark_written(written);
  return out.release();
}

PyObject* eager_decode(PyObject* const* values, Py_ssize_t count) {
  enum { kQ = 1, kK, kV, kOut, kG, kBeta, kALog, kDtBias, kInitial = 10, kFinal, kPool };
  require_count(count, 1 + GatedDelta::kFields.size());
  const Eager* eager =
      Eager::for_call(values[kQ], {values[kQ], values[kK], values[kV], values[kG], values[kBeta],
                                   values[kALog], values[kDtBias], values[kInitial]});
  const auto shape_of = [](const lathe_gated_delta_args& args) {
    lathe_tensor out = args.v;
    const int heads = out.rank - 2;
    if (heads >= 0) out.shape[heads] = std::max(out.shape[heads], args.q.shape[heads]);
    return out;
  };
  return finish_eagerly<GatedDelta>("gated_delta_decode", eager, values, values[kOut], shape_of,
                                    lathe_gated_delta_decode,
                                    {values[kOut], values[kFinal], values[kPool]});
}

PyObject* eager_conv(PyObject* const* values, Py_ssize_t count) {
  enum { kX = 1, kOut, kWeight, kBias, kInitial = 6, kFinal, kPool };
  require_count(count, 1 + CausalConv::kFields.size());
  const Eager* eager =
      Eager::for_call(values[kX], {values[kX], values[kWeight], values[kBias], values[kInitial]});
  const auto shape_of = [](const lathe_causal_conv1d_args& args) { return args.x; };
  return finish_eagerly<CausalConv>("causal_conv1d", eager, values, values[kOut], shape_of,
                                    lathe_causal_conv1d,
                                    {values[kOut], values[kFinal], values[kPool]});
}

constexpr char kRmsNorm[] = "rms_norm";
constexpr char kLayerNorm[] = "layer_norm";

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
    ADD_OP(GatedDelta, gated_delta_decode)
    ADD_OP(GatedDelta, gated_delta_prefill)
    ADD_OP(CausalConv, causal_conv1d)
    methods.push_back(method<eager_decode>("gated_delta_decode_eager"));
    methods.push_back(method<eager_conv>("causal_conv1d_eager"));
    methods.push_back(method<eager_norm<kRmsNorm, lathe_rms_norm>>("rms_norm_eager"));
    methods.push_back(method<eager_norm<kLayerNorm, lathe_layer_norm>>("layer_norm_eager"));
    methods.emplace_back();
  }
  return methods.data();
}

}  // namespace lathe::python
