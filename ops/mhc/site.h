// What mHC's ops and their backward passes share: the model's shape, and the checks of its inputs.
#pragma once

#include "mhc/mhc.h"
#include "ops/core/call.h"
#include "ops/core/quantised.h"

namespace lathe::mhc {

inline constexpr int kMaxHidden = 1 << 16;
inline constexpr std::int64_t kMaxTokens = 1 << 25;
inline constexpr std::array kNames{"mhc_pre", "mhc_post", "mhc_fused", "mhc_head"};
inline constexpr Variants kMixing(Kind::post, Kind::fused);
inline constexpr Variants kProjecting(Kind::pre, Kind::fused, Kind::head);
inline constexpr Variants kGating(Kind::pre, Kind::fused);
inline constexpr Variants kCombing(Kind::pre, Kind::post, Kind::fused);
inline constexpr std::array kPreForms{"own", "shifted", "mean"};
inline constexpr std::array kCombForms{"sinkhorn", "transposed", "none"};
inline constexpr int kMaxStreams = 8;

// clang-format off
inline constexpr auto kNoQuantFields = [] {
  auto list = ops::kQuantFields;
  for (Field& field : list) field.role = Field::Role::derived;
  return list;
}();

template <const auto& kOps, const auto& kQuant>
inline constexpr auto kShapeFieldsOf = LATHE_FIELDS(Shape,
    fields::variant(LATHE_MEMBER(kind), kOps, "mhc::Kind"),
    fields::key(LATHE_MEMBER(hidden), "elements in a row, a multiple of 8").up_to(kMaxHidden),
    fields::key(LATHE_MEMBER(streams), "residual streams").between(2, kMaxStreams).by_default(4),
    fields::key(LATHE_MEMBER(dtype), "dtype of the inputs").of(kFloats),
    fields::key(LATHE_MEMBER(fn), "dtype of fn, for the ops that take it").named("fn_dtype").of(kFloats).by_default(DType::f32),
    fields::nested(LATHE_MEMBER(quant), kQuant),
    fields::key(LATHE_MEMBER(pre_form), "the gates that sum the streams").choice(kPreForms, "mhc::PreForm"),
    fields::key(LATHE_MEMBER(comb_form), "how the streams mix").choice(kCombForms, "mhc::CombForm"),
    fields::key(LATHE_MEMBER(eps_outside), "rms_eps is added after the root").flag());
// clang-format on

inline constexpr auto kShapeFields = kShapeFieldsOf<kNames, ops::kQuantFields>;

constexpr jit::KernelTemplate forward_template(const char* stage, const char* header,
                                               const char* function, const char* config_type,
                                               std::span<const Field> list) {
  return {.stage = stage,
          .header = header,
          .function = function,
          .config_type = config_type,
          .fields = list,
          .params_type = "mhc::Params",
          .params_bytes = sizeof(Params)};
}

// One manifest entry may name all four ops, so each drops the keys that do not change its kernel.
void settle_shape(Shape& shape);

// How many tokens a workspace is to hold at once: up to 5% of the residual's bytes and 4 MB.
std::int64_t tokens_in_workspace(const Shape& shape, std::int64_t tokens, std::int64_t token_bytes);

int count_token_axes(const ops::Tensor& residual);
bool has_column_axis(const lathe_tensor& post, std::int64_t token_axes);

// Checks each tensor against the residual. One that is absent leaves its place in the params empty.
class Checker {
 public:
  template <class Args>
  Checker(ops::Call& call, const Args& args)
      : Checker(call, call[args.residual], call[args.fn].dtype()) {
    shape.pre_form = static_cast<PreForm>(args.pre_form);
    shape.comb_form = static_cast<CombForm>(args.comb_form);
    shape.eps_outside = args.eps_outside != 0;
  }

  // The members that both passes' structs have.
  template <class Args>
  void take_site(const Args& args, Params& params) const {
    const std::int64_t columns = std::int64_t{shape.streams} * shape.hidden;
    check_forms(args.pre, args.sinkhorn_iters);
    require_just_if(args.comb, shape.mixes() && shape.has_comb(), "the comb_form none");
    for (const lathe_tensor* parameter : {&args.fn, &args.base, &args.scale})
      require_just_if(*parameter, shape.projects(), "a head whose pre_form is not own");
    take_streams(params.residual, args.residual);
    take_rows(params.x, args.x);
    take_post_gates(params.post, args.post);
    take_comb(params.comb, args.comb);
    take_streams(params.residual_out, args.residual_out);
    take_post_gates(params.pre, args.pre);
    if (!shape.projects()) require_just_if(args.projection, false, "a head that has no fn");
    take_tokens(params.projection, args.projection, {shape.rows() + 1}, 1, sizeof(float));
    call_.point(params.fn, parameter(args.fn, {shape.rows(), columns}, kWordBytes));
    call_.point(params.base, parameter(args.base, {shape.rows()}, sizeof(float)));
    call_.point(params.scale, parameter(args.scale, {shape.scales()}, sizeof(float)));
    call_.point(params.weight, parameter(args.weight, {shape.hidden}, kWordBytes));
    if (ops::is_present(args.weight))
      ops::require_dtype(call_[args.weight], shape.dtype, "that of residual");
    params.rms_eps = checked_number("rms_eps", args.rms_eps);
    params.pre_eps = checked_number("pre_eps", args.pre_eps);
    params.sinkhorn_eps = checked_number("sinkhorn_eps", args.sinkhorn_eps);
    params.norm_eps = checked_number("norm_eps", args.norm_eps);
    params.post_mult = args.post_mult == 0 ? 2 : checked_number("post_mult", args.post_mult);
    params.sinkhorn_iters = checked_iterations(args.sinkhorn_iters);
    params.tokens = static_cast<u32>(tokens);
  }

  void take_streams(Tokens& view, const lathe_tensor& member) const;
  void take_rows(Tokens& view, const lathe_tensor& member) const;
  void take_post_gates(Tokens& view, const lathe_tensor& member) const;
  void take_comb(Tokens& view, const lathe_tensor& member) const;

  // Each form has just the tensors that it uses.
  void require_just_if(const lathe_tensor& member, bool is_used, const char* form) const;

  Shape shape{};
  std::int64_t tokens = 0;

 private:
  using Sizes = std::initializer_list<std::int64_t>;

  Checker(ops::Call& call, const ops::Tensor& residual, DType fn);

  static float checked_number(const char* name, double value);
  static int checked_iterations(int count);
  void check_forms(const lathe_tensor& pre, int sinkhorn_iters) const;
  ops::Tensor parameter(const lathe_tensor& member, Sizes sizes, int alignment) const;
  // The last `dense` of a token's own axes must be contiguous.
  void take_tokens(Tokens& view, const lathe_tensor& member, Sizes own, int dense,
                   int alignment) const;

  ops::Call& call_;
  std::span<const std::int64_t> token_axes_;
};

}  // namespace lathe::mhc
