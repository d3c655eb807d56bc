// What the host and the mHC kernels agree on.
//
// Blocks split a token's columns, and each reduces its own to a few sums: the products of the
// streams with each other, and with the rows of fn. Once those are added up over the splits, they
// give the gates and the factor of the fused norm. Either a cluster adds them up on the chip, in
// one launch, or they go through the workspace to a second one.
#pragma once

#include "common/quant.h"

namespace lathe::mhc {

constexpr int kTile = 8;          // tokens that a warp takes at once
constexpr int kWordColumns = 8;   // of one token, for one thread
constexpr int kWarpColumns = 32;  // of every token in the tile
constexpr int kGroupRows = 8;     // of fn, for one product
constexpr int kMaxWarps = 16;     // of a block that projects
constexpr int kMaxRows = 24;      // of fn
constexpr int kWaitingTiles = 4;  // whose Sinkhorn one warp runs together

enum class Kind : int { pre, post, fused, head };

// The values are those of lathe_pre_form and lathe_comb_form.
enum class PreForm : int { own, shifted, mean };
enum class CombForm : int { sinkhorn, transposed, none };

struct Shape {
  Kind kind;
  int hidden;
  int streams;
  DType dtype;
  DType fn = DType::f32;
  QuantConfig quant = {};
  PreForm pre_form = PreForm::own;
  CombForm comb_form = CombForm::sinkhorn;
  int eps_outside = 0;  // of the root, in the streams' norm

  // The others take the kernels in staged/.
  constexpr bool can_be_fused() const {
    return size_of(dtype) == 2 && (streams == 2 || streams == 4);
  }
  constexpr bool mixes() const { return kind == Kind::post || kind == Kind::fused; }
  constexpr bool has_gates() const { return kind == Kind::pre || kind == Kind::fused; }
  constexpr bool has_comb() const { return comb_form != CombForm::none; }
  constexpr bool projects() const {
    return has_gates() || (kind == Kind::head && pre_form == PreForm::own);
  }
  constexpr int scales() const { return !has_gates() ? 1 : has_comb() ? 3 : 2; }
  constexpr int rows() const { return streams * (scales() == 3 ? streams + 2 : scales()); }
  constexpr int row_groups() const { return ceil_div(rows(), kGroupRows); }

  // A token's sums: pairs of streams with single ones from that pair on, and then the rows of fn.
  constexpr int gram_words() const { return streams == 4 ? 3 : 1; }
  constexpr int sum_words() const { return gram_words() + ceil_div(rows(), 4); }
  // The first ones are all that it takes to collapse the streams.
  constexpr int urgent_words() const { return gram_words() + 1; }
};

// What each block keeps of `base` and `scale`.
struct alignas(kWordBytes) Affine {
  float base[kMaxRows];
  float scale[3];
};

constexpr int kAffineWords = sizeof(Affine) / kWordBytes;

struct ProjectConfig {
  Shape shape;
  int splits;
  int single;        // the splits form a cluster, and finish the job in one launch
  int fma;           // in fp32, token by token, and not on tensor cores
  int ahead;         // tiles that L2 is asked for at the start, while fn is loaded
  int partial_sets;  // of the warps' sums: with 1, a round takes another barrier

  constexpr int warps() const { return ceil_div(ceil_div(shape.hidden, kWarpColumns), splits); }
  constexpr int threads() const { return warps() * kWarpSize; }
  constexpr int columns() const { return warps() * kWarpColumns; }
  // Whose columns share a scale of a quantised output.
  constexpr int scale_warps() const {
    return shape.quant.is_per_token() ? splits * warps()
                                      : larger(shape.quant.group / kWarpColumns, 1);
  }
  constexpr bool scales_cross_blocks() const { return splits > 1 && warps() % scale_warps() != 0; }

