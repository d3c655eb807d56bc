// The formulas in float64, for one token.
#pragma once

#include <vector>

#include "mhc/mhc.h"

namespace lathe::mhc {

using Values = std::vector<double>;

// One site's parameters and options.
struct Site {
  Values fn;
  Values base;
  Values scale;   // one value makes it a head
  Values weight;  // may be empty
  double rms_eps = 1e-6;
  double pre_eps = 1e-6;
  double sinkhorn_eps = 1e-6;
  double norm_eps = 1e-6;
  double post_mult = 2;
  int sinkhorn_iters = 20;
  CombForm comb_form = CombForm::sinkhorn;
  bool eps_outside = false;
  Values pre = {};  // if given, `out` uses these
};

struct Boundary {
  Values out;  // not rounded, though the norm's input is
  Values post;
  Values comb;
  Values pre = {};
};

// The result is not rounded to the streams' dtype. With no comb, the streams do not mix.
Values reference_post(const Values& x, const Values& residual, const Values& post,
                      const Values& comb);

Boundary reference_pre(const Values& residual, std::size_t streams, const Site& site, DType dtype);

}  // namespace lathe::mhc
