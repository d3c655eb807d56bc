#include "tools/bench/quant_reference.h"

#include <algorithm>
#include <span>

#include "base/dtype.h"

namespace lathe::tools {
namespace {

constexpr int kLeastExponent = -127;

float rounded_to_e4m3(float value) {
  char byte = 0;
  write_element(DType::e4m3, &byte, 0, value);
  return static_cast<float>(read_element(DType::e4m3, &byte, 0));
}

int e2m1_code(float value) {
  constexpr std::array kSizes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  if (std::isnan(value)) return 7;
  int code = 0;
  for (; code < 7; ++code) {
    const float halfway = (kSizes.at(code) + kSizes.at(code + 1)) / 2;
    if (std::abs(value) < halfway || (std::abs(value) == halfway && code % 2 == 0)) break;
  }
  return std::signbit(value) ? code + 8 : code;
}

int exponent_above(float value) {
  if (value == 0) return kLeastExponent;
  const int below = std::ilogb(value);
  return std::max(std::ldexp(1.0F, below) < value ? below + 1 : below, kLeastExponent + 1);
}

// Adds what stands for the group's scale, and returns that scale.
float add_scale(const QuantSettings& settings, float largest, std::vector<double>& scales) {
  const QuantFormat format = settings.config.format();
  if (format.scale == Scale::given) return settings.given_scale;
  if (format.scale == Scale::e4m3) {
    const float stored = rounded_to_e4m3(settings.given_scale * largest / format.largest_code());
    scales.push_back(stored);
    return stored / settings.given_scale;
  }
  if (format.scale == Scale::e8m0) {
    const int exponent = exponent_above(largest / format.largest_code());
    scales.push_back(exponent - kLeastExponent);
    return std::ldexp(1.0F, exponent);
  }
  float scale =
      std::max(std::min(largest, settings.ceiling), settings.floor) / format.largest_code();
  if (settings.power_of_two) scale = std::ldexp(1.0F, exponent_above(scale));
  scales.push_back(scale);
  return scale;
}

void add_codes(Code code, std::span<const float> group, float scale, std::vector<double>& codes) {
  for (std::size_t i = 0; i < group.size(); ++i) {
    const float quotient = group[i] / scale;
    if (code == Code::e4m3) {
      codes.push_back(rounded_to_e4m3(quotient));
    } else if (code == Code::int8) {
      codes.push_back(std::isnan(quotient) ? 0
                                           : std::nearbyint(std::clamp(quotient, -127.F, 127.F)));
    } else {
      if (i % 2 == 0) codes.push_back(0);
      if (scale != 0) codes.back() += e2m1_code(quotient) << (i % 2 * 4);
    }
  }
}

}  // namespace

QuantisedToken reference_quantise(const QuantSettings& settings, DType dtype,
                                  const std::vector<double>& result) {
  const auto largest_finite =
      static_cast<float>(std::ldexp(2 - 2 * unit_roundoff(dtype), info_of(dtype).max_exponent));
  std::vector<float> y(result.size());
  std::ranges::transform(result, y.begin(),
                         [&](double value) { return static_cast<float>(round_to(dtype, value)); });
  const std::size_t size = settings.config.group == 0 ? y.size() : settings.config.group;
  QuantisedToken token;
  for (std::size_t first = 0; first < y.size(); first += size) {
    const std::span<const float> group(&y[first], size);
    float largest = 0;
    for (const float value : group) largest = std::fmax(largest, std::abs(value));
    const float scale = add_scale(settings, std::min(largest, largest_finite), token.scales);
    add_codes(settings.config.format().code, group, scale, token.codes);
  }
  return token;
}

}  // namespace lathe::tools
