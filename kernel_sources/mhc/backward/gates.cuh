// Undoes the gates of a token in each lane of a block's first warp. The others only add up sums.
#pragma once

#include "mhc/backward/backward.h"
#include "mhc/staged/totals.cuh"

namespace lathe::mhc {

// From comb's gradient to that of its logits, through every step.
template <BackwardConfig C>
class SinkhornBackward {
  static constexpr int kN = C.shape.streams;
  using Matrix = float[kN * kN];

 public:
  // A step divides by its sums, so those are all that it takes to undo it. Only the last few steps'
  // are kept, and a long Sinkhorn runs again for each such stretch.
  template <class Logit>
  LATHE_INLINE static void run(Matrix& gradient, const Logit& logit, const Params& p) {
    Matrix matrix;
#pragma unroll 1
    for (int end = 2 * p.sinkhorn_iters - 1; end > 0; end -= C.kKeptSteps) {
      softmax_rows<kN>(matrix, logit, p.sinkhorn_eps);
#pragma unroll 1
      for (int step = 0; step < end; step += 2) {
        divide<false>(matrix, step, p.sinkhorn_eps);
        if (step + 1 < end) divide<true>(matrix, step + 1, p.sinkhorn_eps);
      }
#pragma unroll 1
      for (int step = end - 1; step >= larger(end - C.kKeptSteps, 0); step -= 2) {
        undo<false>(matrix, gradient, step);
        if (step > 0) undo<true>(matrix, gradient, step - 1);
      }
    }
    softmax_rows<kN>(matrix, logit, 0);
#pragma unroll
    for (int line = 0; line < kN; ++line) {
      const float along = dot<true>(matrix, gradient, line);
#pragma unroll
      for (int i = line * kN; i < (line + 1) * kN; ++i)
        gradient[i] = matrix[i] * (gradient[i] - along);
    }
  }

 private:
  static constexpr int place(bool rows, int line, int i) {
    return rows ? line * kN + i : i * kN + line;
  }

  LATHE_INLINE static float& kept(u32 step, int line) {
    return Totals<C.staged()>::at(C.staged().sums() + step % C.kKeptSteps * kN + line);
  }

  template <bool kRows>
  LATHE_INLINE static float dot(const Matrix& a, const Matrix& b, int line) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kN; ++i)
      sum = ptx::fma(a[place(kRows, line, i)], b[place(kRows, line, i)], sum);
    return sum;
  }

  template <bool kRows>
  LATHE_INLINE static void divide(Matrix& matrix, int step, float eps) {
#pragma unroll
    for (int line = 0; line < kN; ++line) {
      float sum = eps;
#pragma unroll
      for (int i = 0; i < kN; ++i) sum += matrix[place(kRows, line, i)];
      kept(step, line) = sum;
#pragma unroll
      for (int i = 0; i < kN; ++i) matrix[place(kRows, line, i)] *= ptx::reciprocal(sum);
    }
  }

  template <bool kRows>
  LATHE_INLINE static void undo(Matrix& matrix, Matrix& gradient, int step) {
#pragma unroll
    for (int line = 0; line < kN; ++line) {
      const float sum = kept(step, line);
      const float share = ptx::reciprocal(sum);
      const float along = dot<kRows>(matrix, gradient, line);
#pragma unroll
      for (int i = 0; i < kN; ++i) {
        gradient[place(kRows, line, i)] = (gradient[place(kRows, line, i)] - along) * share;
        matrix[place(kRows, line, i)] *= sum;
      }
    }
  }
};

template <BackwardConfig C>
class GatesBackward {
  static constexpr Shape kShape = C.shape;
  static constexpr StagedConfig kStaged = C.staged();
  static constexpr int kN = kShape.streams;

 public:
  LATHE_INLINE GatesBackward(const BackwardParams& p, u32 first)
      : p_(p),
        token_(smaller(first + ptx::thread_index() % kWarpSize, p.forward.tokens - 1)),
        exists_(first + ptx::thread_index() < p.forward.tokens) {}

  LATHE_INLINE void record_mixing() const {
#pragma unroll
    for (int i = 0; i < kN; ++i) record(C.post_at() + i, given(p_.forward.post, i));
#pragma unroll
    for (int i = 0; i < kN * kN; ++i) record(C.comb_at() + i, given(p_.forward.comb, i));
  }

