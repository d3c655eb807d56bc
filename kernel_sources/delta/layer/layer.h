// What the host and the fused layer's kernel agree on.
#pragma once

#include "common/quant.h"
#include "conv/conv.h"
#include "delta/decode.h"
#include "delta/prefill/prefill.h"

namespace lathe::delta {

// The constants beside the rule's.
struct LayerOptions {
  int width;
  DType conv_weight;
  DType conv_bias;
  DType window;
  DType norm_weight;
  QuantConfig quant;

  constexpr conv::ConvShape convolution(const RuleShape& rule) const {
    const int channels = 2 * rule.key_heads * rule.key_dim + rule.value_heads * rule.value_dim;
    return {channels, width, rule.dtype, conv_weight, conv_bias, window, 1};
  }
};

struct LayerConfig {
  DecodeConfig rule;
  LayerOptions options;
  int heads;  // value heads that a cluster takes at once
  int early;  // the state is asked for before the convolution, which then waits for it too

  // The value heads of one key head.
  constexpr int family() const { return rule.shape.value_heads / rule.shape.key_heads; }
  constexpr int cluster() const { return heads * rule.blocks_per_head(); }
  constexpr int key_channels() const { return rule.shape.key_heads * rule.shape.key_dim; }

  // Each thread takes single channels, of which it checks itself that they exist.
  constexpr conv::ConvConfig convolution() const {
    return {options.convolution(rule.shape), 1, 1, 1, 1, 1, 0};
  }

  // A block's convolved row has q, k and its own rows of v.
  constexpr int row_elements() const {
    return round_up(2 * rule.shape.key_dim + rule.block_rows(), kWordBytes);
  }

  // Where each part of shared memory begins, in bytes. The staged tokens come first.
  constexpr int rows_at() const { return rule.shared_bytes(); }
  constexpr int inbox_at() const {
    return rows_at() + rule.warps() * row_elements() * size_of(rule.shape.dtype);
  }
  constexpr int barrier_at() const {
    return inbox_at() + rule.warps() * heads * rule.shape.value_dim * 4;
  }
  constexpr int shared_bytes() const { return barrier_at() + kWordBytes; }
};

// For the launch that normalises the outputs of prompts.
struct HeadNormConfig {
  RuleShape shape;
  LayerOptions options;

  static constexpr int kThreads = 256;
  static constexpr int kTurns = 4;  // heads for each team

  // A team of this many lanes takes one head of one token, eight columns to a lane.
  constexpr int lanes() const {
    int count = 4;
    while (count * kQuantColumns < shape.value_dim) count *= 2;
    return count;
  }
  constexpr int heads_per_block() const { return kThreads / lanes() * kTurns; }
};

struct NormalisedPrefillConfig {
  PrefillConfig rule;
  LayerOptions options;
};

struct LayerParams {
  DecodeParams decode;  // with no q, k or v
  conv::ConvParams convolution;
  TokenView z;
  const char* norm_weight;
  QuantParams quant;
  float eps;
  int sigmoid_gate;
  int round_twice;
  int has_drafts;     // or else the windows have the slots of the states
  Prompts prompts;    // other launches take those
  TokenView results;  // of their rule
};

struct LayerAndPromptParams {
  LayerParams layer;
  conv::ConvParams convolution;
  PrefillParams rule;
};

}  // namespace lathe::delta
