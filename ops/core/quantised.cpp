#include "ops/core/quantised.h"

#include "ops/core/overlap.h"

namespace lathe::ops {
namespace {

static_assert(static_cast<int>(Quant::nvfp4) == LATHE_QUANT_NVFP4 &&
              kQuantNames.size() == LATHE_QUANT_NVFP4 + 1);

constexpr int kQuad = 4;
constexpr std::int64_t kMaxWidth = 1 << 26;
constexpr std::int64_t kTileRows = ScaleView::kTileRows;

const char* name_of(Quant quant) { return kQuantNames.at(static_cast<std::size_t>(quant)); }

void take_number(Call& call, const float*& slot, const Tensor& tensor) {
  if (tensor.present() && count_elements(tensor) != 1)
    reject(tensor.name, " must have one element, got the shape ", shape_text(tensor.shape()));
  call.point(slot, tensor);
}

// Within these bounds, no scale or inverse of one is subnormal.
float checked_floor(double floor) {
  if (floor == 0) return 1e-10F;
  if (!(floor >= 1e-20 && floor <= 1e20))
    reject("max_floor must be from 1e-20 to 1e20, got ", floor);
  return static_cast<float>(floor);
}

}  // namespace

void settle(QuantConfig& config, std::int64_t width) {
  const int own = config.format().group;
  if (config.group == 0) config.group = own;
  if (config.quant == Quant::fp8_group) {
    if (config.group != 32 && config.group != 64 && config.group != 128)
      reject("quant_group must be 32, 64 or 128, got ", config.group);
  } else if (config.group != own) {
    reject("quant_group ", config.group, " does not go with quant ", name_of(config.quant));
  }
  const int multiple = larger(config.group, kQuantColumns);
  if (config.is_on() && width % multiple != 0) {
    reject("for quant ", name_of(config.quant), ", a row's width must be a multiple of ", multiple,
           ", got ", width);
  }
}

std::int64_t Quantised::width() const {
  std::int64_t columns = 1;
  for (const std::int64_t size : matrix_.input.shape().last(matrix_.column_axes)) {
    if (__builtin_mul_overflow(columns, size, &columns)) columns = INT64_MAX;
  }
  return columns;
}

std::span<const std::int64_t> Quantised::token_shape() const {
  return matrix_.input.shape().first(matrix_.token_axes);
}

bool Quantised::has_quads() const {
  return layout_ == LATHE_SCALES_PACKED || layout_ == LATHE_SCALES_SWIZZLED;
}

// The usual one. Bytes may also come as uint8.
DType Quantised::scale_dtype() const {
  const Scale scale = config_.format().scale;
  if (layout_ == LATHE_SCALES_PACKED) return DType::i32;
  return scale == Scale::fp32 && has_quads() ? DType::u8 : dtype_of(scale);
}

void Quantised::refuse_unused() const {
  const Scale scale = config_.format().scale;
  const auto only_if = [&](bool is_used, bool is_given, const char* name) {
    if (is_given && !is_used) reject(name, " does not go with quant ", name_of(config_.quant));
  };
  only_if(config_.is_on(), codes_.present(), codes_.name);
  only_if(scale != Scale::given, scales_.present(), scales_.name);
  only_if(scale != Scale::given, layout_ != LATHE_SCALES_ROWS, "scale_layout");
  only_if(config_.is_on() && config_.format().has_given_scale(), given_scale_.present(),
          given_scale_.name);
  only_if(config_.is_per_token(), ceiling_.present(), ceiling_.name);
  only_if(scale == Scale::fp32, floor_ != 0, "max_floor");
  only_if(scale == Scale::fp32, power_of_two_, "power_of_two");
  only_if(scale == Scale::fp32, layout_ == LATHE_SCALES_COLUMNS, "scale_layout columns");
  if (scale == Scale::fp32 && has_quads() && !power_of_two_)
    reject("scale_layout ", kScaleLayouts.at(layout_), " holds bytes, so it needs power_of_two");
}

void Quantised::take(Call& call, QuantParams& params) const {
  refuse_unused();
  if (!config_.is_on()) return;
  take_codes(params);
  call.point(params.codes, codes_);
  if (config_.format().scale != Scale::given) {
    ScaleView& view = params.scales = view_of_scales();
    view.has_padding =
        view.padded_rows > view.rows || (view.cells() << view.cell_shift) > view.groups;
    if (count_elements(scales_) > 0 &&
        Region::of(scales_, true).end() - scales_.address() > UINT32_MAX)
      reject("scales must span less than 4 GiB");
    call.point(params.scales.data, scales_);
  }
  if (config_.format().has_given_scale()) require(given_scale_);
  take_number(call, params.given_scale, given_scale_);
  take_number(call, params.ceiling, ceiling_);
  params.floor = checked_floor(floor_);
  params.power_of_two = power_of_two_;
}

void Quantised::take_codes(QuantParams& params) const {
  const QuantFormat format = config_.format();
  require(codes_);
  if (width() > kMaxWidth) reject("a token may have up to ", kMaxWidth, " codes, got ", width());
  if (codes_.dtype() != DType::u8) require_dtype(codes_, dtype_of(format.code), "from quant");
  require_shape(codes_, token_shape(), {width() / format.codes_in_byte()}, "tokens and columns");
  if (count_elements(codes_) == 0) return;
  require_contiguous(codes_, 1);
  require_aligned(codes_, 1, kQuantColumns / format.codes_in_byte());
  params.token_stride = merged_stride(codes_, matrix_.token_axes);
}

void Quantised::check_scale_dtype() const {
  require(scales_);
  const bool may_be_bytes = layout_ == LATHE_SCALES_ROWS || layout_ == LATHE_SCALES_SWIZZLED;
  const bool are_bytes = power_of_two_ || config_.format().scale != Scale::fp32;
  if (scales_.dtype() != DType::u8 || !may_be_bytes || !are_bytes)
    require_dtype(scales_, scale_dtype(), "from quant and scale_layout");
}

ScaleView Quantised::view_of_scales() const {
  check_scale_dtype();
  const std::int64_t tokens = count_positions(matrix_.input, matrix_.token_axes);
  const std::int64_t groups = config_.group == 0 ? 1 : width() / config_.group;
  const std::int64_t element = size_of(scales_.dtype());
  ScaleView view{};
  view.groups = static_cast<u32>(groups);
  view.rows = view.padded_rows = static_cast<u32>(tokens);
  view.cell_shift = has_quads() ? 2 : 0;
  view.is_byte = scales_.dtype() != DType::f32;
  const std::int64_t cells = view.cells();
  if (layout_ == LATHE_SCALES_SWIZZLED) {
    require_shape(scales_, {}, {round_up(tokens, kTileRows), cells * kQuad}, "whole tiles");
    if (tokens == 0) return view;
    require_contiguous(scales_, 2);
    require_aligned(scales_, 2, kWordBytes);
    view.padded_rows = static_cast<u32>(scales_.shape()[0]);
    view.row_stride = kWordBytes;
    view.run_stride = kQuad;
    view.cell_stride = kTileRows * kQuad;
    view.tile_stride = view.cell_stride * view.cells();
    return view;
  }
  if (layout_ == LATHE_SCALES_ROWS) {
    require_shape(scales_, token_shape(), {cells}, "tokens and groups");
  } else {
    const std::int64_t rows = scales_.rank() == 2 ? scales_.shape()[0] : tokens;
    const bool is_padded = rows > tokens && rows <= round_up(tokens, kTileRows);
    view.padded_rows = static_cast<u32>(is_padded ? rows : tokens);
    require_shape(scales_, {}, {view.padded_rows, cells}, "or more rows, to a multiple of 128");
  }
  if (tokens == 0) return view;
  view.row_stride = static_cast<u32>(merged_stride(scales_, scales_.rank() - 1) * element);
  view.run_stride = view.row_stride * ScaleView::kRunRows;
  view.tile_stride = view.row_stride * ScaleView::kTileRows;
  view.cell_stride =
      cells == 1 ? 0 : static_cast<u32>(scales_.view.strides[scales_.rank() - 1] * element);
  return view;
}

Output Quantised::shape_of(const lathe_tensor& output) const {
  const auto& [input, token_axes, column_axes] = matrix_;
  const int columns = input.rank() - column_axes;
  const QuantFormat format = config_.format();
  if (!config_.is_on() || (&output == &scales_.view && format.scale == Scale::given))
    reject("quant ", name_of(config_.quant), " has no such output");
  if (&output == &codes_.view) {
    return Output(input, token_axes)
        .then_product(columns, column_axes, 1, format.codes_in_byte())
        .of(dtype_of(format.code));
  }
  Output scales = Output(input, layout_ == LATHE_SCALES_ROWS ? token_axes : 0).of(scale_dtype());
  if (layout_ == LATHE_SCALES_SWIZZLED) {
    scales.then_product(0, token_axes, kTileRows, 1);
  } else if (layout_ != LATHE_SCALES_ROWS) {
    // The copy engine of the next kernel needs columns of whole words.
    scales.then_product(0, token_axes, kWordBytes / sizeof(float), 1).by_columns();
  }
  const int in_element = layout_ == LATHE_SCALES_PACKED ? kQuad : 1;
  const int in_cell = has_quads() ? kQuad : 1;
  if (config_.group == 0) return scales.then_size(in_cell / in_element);
  return scales.then_product(columns, column_axes, in_cell * config_.group,
                             in_element * config_.group);
}

}  // namespace lathe::ops
