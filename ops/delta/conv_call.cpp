#include "ops/common/remembered_launch.h"
#include "ops/delta/batch.h"
#include "ops/delta/calls.h"

namespace lathe::delta {
namespace {

// Returns the width.
int check_filters(const ops::Argument& weight, const ops::Argument& bias, std::int64_t channels,
                  ops::Data data) {
  ops::check_required(weight, data);
  ops::require_rank(weight, 2, 3, "[channels, width] or [channels, 1, width]");
  const std::int64_t width = weight.shape().back();
  if (width < 2 || width > kMaxWidth) {
    reject("weight must have a width of 2 to ", kMaxWidth, ", got the shape ",
           ops::shape_text(weight.shape()));
  }
  const std::array<std::int64_t, 3> shape{channels, weight.tensor.rank == 3 ? 1 : width, width};
  ops::require_shape(weight, {shape.data(), weight.shape().size()},
                     "the channels of x, and the width");
  ops::require_contiguous(weight, weight.tensor.rank);
  ops::check_optional(bias, data);
  if (bias.present()) {
    ops::require_shape(bias, {&channels, 1}, "the channels of x");
    ops::require_contiguous(bias, 1);
  }
  return static_cast<int>(width);
}

void check_windows(Batch& batch, const StateFields& fields, const ConvShape& shape,
                   ConvParams& params) {
  const lathe_tensor& pool = fields.pool.tensor;
  params.rolls = fields.accepted.present() && fields.indices.tensor.rank == 1;
  const std::int64_t columns = params.rolls != 0 && pool.rank == 3
                                   ? larger<std::int64_t>(pool.shape[2], shape.window())
                                   : shape.window();
  Sequences& all = params.sequences;
  all = batch.states({shape.channels, columns}, "states, channels, width - 1", shape.dtype);
  if (params.rolls == 0) return;
  if (all.per_token != 0) reject("with accepted, write_indices must have one axis, as indices has");
  // One index then stands for every draft whose window fits into the slot.
  all.indices.columns = all.write_indices.columns =
      bounded(columns, kMaxTokens, "pool", "columns") - shape.window() + 1;
  all.per_token = 1;
}

ConvProblem examine(const lathe_causal_conv1d_args& args, ops::Data data, ConvParams& params) {
  const ops::Argument x{"x", args.x, ops::kFloats};
  const ops::Argument out{"out", args.out, ops::kFloats};
  const ops::Argument weight{"weight", args.weight, ops::kFloats};
  const ops::Argument bias{"bias", args.bias, ops::kFloats};
  const StateFields fields(args);
  Batch batch(x, 1, "[tokens, channels] or [sequences, length, channels]", fields, data);
  const int channels = bounded(batch.own_size(x, 0), kMaxChannels, "x", "channels");
  const int width = check_filters(weight, bias, channels, data);
  ConvShape shape{channels,     width,     x.dtype(),     weight.dtype(),
                  bias.dtype(), x.dtype(), args.silu != 0};

  params.x = batch.tokens(x, {channels}, "its own");
  params.out = batch.tokens(out, {channels}, "that of x");
  ops::require(out);
  ops::require_dtype(out, x.dtype(), "that of x");
  for (const ops::Argument* rows : {&x, &out}) {
    ops::require_contiguous(*rows, 1);
    batch.needs_alignment(*rows);
  }
  if (!is_same_view(args.x, args.out)) {
    batch.claim(x, Access::read);
  } else if (batch.problem().tokens > 1 && data == ops::Data::needed) {
    reject("out may be x only where the shape shows that each sequence has one token");
  }
  batch.claim(out, Access::write);
  batch.claim(weight, Access::read);
  batch.claim(bias, Access::read);
  check_windows(batch, fields, shape, params);
  shape.state = batch.state_dtype();

  ConvProblem problem{batch.problem(), shape, params.sequences.per_token != 0};
  const std::uintptr_t parameter_bits = reinterpret_cast<std::uintptr_t>(args.weight.data) |
                                        reinterpret_cast<std::uintptr_t>(args.bias.data);
  problem.aligned = problem.aligned && parameter_bits % kWordBytes == 0;
  return problem;
}

ops::Signature signature_of(const lathe_causal_conv1d_args& a) {
  return {{a.first_valid_slot, a.silu},
          {&a.x, &a.out, &a.weight, &a.bias, &a.cu_seqlens, &a.initial_state, &a.final_state,
           &a.pool, &a.indices, &a.write_indices, &a.accepted, &a.has_initial_state}};
}

void point_at(const lathe_causal_conv1d_args& args, ConvParams& params) {
  params.x.data = static_cast<char*>(args.x.data);
  params.out.data = static_cast<char*>(args.out.data);
  params.weight = static_cast<const char*>(args.weight.data);
  params.bias = static_cast<const char*>(args.bias.data);
  StateFields(args).point(params.sequences);
}

}  // namespace

ConvProblem describe_conv(const lathe_causal_conv1d_args& args) {
  ConvParams unused{};
  return examine(args, ops::Data::ignored, unused);
}

void launch_conv(jit::Runtime& runtime, const lathe_causal_conv1d_args& args, CUstream stream) {
  ops::launch_remembered<ConvProblem, ConvParams>(
      runtime, signature_of(args), {args.config, stream, args.x.data},
      [&](ConvParams& params) { return examine(args, ops::Data::needed, params); },
      [&](ConvParams& params) { point_at(args, params); });
}

}  // namespace lathe::delta
