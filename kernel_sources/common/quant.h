// Quantised outputs: what the host and every kernel that writes one agree on. See docs/quant.md.
#pragma once

#include "common/types.h"

namespace lathe {

// The values are those of lathe_quant.
enum class Quant : int { none, fp8_tensor, fp8_token, fp8_group, int8_token, mxfp8, nvfp4 };

enum class Code { e4m3, int8, e2m1 };
enum class Scale { given, fp32, e8m0, e4m3 };

struct QuantFormat {
  Code code;
  Scale scale;
  int group;  // columns that share a scale; 0 for all

  constexpr float largest_code() const {
    return code == Code::e4m3 ? 448.0F : code == Code::int8 ? 127.0F : 6.0F;
  }
  constexpr int codes_in_byte() const { return code == Code::e2m1 ? 2 : 1; }
  constexpr bool has_given_scale() const { return scale == Scale::given || scale == Scale::e4m3; }
};

constexpr QuantFormat format_of(Quant quant) {
  switch (quant) {
    case Quant::fp8_token: return {Code::e4m3, Scale::fp32, 0};
    case Quant::fp8_group: return {Code::e4m3, Scale::fp32, 128};
    case Quant::int8_token: return {Code::int8, Scale::fp32, 0};
    case Quant::mxfp8: return {Code::e4m3, Scale::e8m0, 32};
    case Quant::nvfp4: return {Code::e2m1, Scale::e4m3, 16};
    default: return {Code::e4m3, Scale::given, 0};
  }
}

constexpr int kQuantColumns = 8;  // that a thread quantises at once: one word of 16-bit numbers

struct QuantConfig {
  Quant quant = Quant::none;
  int group = 0;

  constexpr bool is_on() const { return quant != Quant::none; }
  constexpr QuantFormat format() const { return format_of(quant); }
  constexpr bool is_per_token() const { return group == 0 && format().scale != Scale::given; }
  constexpr int group_lanes() const { return group / kQuantColumns; }
};

// Every layout of scales, as strides in bytes. A cell is one scale, or the bytes of four groups.
struct ScaleView {
  static constexpr u32 kRunRows = 32;
  static constexpr u32 kTileRows = 128;

  char* data;
  u32 row_stride;
  u32 run_stride;
  u32 tile_stride;
  u32 cell_stride;
  u32 cell_shift;  // 0, or 2 for four groups
  u32 groups;
  u32 rows;
  u32 padded_rows;  // those past `rows` lie in the last tile
  int has_padding;  // of rows, or within the last cell
  int is_byte;

  constexpr char* at(u32 row, u32 group) const {
    const u32 cell = group >> cell_shift;
    const u32 of_row = row / kTileRows * tile_stride + row % kTileRows / kRunRows * run_stride +
                       row % kRunRows * row_stride;
    return data + (of_row + cell * cell_stride + (group - (cell << cell_shift)));
  }
  constexpr u32 cells() const { return ((groups - 1) >> cell_shift) + 1; }
};

struct QuantParams {
  char* codes;
  i64 token_stride;
  ScaleView scales;
  const float* given_scale;
  const float* ceiling;  // may be null
  float floor;
  int power_of_two;
};

}  // namespace lathe
