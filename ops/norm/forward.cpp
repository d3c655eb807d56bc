#include "ops/norm/forward.h"

#include "ops/core/quantised.h"
#include "ops/norm/rows.h"

namespace lathe::norm {
namespace {

using namespace fields;
using namespace ops::arguments;

constexpr std::array kNames{"rms_norm", "layer_norm"};
constexpr std::array kRoundings{"once", "twice"};
// At the places of their lathe_dtype.
constexpr auto kOutDTypes = [] {
  std::array<const char*, LATHE_FP64 + 1> names{};
  for (std::size_t code = 0; code < names.size(); ++code) names[code] = kDTypes[code].long_name;
  return names;
}();
constexpr int kLikeX = 1;
// One block holds all rows under a token's scale.
constexpr int kMaxJoinedRows = 256;
constexpr int kMaxJoinedElements = 1 << 14;

static_assert(static_cast<int>(Gate::silu) == LATHE_GATE_SILU &&
              static_cast<int>(Gate::sigmoid) == LATHE_GATE_SIGMOID &&
              static_cast<int>(Gate::silu_before) == LATHE_GATE_SILU_BEFORE);

// clang-format off
constexpr auto kArguments = LATHE_ARGUMENTS(lathe_norm_args,
    input(LATHE_MEMBER(x), kReals).required().in_place(kLikeX),
    output(LATHE_MEMBER(out), kReals).in_place(kLikeX),
    input(LATHE_MEMBER(weight), kReals),
    input(LATHE_MEMBER(bias), kReals),
    input(LATHE_MEMBER(residual), kReals).in_place(kLikeX),
    output(LATHE_MEMBER(residual_out), kReals).in_place(kLikeX),
    input(LATHE_MEMBER(gate), kReals).in_place(kLikeX),
    output(LATHE_MEMBER(rstd), kReals),
    output(LATHE_MEMBER(mean), kReals),
    output(LATHE_MEMBER(variance), kReals),
    number(LATHE_MEMBER(eps)),
    number(LATHE_MEMBER(axes)).zero_for_default(),
    flag(LATHE_MEMBER(weight_offset)),
    choice(LATHE_MEMBER(gate_mode), kGates),
    choice(LATHE_MEMBER(rounding), kRoundings),
    flag(LATHE_MEMBER(batch_invariant)),
    reserved(LATHE_MEMBER(reserved)),
    config(LATHE_MEMBER(config)),
    choice(LATHE_MEMBER(out_dtype), kOutDTypes),
    LATHE_QUANT_ARGUMENTS(Variants()),
    number(LATHE_MEMBER(quant_axes)).zero_for_default());
// clang-format on

constexpr Field parameter(Member member, const char* help) {
  return key(member, help).of(kReals).or_none().same_as("dtype");
}

// clang-format off
constexpr auto kOptionFields = LATHE_FIELDS(ForwardOptions,
    variant(LATHE_MEMBER(centred), kNames),
    parameter(LATHE_MEMBER(weight), "dtype of the weight"),
    parameter(LATHE_MEMBER(bias), "dtype of the bias").by_default(DType::none).only(Kind::rms),
    parameter(LATHE_MEMBER(bias), "dtype of the bias").only(Kind::layer),
    key(LATHE_MEMBER(weight_offset), "scale by 1 + weight").flag().same_speed(),
    key(LATHE_MEMBER(residual), "fused residual add").flag(),
    key(LATHE_MEMBER(gate), "the gate's activation").choice(kGates, "norm::Gate")
        .also_named("gate_mode"),
    key(LATHE_MEMBER(round_twice), "twice rounds before the weight too").named("rounding")
        .choice(kRoundings).same_speed(),
    key(LATHE_MEMBER(sum), "dtype of the residual").named("residual_dtype").of(kReals)
        .same_as("dtype"),
    key(LATHE_MEMBER(out), "dtype of the output").named("out_dtype").of(kReals).same_as("dtype"),
    nested(LATHE_MEMBER(quant), ops::kQuantFields),
    key(LATHE_MEMBER(joined), "heads under a token's one scale").named("quant_heads")
        .between(0, kMaxJoinedRows).by_default(0));

constexpr auto kProblemFields = LATHE_FIELDS(ForwardProblem,
    nested(LATHE_MEMBER(rows), kRowFields),
    nested(LATHE_MEMBER(options), kOptionFields));

constexpr auto kConfigFields = LATHE_FIELDS(ForwardConfig,
    nested(LATHE_MEMBER(layout), kLayoutFields),
    nested(LATHE_MEMBER(options), kOptionFields),
    knob(LATHE_MEMBER(early)));
// clang-format on

void check_options(Kind kind, const lathe_norm_args& args) {
  using ops::is_present;
  check_eps(args.eps);
  check_gate_mode(args.gate, args.gate_mode);
  if (is_present(args.residual_out) && !is_present(args.residual))
    reject("residual_out needs residual");
  if (kind == Kind::rms && (is_present(args.mean) || is_present(args.variance)))
    reject("mean and variance belong to LayerNorm; RMSNorm saves rstd");
}

DType sum_dtype(const ops::Tensors& call, const lathe_norm_args& args) {
  return call[ops::is_present(args.residual) ? args.residual : args.x].dtype();
}

ops::Quantised quantised_of(const ops::Tensors& call, const lathe_norm_args& args) {
  const ops::Tensor x = call[args.x];
  const int normalised = x.rank() - count_row_axes(x, args.axes);
  const bool joins_heads = args.quant_axes == normalised + 1 && normalised < x.rank();
  if (args.quant_axes != 0 && args.quant == LATHE_QUANT_NONE) reject("quant_axes needs quant");
  if (args.quant_axes != 0 && args.quant_axes != normalised && !joins_heads) {
    reject("quant_axes must count the normalised axes of x, or also its heads, got ",
           args.quant_axes);
  }
  const int columns = normalised + (joins_heads ? 1 : 0);
  return {call, args, {x, x.rank() - columns, columns}};
}

// How many of the norm's rows make one row of codes.
std::int64_t token_rows(const lathe_norm_args& args) {
  const bool joins_heads = args.quant_axes > larger(args.axes, 1);
  return joins_heads ? args.x.shape[args.x.rank - args.quant_axes] : 1;
}

void settle_quant(ForwardProblem& problem) {
  ForwardOptions& options = problem.options;
  RowLayout& bare = problem.rows.bare;
  ops::settle(options.quant, bare.hidden);
  if (!options.quant.is_per_token() || options.joined == 1) options.joined = 0;
  if (!options.quant.is_on()) return;
  if (!kHalves.holds(bare.dtype) || options.out != bare.dtype)
    reject("with quant, x and out must both be in fp16 or both in bf16");
  if (options.joined > kMaxJoinedRows ||
      std::int64_t{options.joined} * bare.hidden > kMaxJoinedElements) {
    reject("a token's one scale may span up to ", kMaxJoinedRows, " heads and ", kMaxJoinedElements,
           " elements, got ", options.joined, " heads of ", bare.hidden);
  }
  // Peeling would part a group from its lanes.
  if (bare.cut == Cut::peeled) bare.cut = Cut::fixed;
}

}  // namespace

const ops::Tables Forward::kTables{kArguments, kProblemFields, kConfigFields};

const jit::KernelTemplate Forward::kKernel{.header = "norm/forward.cuh",
                                           .function = "norm::forward",
                                           .config_type = "norm::ForwardConfig",
                                           .fields = kConfigFields,
                                           .params_type = "norm::ForwardParams",
                                           .params_bytes = sizeof(ForwardParams),
                                           .spread = true};

ForwardProblem Forward::check(ops::Call& call, const Args& args, Params& params) {
  Rows rows(call, call[args.x], args.axes,
            {call[args.out], call[args.residual], call[args.residual_out], call[args.gate]},
            {call[args.weight], call[args.bias]});
  check_options(static_cast<Kind>(call.variant()), args);
  const DType sum = sum_dtype(call, args);
  if (ops::is_present(args.residual_out))
    ops::require_dtype(call[args.residual_out], sum, "that of residual");
  const ops::Quantised quantised = quantised_of(call, args);
  quantised.take(call, params.quant);
  if (args.quant == LATHE_QUANT_NONE) ops::require(call[args.out]);
  const std::int64_t heads = token_rows(args);
  const DType out = call[ops::is_present(args.out) ? args.out : args.x].dtype();
  if (args.out_dtype != 0)
    ops::require_dtype(call[args.out], static_cast<DType>(args.out_dtype), "out_dtype");

  rows.take_like_x(params.x, call[args.x]);
  rows.take_in_any_dtype(params.y, call[args.out]);
  rows.take_in_any_dtype(params.residual, call[args.residual]);
  rows.take_in_any_dtype(params.residual_out, call[args.residual_out]);
  rows.take_like_x(params.gate, call[args.gate]);
  rows.take_parameter(params.weight, call[args.weight]);
  rows.take_parameter(params.bias, call[args.bias]);
  const auto take_statistic = [&](void*& slot, const ops::Tensor& tensor) {
    rows.check_statistic(tensor);
    call.point(slot, tensor);
  };
  take_statistic(params.rstd, call[args.rstd]);
  take_statistic(params.mean, call[args.mean]);
  take_statistic(params.variance, call[args.variance]);

  const ForwardProblem problem{rows.problem(args.batch_invariant != 0),
                               {.centred = call.variant(),
                                .weight = call[args.weight].dtype(),
                                .bias = call[args.bias].dtype(),
                                .weight_offset = args.weight_offset != 0,
                                .residual = ops::is_present(args.residual),
                                .gate = static_cast<Gate>(args.gate_mode),
                                .round_twice = args.rounding == LATHE_ROUND_TWICE,
                                .sum = sum,
                                .out = out,
                                .quant = quantised.config(),
                                .joined = static_cast<int>(smaller(heads, kMaxHidden))}};
  params.token_rows = static_cast<u32>(heads);
  params.eps = args.eps;
  params.axes = rows.axes();
  params.rows = static_cast<u32>(problem.rows.count);
  call.skip_if(problem.rows.count == 0);
  return problem;
}

ops::Output Forward::shape_output(const ops::Tensors& call, const Args& args,
                                  const lathe_tensor& output) {
  const ops::Tensor x = call[args.x];
  if (&output == &args.codes || &output == &args.scales)
    return quantised_of(call, args).shape_of(output);
  ops::Output rows = ops::Output::like(x).keeping_layout();
  if (&output == &args.residual_out) return rows.of(sum_dtype(call, args));
  if (&output == &args.out)
    return args.out_dtype == 0 ? rows : rows.of(static_cast<DType>(args.out_dtype));
  return ops::Output(x, count_row_axes(x, args.axes)).of(accumulator_of(x.dtype()));
}

void Forward::settle(Problem& problem) {
  problem.rows.settle();
  if (problem.options.weight_offset != 0 && problem.options.weight == DType::none)
    reject("weight_offset needs a weight");
  const ForwardOptions& options = problem.options;
  const DType dtype = problem.rows.bare.dtype;
  if (options.sum != dtype && options.residual == 0) reject("residual_dtype needs residual");
  if (options.sum != dtype && (options.sum != DType::f32 || !kHalves.holds(dtype))) {
    reject("residual must have the dtype ", name_of(dtype), " (that of x)",
           kHalves.holds(dtype) ? " or fp32" : "", ", got ", name_of(options.sum));
  }
  if ((options.out == DType::f64) != (dtype == DType::f64)) {
    reject("out must be in fp64 if x is, and only then, got ", name_of(options.out), " beside ",
           name_of(dtype));
  }
  settle_quant(problem);
}

}  // namespace lathe::norm
