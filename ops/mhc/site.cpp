#include "ops/mhc/site.h"

#include <cfloat>
#include <numeric>

namespace lathe::mhc {
namespace {

using ops::Tensor;

void check_sizes(std::int64_t hidden, std::int64_t streams) {
  if (hidden < kWordColumns || hidden > kMaxHidden || hidden % kWordColumns != 0)
    reject("the hidden size must be a multiple of 8 from 8 to ", kMaxHidden, ", got ", hidden);
  if (streams < 2 || streams > kMaxStreams)
    reject("there must be 2 to ", kMaxStreams, " streams, got ", streams);
}

// A token's gates are loaded in the widest vectors that divide them.
int alignment_of_gates(int count) { return std::gcd(size_of(DType::f32) * count, kWordBytes); }

}  // namespace

void settle_shape(Shape& shape) {
  check_sizes(shape.hidden, shape.streams);
  if (shape.kind == Kind::post) {
    shape = {shape.kind,    shape.hidden,
             shape.streams, shape.dtype,
             DType::f32,    {},
             PreForm::own,  shape.has_comb() ? CombForm::sinkhorn : CombForm::none};
  }
  if (shape.kind == Kind::head) shape.comb_form = CombForm::sinkhorn;
  if (shape.kind != Kind::head && shape.pre_form == PreForm::mean) shape.pre_form = PreForm::own;
  if (!shape.projects()) {
    shape.fn = DType::f32;
    shape.eps_outside = 0;
  }
}

std::int64_t tokens_in_workspace(const Shape& shape, std::int64_t tokens,
                                 std::int64_t token_bytes) {
  constexpr std::int64_t kAlwaysAllowedBytes = 4000000;
  const std::int64_t residual_bytes = tokens * shape.streams * shape.hidden * size_of(shape.dtype);
  return smaller(tokens, (residual_bytes / 20 + kAlwaysAllowedBytes) / token_bytes);
}

int count_token_axes(const Tensor& residual) {
  ops::require_rank(residual, 2, LATHE_MAX_RANK, "[tokens..., streams, hidden]");
  return residual.rank() - 2;
}

bool has_column_axis(const lathe_tensor& post, std::int64_t token_axes) {
  return post.rank == token_axes + 2;
}

Checker::Checker(ops::Call& call, const Tensor& residual, DType fn)
    : call_(call), token_axes_(residual.shape().first(count_token_axes(residual))) {
  const std::int64_t streams = residual.shape()[token_axes_.size()];
  check_sizes(residual.shape().back(), streams);
  shape = {static_cast<Kind>(call.variant()), static_cast<int>(residual.shape().back()),
           static_cast<int>(streams), residual.dtype(), fn};
  tokens = ops::count_positions(residual, residual.rank() - 2);
  if (tokens > kMaxTokens) reject("there may be up to ", kMaxTokens, " tokens, got ", tokens);
}

void Checker::take_tokens(Tokens& view, const lathe_tensor& member, Sizes own, int dense,
                          int alignment) const {
  const Tensor tensor = call_[member];
  if (!tensor.present()) return;
  if (call_.argument_of(member).dtypes.holds(DType::bf16))
    ops::require_dtype(tensor, shape.dtype, "that of residual");
  ops::require_shape(tensor, token_axes_, own, "from residual");
  if (tokens == 0) return;
  ops::require_contiguous(tensor, dense);
  const int element = size_of(tensor.dtype());
  const std::int64_t stride =
      ops::merged_stride(tensor, static_cast<int>(token_axes_.size())) * element;
  if (stride > UINT32_MAX) reject(tensor.name, " must have its tokens less than 4 GiB apart");
  ops::require_aligned(tensor, dense, alignment);
  view.stream_stride = std::ssize(own) > dense ? member.strides[token_axes_.size()] * element : 0;
  view.token_stride = static_cast<u32>(stride);
  call_.point(view.data, tensor);
}

void Checker::take_streams(Tokens& view, const lathe_tensor& member) const {
  take_tokens(view, member, {shape.streams, shape.hidden}, 1, kWordBytes);
}

void Checker::take_rows(Tokens& view, const lathe_tensor& member) const {
  take_tokens(view, member, {shape.hidden}, 1, kWordBytes);
}

// vLLM gives them a last axis of one element.
void Checker::take_post_gates(Tokens& view, const lathe_tensor& member) const {
  if (has_column_axis(member, std::ssize(token_axes_))) {
    take_tokens(view, member, {shape.streams, 1}, 2, alignment_of_gates(shape.streams));
  } else {
    take_tokens(view, member, {shape.streams}, 1, alignment_of_gates(shape.streams));
  }
}

void Checker::take_comb(Tokens& view, const lathe_tensor& member) const {
  take_tokens(view, member, {shape.streams, shape.streams}, 2,
              alignment_of_gates(shape.streams * shape.streams));
}

Tensor Checker::parameter(const lathe_tensor& member, Sizes sizes, int alignment) const {
  const Tensor tensor = call_[member];
  if (!tensor.present()) return tensor;
  ops::require_shape(tensor, sizes, "from residual");
  ops::require_contiguous(tensor, tensor.rank());
  ops::require_aligned(tensor, tensor.rank(), alignment);
  return tensor;
}

void Checker::require_just_if(const lathe_tensor& member, bool is_used, const char* form) const {
  if (is_used) return ops::require(call_[member]);
  if (ops::is_present(member)) reject(call_[member].name, " does not go with ", form);
}

void Checker::check_forms(const lathe_tensor& pre, int sinkhorn_iters) const {
  if (shape.pre_form == PreForm::mean && shape.kind != Kind::head)
    reject("the pre_form mean is for mhc_head alone");
  if (shape.pre_form != PreForm::shifted && ops::is_present(pre))
    reject("pre and pre_out need the pre_form shifted");
  if (!shape.has_comb() && sinkhorn_iters != 0)
    reject("sinkhorn_iters does not go with the comb_form none");
  if (!shape.projects() && shape.eps_outside != 0) reject("eps_outside needs fn");
}

float Checker::checked_number(const char* name, double value) {
  if (!(value >= 0 && value <= FLT_MAX))
    reject(name, " must be a finite number that is not negative, got ", value);
  return static_cast<float>(value);
}

int Checker::checked_iterations(int count) {
  constexpr int kDefaultIterations = 20;
  constexpr int kMaxIterations = 1000;
  if (count < 0 || count > kMaxIterations)
    reject("sinkhorn_iters must be from 0 to ", kMaxIterations, ", got ", count);
  return count == 0 ? kDefaultIterations : count;
}

}  // namespace lathe::mhc
