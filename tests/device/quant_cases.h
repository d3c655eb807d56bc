// A call's quantised output, held bit for bit against the separate step on its 16-bit output.
#pragma once

#include "lathe/quant.h"
#include "tests/support/array.h"
#include "tools/bench/quant_reference.h"

namespace lathe::test {

struct QuantCase {
  tools::QuantSettings settings;
  lathe_scale_layout layout = LATHE_SCALES_ROWS;

  std::string text() const;
};

// Each format in each of its layouts, and each option. With `one_each`, just one for each kernel.
std::vector<QuantCase> quant_cases(bool one_each = false);

class QuantRun {
 public:
  QuantRun(const QuantCase& given, std::int64_t tokens, std::int64_t width);

  template <class Args>
  void give(Args& args) const {
    const tools::QuantSettings& settings = given_.settings;
    args.quant = static_cast<int>(settings.config.quant);
    args.quant_group = settings.config.group;
    args.codes = codes_.view();
    drop_middle_axis(args.codes);
    args.scales = view_of_scales();
    args.given_scale = given_scale_.view(1);
    args.max_ceiling = ceiling_.view(1);
    args.max_floor = settings.floor == tools::QuantSettings().floor ? 0 : settings.floor;
    args.scale_layout = given_.layout;
    args.power_of_two = settings.power_of_two;
  }

  // Poisons the outputs.
  void upload() const;
  // Every byte of the outputs.
  std::string download();
  bool is_untouched();
  // After a download. The rows of `result` are taken in order, as many as make a token.
  void check(const Array& result) const;

 private:
  static void drop_middle_axis(lathe_tensor& view);
  lathe_tensor view_of_scales() const;
  // Where a scale lies among the elements of scales_, by the formulas of the manual.
  std::int64_t place_of(std::int64_t token, std::int64_t group) const;

  QuantCase given_;
  std::int64_t tokens_;
  std::int64_t width_;
  std::int64_t groups_;
  std::int64_t rows_;     // of scales, with their padding
  std::int64_t columns_;  // likewise
  Array codes_;
  Array scales_;  // in one row, of fp32 or of bytes
  Array given_scale_;
  Array ceiling_;
};

}  // namespace lathe::test
