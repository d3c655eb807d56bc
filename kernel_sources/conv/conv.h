// What the host and the convolution's kernel agree on.
#pragma once

#include "common/sequences.h"

namespace lathe::conv {

struct ConvShape {
  int channels;
  int width;
  DType dtype;
  DType weight;
  DType bias;
  DType state;
  int silu;
  int channels_first = 0;  // the channels of x or out are not neighbours

  constexpr int window() const { return width - 1; }
};

struct ConvConfig {
  ConvShape shape;
  int aligned;  // x, out and the parameters move in vectors
  int threads;
  int items;     // channels for each thread, at a sequence's start
  int vector;    // channels for each thread, in a tile
  int tile;      // tokens
  int prefetch;  // how many MiB ahead

  constexpr int blocks_per_start() const { return ceil_div(shape.channels, threads * items); }
  constexpr int blocks_per_tile() const { return ceil_div(shape.channels, threads * vector); }

  // With channels first, a thread takes a run of this many tokens in each of its channels.
  static constexpr int kRun = 8;

  // Runs begin where the address is aligned, which may be before the first token.
  static constexpr u32 runs(int tokens) { return ceil_div<u32>(tokens + kRun - 1, kRun); }
  constexpr u32 channel_groups() const { return ceil_div(shape.channels, vector * kRun) * kRun; }
};

struct ConvParams {
  TokenView x;
  TokenView out;
  const char* weight;
  const char* bias;
  Sequences sequences;
  Checkpoints checkpoints;
  int rolls;        // the source's drafts are columns of one slot, not slots
  Prompts prompts;  // the others keep their windows
};

}  // namespace lathe::conv
