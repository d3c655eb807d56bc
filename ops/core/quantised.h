// The arguments, keys and checks of a quantised output, which several families have alike.
#pragma once

#include "base/field.h"
#include "common/quant.h"
#include "lathe/quant.h"
#include "ops/core/output.h"

namespace lathe::ops {

inline constexpr std::array kQuantNames{"none",       "fp8_tensor", "fp8_token", "fp8_group",
                                        "int8_token", "mxfp8",      "nvfp4"};
inline constexpr std::array kScaleLayouts{"rows", "columns", "packed", "swizzled"};
inline constexpr DTypeSet kCodes{DType::e4m3, DType::i8, DType::u8};
inline constexpr DTypeSet kScales{DType::f32, DType::i32, DType::e4m3, DType::u8};

// clang-format off
inline constexpr auto kQuantFields = LATHE_FIELDS(QuantConfig,
    fields::key(LATHE_MEMBER(quant), "the format of a quantised output").choice(kQuantNames, "Quant"),
    fields::key(LATHE_MEMBER(group), "columns under one scale; 0 for the format's own")
        .named("quant_group").between(0, 128).by_default(0));

// The rows for an op's table of arguments.
#define LATHE_QUANT_ARGUMENTS(variants)                                         \
    output(LATHE_MEMBER(codes), ops::kCodes).only(variants),                    \
    output(LATHE_MEMBER(scales), ops::kScales).only(variants),                  \
    input(LATHE_MEMBER(given_scale), kSingles).only(variants),                  \
    input(LATHE_MEMBER(max_ceiling), kSingles).only(variants),                  \
    number(LATHE_MEMBER(max_floor)).only(variants).zero_for_default(),          \
    choice(LATHE_MEMBER(quant), ops::kQuantNames).only(variants),               \
    number(LATHE_MEMBER(quant_group)).only(variants).zero_for_default(),        \
    choice(LATHE_MEMBER(scale_layout), ops::kScaleLayouts).only(variants),      \
    flag(LATHE_MEMBER(power_of_two)).only(variants)
// clang-format on

constexpr DType dtype_of(Code code) {
  return std::array{DType::e4m3, DType::i8, DType::u8}.at(static_cast<std::size_t>(code));
}

constexpr DType dtype_of(Scale scale) {
  return std::array{DType::none, DType::f32, DType::u8, DType::e4m3}.at(
      static_cast<std::size_t>(scale));
}

// Gives the group its default, and refuses one that does not suit the format or the width.
void settle(QuantConfig& config, std::int64_t width);

// One call's. Its tokens are the first axes of an input, and its columns the last ones.
class Quantised {
 public:
  struct Matrix {
    Tensor input;
    int token_axes;
    int column_axes;
  };

  template <class Args>
  Quantised(const Tensors& call, const Args& args, const Matrix& matrix)
      : matrix_(matrix),
        codes_(call[args.codes]),
        scales_(call[args.scales]),
        given_scale_(call[args.given_scale]),
        ceiling_(call[args.max_ceiling]),
        floor_(args.max_floor),
        config_{static_cast<Quant>(args.quant), args.quant_group},
        layout_(static_cast<lathe_scale_layout>(args.scale_layout)),
        power_of_two_(args.power_of_two != 0) {
    settle(config_, width());
  }

  QuantConfig config() const { return config_; }

  // Checks the arguments, of which none may be set if nothing is quantised.
  void take(Call& call, QuantParams& params) const;

  // For `codes` or `scales`.
  Output shape_of(const lathe_tensor& output) const;

 private:
  std::int64_t width() const;
  std::span<const std::int64_t> token_shape() const;
  bool has_quads() const;
  DType scale_dtype() const;
  void refuse_unused() const;
  void take_codes(QuantParams& params) const;
  void check_scale_dtype() const;
  ScaleView view_of_scales() const;

  Matrix matrix_;
  Tensor codes_;
  Tensor scales_;
  Tensor given_scale_;
  Tensor ceiling_;
  double floor_;
  QuantConfig config_;
  lathe_scale_layout layout_;
  bool power_of_two_;
};

}  // namespace lathe::ops