  // As much of fn as fits stays in registers, and the rest in shared memory.
  constexpr int held_groups() const {
    return smaller(shape.row_groups(), warps() <= 8 ? 3 : warps() <= 12 ? 2 : 1);
  }
  constexpr int input_words() const { return shape.streams + (shape.mixes() ? 1 : 0); }
  constexpr int tile_words() const { return kTile * shape.sum_words(); }
  constexpr int urgent_tile_words() const { return kTile * shape.urgent_words(); }

  // Where each part of shared memory begins, in words. The inputs come first.
  constexpr int weights_at() const { return threads() * input_words(); }
  constexpr int partials_at() const {
    return weights_at() + threads() * (shape.row_groups() - held_groups()) * shape.streams * 2;
  }
  constexpr int inbox_at() const { return partials_at() + partial_sets * warps() * tile_words(); }
  constexpr int totals_at() const {
    return inbox_at() + splits * (urgent_tile_words() + tile_words());
  }
  constexpr int waiting_at() const { return totals_at() + 2 * urgent_tile_words(); }
  constexpr int norm_weight_at() const { return waiting_at() + (kWaitingTiles + 1) * tile_words(); }
  constexpr int affine_at() const { return norm_weight_at() + columns() / kWordColumns; }
  constexpr int barriers_at() const { return affine_at() + kAffineWords; }
  constexpr int recount_at() const { return barriers_at() + 1; }
  constexpr int recount_words() const { return 1 + (warps() + splits) * kTile * 4 / kWordBytes; }
  constexpr int maxima_at() const { return recount_at() + recount_words(); }
  constexpr int maxima_words() const {
    return scale_warps() > 1 ? 2 * (warps() + 2 * splits + 1) : 0;
  }
  constexpr int results_at() const { return maxima_at() + maxima_words(); }
  constexpr int result_words() const { return scales_cross_blocks() ? threads() : 0; }
  static constexpr int kPreSets = 4;
  constexpr bool keeps_pre() const { return single != 0 && shape.pre_form == PreForm::shifted; }
  constexpr int pre_at() const { return results_at() + result_words(); }
  constexpr int shared_bytes() const {
    return kWordBytes * (single != 0 ? pre_at() + keeps_pre() * kPreSets * kTile : inbox_at());
  }
};

struct FinishConfig {
  Shape shape;
  int words;  // of each stream, for one thread

  static constexpr int kThreads = 256;
  static constexpr int kCollapsing = kThreads - kWarpSize;  // the last warp runs Sinkhorn

  constexpr int blocks() const {
    return ceil_div(shape.hidden, words * kCollapsing * kWordColumns);
  }
  // After the sums, each warp has a slot for its largest size.
  constexpr int shared_bytes() const {
    return (kAffineWords + shape.sum_words()) * kWordBytes + kThreads / kWarpSize * 4;
  }
};

struct PostConfig {
  Shape shape;

  static constexpr int kThreads = 256;
};

// Strides are in bytes.
struct Tokens {
  char* data;
  i64 stream_stride;
  u32 token_stride;

  constexpr char* at(u32 token, int stream = 0) const {
    return data + u64{token} * token_stride + stream * stream_stride;
  }
};

struct Params {
  Tokens x;
  Tokens residual;
  Tokens post;
  Tokens comb;
  Tokens residual_out;
  Tokens post_out;
  Tokens comb_out;
  Tokens out;
  const char* fn;
  const float* base;
  const float* scale;
  const char* weight;  // may be null
  Word* partials;      // [tokens of a pass, sum words, splits]
  u32 tokens;
  u32 first_token;  // of this pass
  u32 pass_tokens;  // as many as the workspace holds
  u32 splits;
  float rms_eps;
  float pre_eps;
  float sinkhorn_eps;
  float norm_eps;
  float post_mult;
  int sinkhorn_iters;
  QuantParams quant;
  Tokens pre;  // may be null
  Tokens pre_out;
  Tokens projection;  // may be null: the products with the rows of fn, and the streams' squares
};

}  // namespace lathe::mhc
