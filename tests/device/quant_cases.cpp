#include "tests/device/quant_cases.h"

#include <algorithm>

#include "ops/core/quantised.h"
#include "tests/support/catch.h"

namespace lathe::test {
namespace {

bool has_quads(const QuantCase& given) { return given.layout >= LATHE_SCALES_PACKED; }

DType element_of_scales(const QuantCase& given) {
  const Scale scale = given.settings.config.format().scale;
  return scale == Scale::fp32 && has_quads(given) ? DType::u8 : ops::dtype_of(scale);
}

std::int64_t row_multiple(lathe_scale_layout layout) {
  return layout == LATHE_SCALES_SWIZZLED ? 128 : layout == LATHE_SCALES_ROWS ? 1 : 4;
}

Array number_if(bool is_given, double value) {
  Array array(is_given ? DType::f32 : DType::none, {1, 1, 1}, Array::Role::input);
  if (is_given) array.set_row(0, {value});
  return array;
}

bool is_same(double a, double b) {
  return (std::isnan(a) && std::isnan(b)) || (a == b && std::signbit(a) == std::signbit(b));
}

}  // namespace

std::string QuantCase::text() const {
  return concat(ops::kQuantNames.at(static_cast<int>(settings.config.quant)), " by ",
                settings.config.group, " in ", ops::kScaleLayouts.at(layout),
                settings.power_of_two ? ", powers of two" : "");
}

std::vector<QuantCase> quant_cases(bool one_each) {
  std::vector<QuantCase> cases{
      {{.config = {Quant::fp8_tensor}, .given_scale = 0.005F}},
      {{.config = {Quant::fp8_token}}},
      {{.config = {Quant::fp8_group, 128}}, LATHE_SCALES_COLUMNS},
      {{.config = {Quant::int8_token}}},
      {{.config = {Quant::mxfp8, 32}}, LATHE_SCALES_SWIZZLED},
      {{.config = {Quant::nvfp4, 16}, .given_scale = 700}, LATHE_SCALES_SWIZZLED}};
  if (one_each) return cases;
  cases.insert(cases.end(),
               {{{.config = {Quant::fp8_token}, .floor = 1.0F / 512, .ceiling = 2}},
                {{.config = {Quant::fp8_token}, .power_of_two = true}, LATHE_SCALES_PACKED},
                {{.config = {Quant::fp8_group, 128}, .floor = 1e-4F}},
                {{.config = {Quant::fp8_group, 128}, .power_of_two = true}},
                {{.config = {Quant::fp8_group, 128}, .power_of_two = true}, LATHE_SCALES_PACKED},
                {{.config = {Quant::fp8_group, 64}, .power_of_two = true}, LATHE_SCALES_SWIZZLED},
                {{.config = {Quant::mxfp8, 32}}},
                {{.config = {Quant::mxfp8, 32}}, LATHE_SCALES_PACKED},
                {{.config = {Quant::nvfp4, 16}, .given_scale = 4}}});
  return cases;
}

QuantRun::QuantRun(const QuantCase& given, std::int64_t tokens, std::int64_t width)
    : given_(given),
      tokens_(tokens),
      width_(width),
      groups_(given.settings.config.group == 0 ? 1 : width / given.settings.config.group),
      rows_(round_up(tokens, row_multiple(given.layout))),
      columns_(round_up<std::int64_t>(groups_, has_quads(given) ? 4 : 1)),
      codes_(ops::dtype_of(given.settings.config.format().code),
             {tokens, 1, width / given.settings.config.format().codes_in_byte()},
             Array::Role::output, {.offset = 8, .token_gap = 8}),
      scales_(element_of_scales(given), {1, 1, rows_ * columns_}, Array::Role::output),
      given_scale_(
          number_if(given.settings.config.format().has_given_scale(), given.settings.given_scale)),
      ceiling_(number_if(std::isfinite(given.settings.ceiling), given.settings.ceiling)) {}

void QuantRun::drop_middle_axis(lathe_tensor& view) {
  view.rank = 2;
  view.shape[1] = view.shape[2];
  view.strides[1] = view.strides[2];
}

lathe_tensor QuantRun::view_of_scales() const {
  const lathe_tensor all = scales_.view(1);
  if (!ops::is_present(all)) return {};
  const bool is_packed = given_.layout == LATHE_SCALES_PACKED;
  lathe_tensor view =
      lathe_matrix(all.data, is_packed ? LATHE_INT32 : static_cast<lathe_dtype>(all.dtype), rows_,
                   is_packed ? columns_ / 4 : columns_);
  if (is_packed || given_.layout == LATHE_SCALES_COLUMNS) {
    view.strides[0] = 1;
    view.strides[1] = rows_;
  }
  return view;
}

std::int64_t QuantRun::place_of(std::int64_t token, std::int64_t group) const {
  switch (given_.layout) {
    case LATHE_SCALES_ROWS: return token * groups_ + group;
    case LATHE_SCALES_COLUMNS: return token + group * rows_;
    case LATHE_SCALES_PACKED: return 4 * (token + group / 4 * rows_) + group % 4;
    default:
      return 512 * (token / 128 * (columns_ / 4) + group / 4) + 16 * (token % 32) +
             4 * (token % 128 / 32) + group % 4;
  }
}

void QuantRun::upload() const {
  for (const Array* array : {&codes_, &scales_, &given_scale_, &ceiling_}) array->upload();
}

std::string QuantRun::download() {
  codes_.download();
  scales_.download();
  return codes_.result_bytes() + scales_.result_bytes();
}

bool QuantRun::is_untouched() {
  download();
  return codes_.unchanged() && scales_.unchanged();
}

void QuantRun::check(const Array& result) const {
  const bool has_exponents = given_.settings.power_of_two && has_quads(given_);
  Values scales(scales_.result(0).size());
  std::int64_t wrong_tokens = 0;
  for (std::int64_t token = 0, row = 0; token < tokens_; ++token) {
    Values y;
    while (std::ssize(y) < width_) std::ranges::copy(result.result(row++), std::back_inserter(y));
    tools::QuantisedToken wanted = reference_quantise(given_.settings, result.dtype(), y);
    // Its zeros have no sign.
    if (codes_.dtype() == DType::i8) std::ranges::replace(wanted.codes, 0.0, 0.0);
    wrong_tokens += std::ranges::equal(codes_.result(token), wanted.codes, is_same) ? 0 : 1;
    for (std::int64_t group = 0; group < std::ssize(wanted.scales); ++group) {
      const double scale = wanted.scales[group];
      scales.at(place_of(token, group)) = has_exponents ? std::ilogb(scale) + 127 : scale;
    }
  }
  CHECK(wrong_tokens == 0);
  CHECK((scales_.result(0) == scales));
}

}  // namespace lathe::test
