// The ops. Each takes the stream, and then its C struct's fields in order.
#include <cstddef>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "python/binding/arguments.h"
#include "python/binding/eager.h"

namespace lathe::python {
namespace {

template <class Family, const char* kName, auto kLaunch, auto kWorkspaceSize>
struct Op {
  static void add_to(std::vector<PyMethodDef>& methods, const char* size_name,
                     const char* eager_name) {
    methods.push_back(method<launch>(kName));
    methods.push_back(method<workspace_size>(size_name));
    // The norms have gradients, and a way of their own.
    if constexpr (!std::is_same_v<Family, Norm> && !std::is_same_v<Family, NormBackward>)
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
  // the call needs PyTorch's dispatcher or another stream's memory.
  static PyObject* eager(PyObject* const* values, Py_ssize_t count) {
    constexpr std::size_t kCount = Family::kFields.size();
    require_count(count, 1 + kCount);
    std::array<PyObject*, kCount> tensors{};
    for (std::size_t i = 0; i < kCount; ++i) {
      const Field::Kind kind = Family::kFields[i].kind;
      tensors[i] =
          kind == Field::Kind::tensor || kind == Field::Kind::output ? values[1 + i] : Py_None;
    }
    const Eager* eager = Eager::for_call(values[1], tensors);
    if (eager == nullptr) Py_RETURN_NONE;

    Arguments<Family> call(kName, values);
    if (!call.arrays.is_on_current_stream()) Py_RETURN_NONE;
    Reference outputs = own(PyList_New(0));
    Reference workspace;
    for (std::size_t i = 0; i < kCount; ++i) {
      const Field& field = Family::kFields[i];
      PyObject* given = values[1 + i];
      if (field.kind == Field::Kind::workspace && given == Py_None)
        workspace = add_workspace(*eager, values[1], field, call);
      if (field.kind != Field::Kind::output) continue;
      const Reference made =
          given == Py_None ? add_output(*eager, values[1], field, call) : nullptr;
      if (PyList_Append(outputs.get(), made ? made.get() : given) != 0) throw Raised{};
    }
    call.pass_to(kLaunch);
    for (std::size_t i = 0; i < kCount; ++i) {
      if (Family::kFields[i].kind == Field::Kind::output) eager->mark_written({values[1 + i]});
    }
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
      call.arrays.view(field.name, made.get(), view, Use::write);
    }
    return made;
  }
};

// A forward norm on PyTorch's tensors, which allocates the outputs that are None. Returns what
// the Python function does, or None if the call needs PyTorch's dispatcher or another stream's
// memory.
template <const char* kName, auto kLaunch>
PyObject* eager_norm(PyObject* const* values, Py_ssize_t count) {
  enum { kX = 1, kOut, kWeight, kBias, kResidual, kSum, kGate, kRstd, kMean, kVariance };
  require_count(count, 1 + Norm::kFields.size());
  const Eager* eager = Eager::for_call(values[kX], {values + kX, kVariance});
  if (eager == nullptr) Py_RETURN_NONE;

  Arguments<Norm> call(kName, values);
  if (!call.arrays.is_on_current_stream()) Py_RETURN_NONE;
  const auto output = [&](const char* name, PyObject* given, lathe_tensor& view) {
    if (given != Py_None) return Reference(Py_NewRef(given));
    Reference made = eager->empty_like(values[kX], call.args.x, call.arrays.device());
    call.arrays.view(name, made.get(), view, Use::write);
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

// For the stream that a call with this stream and first array has run on.
PyObject* wait_for_call(PyObject* const* values, Py_ssize_t count) {
  require_count(count, 2);
  Arrays arrays("wait_for_call", values[0]);
  lathe_tensor unused{};
  arrays.view("array", values[1], unused, Use::read);
  arrays.call_on_stream(
      [](lathe_context* /*held*/, lathe_stream stream) { return lathe_wait_for_stream(stream); });
  Py_RETURN_NONE;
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
    methods.push_back(method<wait_for_call>("wait_for_call"));
    methods.push_back(method<beam_slot_size>("beam_slot_size"));
    methods.push_back(method<eager_norm<kRmsNorm, lathe_rms_norm>>("rms_norm_eager"));
    methods.push_back(method<eager_norm<kLayerNorm, lathe_layer_norm>>("layer_norm_eager"));
    methods.emplace_back();
  }
  return methods.data();
}

}  // namespace lathe::python
