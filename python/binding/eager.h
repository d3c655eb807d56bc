// The few things that an eager PyTorch call needs besides DLPack. Done in Python, they would take
// longer than the launch. Everything is looked up by name, so this is tied to no PyTorch version.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "python/binding/module.h"
#include "python/binding/scratch.h"

namespace lathe::python {

class Eager {
 public:
  // Null if x is no plain tensor, or if autograd or a tracer needs to see a call on these tensors,
  // or if this PyTorch lacks something. Then the call must go through its dispatcher.
  static const Eager* for_call(PyObject* x, std::span<PyObject* const> tensors);

  // False also where this PyTorch cannot tell.
  bool is_current(int device) const;

  // `view` is that of x.
  Reference empty_like(PyObject* x, const lathe_tensor& view, int code,
                       bool on_current_device) const;

  // Contiguous, on the device of x. `code` is a lathe_dtype.
  Reference empty(PyObject* x, int code, std::span<const std::int64_t> shape,
                  bool on_current_device) const;

  // Null if this PyTorch has none.
  const Scratch::Allocator* scratch_allocator() const {
    return scratch_.allocate && scratch_.free ? &scratch_ : nullptr;
  }

  // Lets autograd notice if it had saved one of these.
  void mark_written(std::span<PyObject* const> outputs) const;

 private:
  struct Request {
    int code = 0;
    std::vector<std::int64_t> shape;
    Reference arguments;  // the allocator's: sizes, strides and dtype
  };
  // A prime, since sizes tend to be multiples of a power of two.
  static constexpr std::size_t kKeptRequests = 61;

  explicit Eager(PyObject* torch);

  bool may_have_tangents() const;
  Reference allocator_arguments(int code, std::span<const std::int64_t> shape) const;

  Reference tensor_type_;
  Reference empty_like_;
  Reference is_grad_enabled_;
  Reference count_dispatch_modes_;
  Reference is_tracing_;
  Reference increment_version_;
  Reference forward_ad_;
  Reference empty_strided_;  // may be null, as may the next
  Reference current_device_;
  Scratch::Allocator scratch_;
  Reference requires_grad_name_;
  Reference dual_level_name_;
  std::vector<Reference> dtypes_;  // by lathe_dtype
  bool complete_;
  mutable std::array<Request, kKeptRequests> requests_;  // by a hash
};

}  // namespace lathe::python
