// Undoes the gates of a token in each lane of a block's first warp. The others only fetch.
#pragma once

#include "mhc/backward/collapse.cuh"
#include "mhc/backward/token.cuh"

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
    return TokenInputs<C>::at(TokenInputs<C>::kKeptSums + step % C.kKeptSteps * kN + line);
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
  static constexpr int kN = kShape.streams;
  using Inputs = TokenInputs<C>;

 public:
  // The lane's share of the block's partial gradients of base and scale.
  using AffineSums = float[ceil_div(C.rows() + 3, kWarpSize)];

  // The whole block makes it.
  LATHE_INLINE GatesBackward(const BackwardParams& p, u32 first)
      : p_(p),
        token_(smaller(first + lane_index(), p.forward.tokens - 1)),
        exists_(first + lane_index() < p.forward.tokens),
        inputs_(p, token_) {}

  LATHE_INLINE void run(AffineSums& sums) {
    if constexpr (C.collapses()) {
      float dpre[kN] = {};  // of the site's own pre, as far as no cluster is to work it out
#pragma unroll
      for (int s = 0; s < kN; ++s) record_[s] = inputs_.pre(s);
      if constexpr (C.single == 0) undo_collapse(dpre);
#pragma unroll
      for (int s = 0; s < kN && kShape.pre_form == PreForm::shifted; ++s)
        dpre[s] = Inputs::at(Inputs::kDpreOut + s);
      if constexpr (kShape.projects()) undo_projection(dpre, sums);
    }
    record_mixing();
    Packed<DType::f32, C.record_floats()>::round(record_).store(own_record(), exists_);
  }

 private:
  // A cluster takes streams that do not mix as mixed by the identity.
  LATHE_INLINE void record_mixing() {
#pragma unroll
    for (int i = 0; i < kN; ++i) record_[C.post_at() + i] = Inputs::at(Inputs::kPost + i);
#pragma unroll
    for (int i = 0; i < kN * kN; ++i) {
      const bool is_given = kShape.mixes() && kShape.has_comb();
      record_[C.comb_at() + i] = is_given ? Inputs::at(Inputs::kComb + i) : i % (kN + 1) == 0;
    }
  }

  LATHE_INLINE void undo_collapse(float (&dpre)[kN]) {
    const float* pre = record_;
    float with_u[kN] = {};
    float u_with_u = 0;
    float u_with_g = 0;
#pragma unroll
    for (int s = 0; s < kN; ++s) {
#pragma unroll
      for (int a = 0; a < kN; ++a) with_u[s] = ptx::fma(pre[a], Inputs::product(a, s), with_u[s]);
      u_with_u = ptx::fma(pre[s], with_u[s], u_with_u);
      u_with_g = ptx::fma(pre[s], Inputs::product(s, kN), u_with_g);
    }
    const NormSlope<kShape> norm(p_.forward, u_with_u, u_with_g);
    record_[C.factors_at()] = norm.factor;
    record_[C.factors_at() + 1] = norm.along;
#pragma unroll
    for (int s = 0; s < kN; ++s) {
      dpre[s] = norm.dpre(with_u[s], Inputs::product(s, kN));
      if (kShape.pre_form == PreForm::shifted && exists_ && p_.dpre.data != nullptr)
        ptx::store(reinterpret_cast<float*>(p_.dpre.at(token_)) + s, dpre[s]);
    }
  }

  LATHE_INLINE void undo_projection(const float (&dpre)[kN], AffineSums& sums) {
    const Params& p = p_.forward;
    float logits[16 * C.depth()] = {};  // their gradients
#pragma unroll
    for (int s = 0; s < kN; ++s) {
      logits[s] = dpre[s] * sigmoid_slope(inputs_.logit(s));
      if constexpr (kShape.has_gates()) {
        logits[kN + s] =
            Inputs::at(Inputs::kDpostOut + s) * p.post_mult * sigmoid_slope(inputs_.logit(kN + s));
      }
    }
    if constexpr (kShape.has_gates() && kShape.has_comb()) {
      float comb[kN * kN];
#pragma unroll
      for (int i = 0; i < kN * kN; ++i)
        comb[i] = Inputs::at(Inputs::kDcombOut + stored_place<kShape>(i));
      SinkhornBackward<C>::run(
          comb, [&](int row) { return inputs_.logit(row); }, p);
#pragma unroll
      for (int i = 0; i < kN * kN; ++i) logits[2 * kN + i] = comb[i];
    }

    const auto add = [&](u32 index, float value) {
      const float sum = sum_over_lanes<kWarpSize>(exists_ ? value : 0);
      sums[index / kWarpSize] += lane_index() == index % kWarpSize ? sum : 0;
    };
    float scales[3] = {};
#pragma unroll
    for (int row = 0; row < C.rows(); ++row) {
      add(row, logits[row]);
      scales[smaller(row / kN, 2)] =
          ptx::fma(logits[row], inputs_.z(row), scales[smaller(row / kN, 2)]);
      logits[row] *= Inputs::scale(row) * inputs_.rho();
    }
    float with_z = 0;
#pragma unroll
    for (int i = 0; i < kShape.scales(); ++i) {
      add(C.rows() + i, scales[i]);
      with_z = ptx::fma(scales[i], Inputs::scale(i * kN), with_z);
    }
    record_factors(with_z);
    Packed<DType::bf16, 16 * C.depth()>::round(logits).store(own_record() + 4 * C.record_floats(),
                                                             exists_);
  }

  // `with_z` is dz . z.
  LATHE_INLINE void record_factors(float with_z) {
    constexpr float kShare = 1.0F / (kN * kShape.hidden);
    const float rho = inputs_.rho();
    const float root = Inputs::squares() > 0 ? ptx::rsqrt(Inputs::squares() * kShare) : 0;
    const float shrinking = kShare * rho * (kShape.eps_outside != 0 ? root : rho);
    record_[C.factors_at() + 2] = with_z * shrinking;
    if constexpr (C.defers_logits()) {
      // Until then, the first two turn a logit's gradient into its share of dz and of the third.
      record_[C.factors_at()] = Inputs::scale(0) * rho;
      record_[C.factors_at() + 1] = Inputs::scale(0) * shrinking;
#pragma unroll
      for (int s = 0; s < kN; ++s) {
        record_[C.slopes_at() + s] = sigmoid_slope(inputs_.logit(s));
        record_[C.slopes_at() + kN + s] = inputs_.z(s);
      }
    }
  }

  LATHE_INLINE char* own_record() const { return p_.records + u64{token_} * C.record_bytes(); }

  const BackwardParams& p_;
  u32 token_;
  bool exists_;
  Inputs inputs_;
  float record_[C.record_floats()] = {};
};

template <BackwardConfig C>
LATHE_INLINE void backward_gates(const BackwardParams& p) {
  const bool works = ptx::thread_index() < kWarpSize;
  typename GatesBackward<C>::AffineSums sums = {};
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
#pragma unroll 1
  for (u32 first = ptx::block_index() * kWarpSize; first < p.forward.tokens;
       first += ptx::block_count() * kWarpSize) {
    GatesBackward<C> gates(p, first);
    if (works) gates.run(sums);
    ptx::sync_block();  // the inputs are read
  }
#pragma unroll
  for (u32 i = 0; i < C.rows() + 3; i += kWarpSize) {
    if (works && i + lane_index() < C.rows() + 3)
      ptx::store(p.partial_affine + ptx::block_index() * (C.rows() + 3) + i + lane_index(),
                 sums[i / kWarpSize]);
  }
}

}  // namespace lathe::mhc