  // With u the sum of the streams, du is `factor` dout weight - `along` u.
  LATHE_INLINE void undo_collapse(const Totals<kStaged>& totals, float (&dpre)[kN]) const {
    float pre[kN];
#pragma unroll
    for (int s = 0; s < kN; ++s) record(s, pre[s] = totals.pre(s, token_));
    float with_u[kN] = {};
    float squares = 0;
    float with_dout = 0;
#pragma unroll
    for (int s = 0; s < kN; ++s) {
#pragma unroll
      for (int a = 0; a < kN; ++a)
        with_u[s] =
            ptx::fma(pre[a], totals.at(kStaged.product_of(smaller(a, s), larger(a, s))), with_u[s]);
      squares = ptx::fma(pre[s], with_u[s], squares);
      with_dout = ptx::fma(pre[s], totals.at(kStaged.product_of(s, kN)), with_dout);
    }
    const bool has_norm = p_.forward.weight != nullptr;
    const float factor =
        has_norm ? ptx::rsqrt(ptx::max(squares, 0) / kShape.hidden + p_.forward.norm_eps) : 1;
    const float along = has_norm ? factor * with_dout * factor * factor / kShape.hidden : 0;
    record(C.factors_at(), factor);
    record(C.factors_at() + 1, along);
#pragma unroll
    for (int s = 0; s < kN; ++s) {
      dpre[s] = ptx::fma(factor, totals.at(kStaged.product_of(s, kN)), -along * with_u[s]);
      if (kShape.pre_form != PreForm::shifted) continue;
      if (exists_ && p_.dpre.data != nullptr)
        ptx::store(reinterpret_cast<float*>(p_.dpre.at(token_)) + s, dpre[s]);
      dpre[s] = given(p_.forward.pre_out, s);
    }
  }

  // `affine` has this block's partial gradients of base and scale.
  LATHE_INLINE void undo_projection(const Totals<kStaged>& totals, const float (&dpre)[kN],
                                    float* affine, bool is_first) const {
    const Params& p = p_.forward;
    float logits[16 * C.depth()] = {};  // their gradients
#pragma unroll
    for (int s = 0; s < kN; ++s) {
      logits[s] = dpre[s] * sigmoid_slope(totals.logit(s));
      if constexpr (kShape.has_gates())
        logits[kN + s] = given(p.post_out, s) * p.post_mult * sigmoid_slope(totals.logit(kN + s));
    }
    if constexpr (kShape.has_gates() && kShape.has_comb()) {
      float comb[kN * kN];
#pragma unroll
      for (int i = 0; i < kN * kN; ++i) comb[i] = given(p.comb_out, stored_place<kShape>(i));
      SinkhornBackward<C>::run(
          comb, [&](int row) { return totals.logit(row); }, p);
#pragma unroll
      for (int i = 0; i < kN * kN; ++i) logits[2 * kN + i] = comb[i];
    }

    const auto add = [&](int index, float value) {
      const float sum = sum_over_lanes<kWarpSize>(exists_ ? value : 0);
      if (ptx::thread_index() == 0)
        ptx::store(affine + index, is_first ? sum : sum + ptx::load(affine + index));
    };
    float scales[3] = {};
#pragma unroll
    for (int row = 0; row < C.rows(); ++row) {
      add(row, logits[row]);
      scales[smaller(row / kN, 2)] =
          ptx::fma(logits[row], totals.z(row), scales[smaller(row / kN, 2)]);
      logits[row] *= totals.scale(row) * totals.rho();
    }
    float with_z = 0;
#pragma unroll
    for (int i = 0; i < kShape.scales(); ++i) {
      add(C.rows() + i, scales[i]);
      with_z = ptx::fma(scales[i], totals.scale(i * kN), with_z);
    }
    constexpr float kShare = 1.0F / (kN * kShape.hidden);
    const float root = totals.squares() > 0 ? ptx::rsqrt(totals.squares() * kShare) : 0;
    record(C.factors_at() + 2,
           with_z * kShare * totals.rho() * (kShape.eps_outside != 0 ? root : totals.rho()));
    Packed<DType::bf16, 16 * C.depth()>::round(logits).store(own_record() + 4 * C.record_floats(),
                                                             exists_);
  }

  LATHE_INLINE void clear_record() const {
    Packed<DType::f32, C.record_floats()>().store(own_record(), exists_);
  }

 private:
  LATHE_INLINE char* own_record() const { return p_.records + u64{token_} * C.record_bytes(); }
  LATHE_INLINE void record(int index, float value) const {
    if (exists_) ptx::store(reinterpret_cast<float*>(own_record()) + index, value);
  }
  LATHE_INLINE float given(const Tokens& gates, int index) const {
    return gates.data == nullptr
               ? 0
               : ptx::load(reinterpret_cast<const float*>(gates.at(token_)) + index);
  }

  const BackwardParams& p_;
  u32 token_;
  bool exists_;
};

template <BackwardConfig C>
LATHE_INLINE void backward_gates(const BackwardParams& p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const u32 start = ptx::block_index() * kWarpSize;
#pragma unroll 1
  for (u32 first = start; first < p.forward.tokens; first += ptx::block_count() * kWarpSize) {
    const GatesBackward<C> gates(p, first);
    const bool works = ptx::thread_index() < kWarpSize;
    if (works) gates.clear_record();
    if (works && C.shape.mixes()) gates.record_mixing();
    if constexpr (C.collapses()) {
      const Totals<C.staged()> totals(p.forward, first, p.forward.tokens);
      float dpre[C.shape.streams];
      if (works) gates.undo_collapse(totals, dpre);
      if constexpr (C.shape.projects()) {
        if (works)
          gates.undo_projection(
              totals, dpre, p.partial_affine + ptx::block_index() * (C.rows() + 3), first == start);
      }
      ptx::sync_block();
    }
  }
}

}  // namespace lathe::mhc
