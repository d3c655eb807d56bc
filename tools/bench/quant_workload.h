// A workload's quantised output, which takes the place of its 16-bit one.
#pragma once

#include "ops/core/quantised.h"
#include "tools/bench/quant_reference.h"
#include "tools/bench/workload.h"

namespace lathe::tools {

class QuantWorkload {
 public:
  // Adds its buffers and their bytes to the workload's.
  QuantWorkload(Workload& workload, QuantConfig config, std::int64_t tokens, std::int64_t width)
      : settings_{config, config.quant == Quant::nvfp4 ? 300 : 0.02F},
        first_(workload.buffers.size()),
        codes_(width / config.format().codes_in_byte()),
        groups_(config.group == 0 ? 1 : width / config.group) {
    const QuantFormat format = config.format();
    std::array<Buffer, 3> own{};
    if (config.is_on()) own[kCodes] = {ops::dtype_of(format.code), tokens * codes_, true};
    if (format.scale != Scale::given)
      own[kScales] = {ops::dtype_of(format.scale), tokens * groups_, true};
    if (config.is_on() && format.has_given_scale())
      own[kGiven] = {.dtype = DType::f32, .count = 1, .pattern = {settings_.given_scale}};
    for (const Buffer& buffer : own) {
      workload.buffers.push_back(buffer);
      workload.least_bytes += buffer.count * size_of(buffer.dtype);
    }
  }

  template <class Args>
  void give(Args& args, const Views& views) const {
    args.codes = views(first_ + kCodes, {codes_});
    args.scales = views(first_ + kScales, {groups_});
    args.given_scale = views(first_ + kGiven);
    args.quant_group = settings_.config.group;
  }

  // Where the kernel's result is one rounding off the reference's, its code may be the next.
  void expect(std::int64_t token, DType dtype, const std::vector<double>& result,
              std::vector<Expectation>& expected) const {
    constexpr double kTolerance = 0.02;
    QuantisedToken wanted = reference_quantise(settings_, dtype, result);
    expected.push_back({first_ + kCodes, token * codes_, std::move(wanted.codes), 1, kTolerance});
    if (wanted.scales.empty()) return;
    expected.push_back(
        {first_ + kScales, token * groups_, std::move(wanted.scales), 1, kTolerance});
  }

 private:
  enum : std::size_t { kCodes, kScales, kGiven };

  QuantSettings settings_;
  std::size_t first_;
  std::int64_t codes_;  // these two are for one token
  std::int64_t groups_;
};

}  // namespace lathe::tools
