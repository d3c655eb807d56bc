// Every op. The C exports, the tools and Python's tables all follow from this list.
#pragma once

#include "ops/beam/search.h"
#include "ops/beam/slots.h"
#include "ops/conv/backward.h"
#include "ops/conv/conv.h"
#include "ops/delta/backward.h"
#include "ops/delta/decode.h"
#include "ops/delta/layer.h"
#include "ops/delta/prefill.h"
#include "ops/delta/replay.h"
#include "ops/mhc/backward.h"
#include "ops/mhc/mhc.h"
#include "ops/norm/backward.h"
#include "ops/norm/forward.h"

// The name, the description, the variant and a summary.
#define LATHE_OPS(OP)                                                                          \
  OP(rms_norm, norm::Forward, norm::Kind::rms, "RMSNorm")                                      \
  OP(layer_norm, norm::Forward, norm::Kind::layer, "LayerNorm")                                \
  OP(rms_norm_backward, norm::Backward, norm::Kind::rms, "RMSNorm's gradients")                \
  OP(layer_norm_backward, norm::Backward, norm::Kind::layer, "LayerNorm's gradients")          \
  OP(gated_delta_decode, delta::Decode, delta::Form::decode, "The delta rule, token by token") \
  OP(gated_delta_prefill, delta::Prefill, delta::Form::prefill, "The delta rule, in chunks")   \
  OP(gated_delta_backward, delta::Backward, 0, "The delta rule's gradients")                   \
  OP(gated_delta_layer, delta::Layer, 0, "Convolution, rule and gated norm in one call")       \
  OP(gated_delta_flush, delta::Flush, 0, "Replay: stores the up-to-date states")               \
  OP(gated_delta_advance, delta::Advance, 0, "Replay: moves the cursors past a step")          \
  OP(causal_conv1d, conv::Conv, 0, "Causal depthwise convolution")                             \
  OP(causal_conv1d_backward, conv::Backward, 0, "The convolution's gradients")                 \
  OP(mhc_pre, mhc::Mhc, mhc::Kind::pre, "mHC: the gates and a sub-layer's input")              \
  OP(mhc_post, mhc::Mhc, mhc::Kind::post, "mHC: mixes the streams, and adds x")                \
  OP(mhc_fused, mhc::Mhc, mhc::Kind::fused, "mHC: post and the next pre in one pass")          \
  OP(mhc_head, mhc::Mhc, mhc::Kind::head, "mHC: collapses the streams after the last layer")   \
  OP(mhc_pre_backward, mhc::Backward, mhc::Kind::pre, "The gradients of mhc_pre")              \
  OP(mhc_post_backward, mhc::Backward, mhc::Kind::post, "The gradients of mhc_post")           \
  OP(mhc_fused_backward, mhc::Backward, mhc::Kind::fused, "The gradients of mhc_fused")        \
  OP(mhc_head_backward, mhc::Backward, mhc::Kind::head, "The gradients of mhc_head")           \
  OP(log_softmax_topk, beam::TopK, beam::Goal::top, "Log-softmax, and the k best of each row") \
  OP(beam_reset, beam::Reset, 0, "Starts beam searches")                                       \
  OP(beam_step, beam::Step, beam::Goal::step, "One step of beam search")                       \
  OP(beam_finalize, beam::Finalize, 0, "Gives beam searches' results")

namespace lathe::ops {

// Each op's place in registry().
enum class OpIndex : std::size_t {
#define LATHE_INDEX(name, ...) name,
  LATHE_OPS(LATHE_INDEX)
#undef LATHE_INDEX
};

}  // namespace lathe::ops
