// The ops. Each takes the stream, and then its C struct's fields in order.
#include <algorithm>
#include <climits>
#include <cstddef>
#include <unordered_map>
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

void require_number(bool failed, const char* op, const char* name, const char* kind) {
  if (!failed || PyErr_Occurred() == nullptr) return;
  PyErr_Clear();
  raise(LATHE_ERROR_INVALID_ARGUMENT, std::string(op) + ": " + name + " must be " + kind);
}

int32_t integer_of(const char* op, const char* name, PyObject* value) {
  const long number = PyLong_AsLong(value);
  require_number(number == -1, op, name, "an int");
  return static_cast<int32_t>(std::clamp<long>(number, INT_MIN, INT_MAX));
}

void set_field(const char* op, const Field& field, PyObject* value, void* member, Arrays& arrays) {
  if (field.kind == Field::Kind::real) {
    const double number = *static_cast<double*>(member) = PyFloat_AsDouble(value);
    require_number(number == -1, op, field.name, "a float");
  } else if (field.kind == Field::Kind::integer) {
    *static_cast<int32_t*>(member) = integer_of(op, field.name, value);
  } else if (value == Py_None) {
    return;
  } else if (field.kind == Field::Kind::tensor || field.kind == Field::Kind::output) {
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
      set_field(op, field, *++values, &member<char>(field), arrays);
    }
  }

  template <class T>
  T& member(const Field& field) {
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(&args) + field.offset);
  }

  // All that a workspace's size can depend on.
  std::string shapes() {
    std::string text;
    const auto add = [&](std::int64_t number) {
      text.append(reinterpret_cast<char*>(&number), sizeof(number));
    };
    add(configurations);
    add(arrays.device());
    for (const Field& field : Family::kFields) {
      if (field.kind == Field::Kind::integer) add(member<int32_t>(field));
      if (field.kind == Field::Kind::text && member<const char*>(field) != nullptr)
        text += member<const char*>(field);
      if (field.kind != Field::Kind::tensor && field.kind != Field::Kind::output) continue;
      const lathe_tensor& tensor = member<lathe_tensor>(field);
      add(reinterpret_cast<std::intptr_t>(tensor.data) % 16 +
          std::int64_t{16} * (tensor.dtype + 16 * tensor.rank));
      for (int axis = 0; axis < tensor.rank; ++axis) {
        add(tensor.shape[axis]);
        add(tensor.strides[axis]);
      }
    }
    return text;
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
  static void add_to(std::vector<PyMethodDef>& methods, const char* size_name,
                     const char* eager_name) {
    methods.push_back(method<launch>(kName));
    methods.push_back(method<workspace_size>(size_name));
    // The norms have gradients, and a way of their own.
    if constexpr (std::ranges::count(Family::kFields, Field::Kind::output, &Field::kind) > 0)
      methods.push_back(method<eager>(eager_name));
  }

  static PyObject* launch(PyObject* const* values, Py_ssize_t count) {
    require_count(count, 1 + Family::kFields.size());
    Arguments<Family>(kName, values).pass_to(kLaunch);
    Py_RETURN_NONE;
  }

  static PyObject* workspace_size(PyObject* const* values, Py_ssize_t count) {
    require_count(count, 1 + Family::kFields.size());
    Arguments<Family> call(kName, values);
    return PyLong_FromSize_t(workspace_bytes(call));
  }

  // On PyTorch's tensors. It allocates what is missing and returns the outputs, or returns None if
  // the call needs PyTorch's dispatcher.
  static PyObject* eager(PyObject* const* values, Py_ssize_t count) {
    constexpr std::size_t kCount = Family::kFields.size();
    require_count(count, 1 + kCount);
    std::array<PyObject*, kCount> inputs{};
    for (std::size_t i = 0; i < kCount; ++i)
      inputs[i] = Family::kFields[i].kind == Field::Kind::tensor ? values[1 + i] : Py_None;
    const Eager* eager = Eager::for_call(values[1], inputs);
    if (eager == nullptr) Py_RETURN_NONE;

    Arguments<Family> call(kName, values);
    Reference outputs = own(PyList_New(0));
    Reference workspace;
    for (std::size_t i = 0; i < kCount; ++i) {
      const Field& field = Family::kFields[i];
      PyObject* given = values[1 + i];
      if (field.kind == Field::Kind::workspace && given == Py_None)
        workspace = add_workspace(*eager, values[1], field, call);
      if (field.kind != Field::Kind::output) continue;
      eager->mark_written({given});
      const Reference made =
          given == Py_None ? add_output(*eager, values[1], field, call) : nullptr;
      if (PyList_Append(outputs.get(), made ? made.get() : given) != 0) throw Raised{};
    }
    call.pass_to(kLaunch);
    return outputs.release();
  }

 private:
  // Asking the library takes as long as many launches.
  static std::size_t workspace_bytes(Arguments<Family>& call) {
    constexpr std::size_t kMostKnown = 4096;
    static auto& known = *new std::unordered_map<std::string, std::size_t>;
    std::string shapes = call.shapes();
    if (const auto found = known.find(shapes); found != known.end()) return found->second;
    std::size_t bytes = 0;
    call.pass_to([&](lathe_context* held, auto* args, lathe_stream stream) {
      return kWorkspaceSize(held, args, 0, stream, &bytes);
    });
    if (known.size() == kMostKnown) known.clear();
    return known[std::move(shapes)] = bytes;
  }

  static Reference add_workspace(const Eager& eager, PyObject* first, const Field& field,
                                 Arguments<Family>& call) {
    if constexpr (requires { Family::kNeedsNoWorkspace; }) return nullptr;
    const auto bytes = static_cast<std::int64_t>(workspace_bytes(call));
    if (bytes == 0) return nullptr;
    Reference made = eager.empty(first, lathe_vector(nullptr, LATHE_INT32, (bytes + 3) / 4),
                                 call.arrays.device());
    set_field(kName, field, made.get(), &call.template member<char>(field), call.arrays);
    return made;
  }

  static Reference add_output(const Eager& eager, PyObject* first, const Field& field,
                              Arguments<Family>& call) {
    Reference made;
    if constexpr (requires { Family::wanted; }) {
      auto& view = call.template member<lathe_tensor>(field);
      const lathe_tensor wanted = Family::wanted(call.args, view);
      if (wanted.dtype == LATHE_DTYPE_NONE) return made;
      made = eager.empty(first, wanted, call.arrays.device());
      call.arrays.view(field.name, made.get(), view);
    }
    return made;
  }
};

