// Runs the mHC ops through the C API, and holds them against float64.
#pragma once

#include <optional>

#include "mhc/mhc.h"
#include "tests/support/array.h"
#include "tests/support/backend.h"
#include "tests/support/context.h"
#include "tools/bench/mhc_reference.h"

namespace lathe::test {

struct MhcCase {
  mhc::Shape shape{mhc::Kind::fused, 72, 4, DType::bf16};
  int tokens = 11;
  bool norm = true;
  double size = 1;  // of x and the streams
  Spacing spacing = {};
  bool batch_invariant = false;
  mhc::Site options = {};
};

class MhcRun {
 public:
  explicit MhcRun(const MhcCase& wanted);

  // With the workspace for `config`. Good until the next call.
  lathe_mhc_args args(const std::function<void(lathe_mhc_args&)>& add = {});
  lathe_status launch(const lathe_mhc_args& arguments, lathe_stream stream = nullptr) const;
  void upload() const;
  // Of all outputs.
  std::string download();
  void check();
  // Twice, and the bits must repeat. Returns them.
  std::string run_and_check();
  std::vector<std::string> configs() const;

  const MhcCase given;
  std::string config;
  lathe_context* context = shared_context();
  Array residual, x, post, comb, fn, base, scale, weight;
  Array residual_out, out, post_out, comb_out;

 private:
  std::optional<Array> workspace_;
};

}  // namespace lathe::test