// A forward norm on PyTorch's tensors, which allocates the outputs that are None. Returns what
// the Python function does, or None if the call needs PyTorch's dispatcher.
template <const char* kName, auto kLaunch>
PyObject* eager_norm(PyObject* const* values, Py_ssize_t count) {
  enum { kX = 1, kOut, kWeight, kBias, kResidual, kSum, kGate, kRstd, kMean, kVariance };
  require_count(count, 1 + Norm::kFields.size());
  const Eager* eager = Eager::for_call(
      values[kX],
      std::array{values[kX], values[kWeight], values[kBias], values[kResidual], values[kGate]});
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

PyObject* beam_slot_size(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 2);
  std::size_t bytes = 0;
  check(lathe_beam_slot_size(integer_of("BeamSearch", "beams", values[0]),
                             integer_of("BeamSearch", "max_length", values[1]), &bytes));
  return PyLong_FromSize_t(bytes);
}

constexpr char kRmsNorm[] = "rms_norm";
constexpr char kLayerNorm[] = "layer_norm";

}  // namespace

PyMethodDef* op_methods() {
  static auto& methods = *new std::vector<PyMethodDef>;
#define ADD_OP(Family, name)                                                \
  {                                                                         \
    static constexpr char kName[] = #name;                                  \
    Op<Family, kName, lathe_##name, lathe_##name##_workspace_size>::add_to( \
        methods, #name "_workspace_size", #name "_eager");                  \
  }
  if (methods.empty()) {
    ADD_OP(Norm, rms_norm)
    ADD_OP(Norm, layer_norm)
    ADD_OP(NormBackward, rms_norm_backward)
    ADD_OP(NormBackward, layer_norm_backward)
    ADD_OP(GatedDeltaDecode, gated_delta_decode)
    ADD_OP(GatedDelta, gated_delta_prefill)
    ADD_OP(CausalConv, causal_conv1d)
    ADD_OP(MhcPre, mhc_pre)
    ADD_OP(MhcPost, mhc_post)
    ADD_OP(MhcFused, mhc_fused)
    ADD_OP(MhcHead, mhc_head)
    ADD_OP(TopK, log_softmax_topk)
    ADD_OP(BeamReset, beam_reset)
    ADD_OP(BeamStep, beam_step)
    ADD_OP(BeamFinalize, beam_finalize)
    methods.push_back(method<beam_slot_size>("beam_slot_size"));
    methods.push_back(method<eager_norm<kRmsNorm, lathe_rms_norm>>("rms_norm_eager"));
    methods.push_back(method<eager_norm<kLayerNorm, lathe_layer_norm>>("layer_norm_eager"));
    methods.emplace_back();
  }
  return methods.data();
}

}  // namespace lathe::python
