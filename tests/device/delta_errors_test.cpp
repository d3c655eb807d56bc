// Bad arguments, bad indices on the device, and offsets past 32 bits.
#include <functional>

#include "tests/device/delta_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;

namespace {

const Sequencing kPooled{{70, 3}, Axes::packed, States::pool, 0, 4, {{2}, {0}}};

template <class Args, class Op>
auto refuser(const Args& good, Op op) {
  return [=](const char* message, const std::function<void(Args&)>& spoil) {
    Args args = good;
    spoil(args);
    CHECK(op(shared_context(), &args, nullptr) == LATHE_ERROR_INVALID_ARGUMENT);
    CHECK_CONTAINS(lathe_last_error(), message);
  };
}

void check_unwritten(Array& out, SequenceData& sequences) {
  out.download();
  sequences.destination.download();
  CHECK((out.unchanged() && sequences.destination.unchanged()));
}

}  // namespace

TEST_CASE("delta: bad arguments are named, and nothing is written", "[delta]") {
  RuleRun run({.sequencing = kPooled, .prefill = GENERATE(false, true)});
  const lathe_gated_delta_args good = run.args();
  // A call that is remembered must not let the others through.
  run.upload();
  run.launch();
  run.upload();
  const auto refuses =
      refuser(good, run.given.prefill ? lathe_gated_delta_prefill : lathe_gated_delta_decode);
  refuses("the heads do not divide", [](auto& a) { a.v.shape[1] = 3; });
  refuses("q must have the dtype fp16, bf16 or fp32, got fp64",
          [](auto& a) { a.q.dtype = LATHE_FP64; });
  refuses("k must have the dtype bf16", [](auto& a) { a.k.dtype = LATHE_FP16; });
  refuses("k must have the shape [73, 2, 32]", [](auto& a) { a.k.shape[2] = 16; });
  refuses("q must have 1 to 512 elements", [](auto& a) { a.q.shape[2] = 513; });
  refuses("q must have the axes", [](auto& a) { a.q.rank = 2; });
  refuses("v must have the stride 1", [](auto& a) { a.v.strides[2] = 2; });
  refuses("out is required", [](auto& a) { a.out = {}; });
  refuses("out overlaps v", [](auto& a) { a.out = a.v; });
  refuses("g must have the shape [73, 4]", [](auto& a) { a.g.shape[1] = 2; });
  refuses("pool must have the shape [4, 4, 48, 32]",
          [](auto& a) { std::swap(a.pool.shape[2], a.pool.shape[3]); });
  refuses("pool is an output, but its strides", [](auto& a) { a.pool.strides[0] = 64; });
  refuses("pool needs indices", [](auto& a) { a.indices = {}; });
  refuses("indices needs pool", [](auto& a) { a.pool = {}; });
  refuses("indices must have the dtype int32 or int64, got fp32",
          [](auto& a) { a.indices.dtype = LATHE_FP32; });
  refuses("indices must have a row for each of the 2", [](auto& a) { a.indices.shape[0] = 1; });
  refuses("has_initial_state must have the dtype bool",
          [](auto& a) { a.has_initial_state = a.indices; });
  refuses("accepted needs indices with the axes", [](auto& a) { a.accepted = a.indices; });
  refuses("first_valid_slot", [](auto& a) { a.first_valid_slot = -1; });
  refuses("raw gates need g and A_log", [](auto& a) { a.gate_form = LATHE_GATES_RAW; });
  refuses("need the gate_form raw", [](auto& a) { a.double_beta = 1; });
  refuses("gate_form must be", [](auto& a) { a.gate_form = 4; });
  refuses("head_map must be", [](auto& a) { a.head_map = 2; });
  refuses("scale must be finite", [](auto& a) { a.scale = 1e300; });
  refuses("checkpoint_interval must be a multiple of 64, got 100",
          [](auto& a) { a.checkpoint_interval = 100; });
  refuses("needs checkpoint_cu_starts", [](auto& a) { a.checkpoint_interval = 64; });
  refuses("checkpoint_offsets needs checkpoint_indices",
          [](auto& a) { a.checkpoint_offsets = a.indices; });
  refuses("checkpoint_indices must have a row for each of the 2 sequences", [](auto& a) {
    a.checkpoint_offsets = a.indices;
    a.checkpoint_indices = a.cu_seqlens;
  });
  refuses("draft_pool", [](auto& a) { a.draft_pool = a.pool; });
  refuses("config has 'rounds=2'", [](auto& a) { a.config = "rounds=2"; });
  if (run.given.prefill)
    refuses("drafts belong to gated_delta_decode", [](auto& a) { a.indices.rank = 2; });
  check_unwritten(run.out, run.sequences);
}

TEST_CASE("delta: a bad workspace is named, and nothing is written", "[delta]") {
  // A few short sequences would need none.
  RuleRun run(prefill(kSmall, {std::vector(100, 2)}));
  const lathe_gated_delta_args good = run.args();
  run.upload();
  run.launch();
  run.upload();
  const auto refuses = refuser(good, lathe_gated_delta_prefill);
  refuses("workspace must have", [](auto& a) { a.workspace_bytes = 16; });
  refuses("workspace overlaps out", [](auto& a) { a.workspace = a.out.data; });
  check_unwritten(run.out, run.sequences);
}

TEST_CASE("conv: bad arguments are named, and nothing is written", "[delta]") {
  ConvRun run({.sequencing = kPooled});
  run.upload();
  const auto refuses = refuser(run.args(), lathe_causal_conv1d);
  refuses("weight must have a width of 2 to 8", [](auto& a) { a.weight.shape[1] = 9; });
  refuses("weight must have the shape [72, 4]", [](auto& a) { a.weight.shape[0] = 64; });
  refuses("bias must have the shape [72]", [](auto& a) { a.bias.shape[0] = 64; });
  refuses("out must have the dtype bf16", [](auto& a) { a.out.dtype = LATHE_FP16; });
  refuses("each sequence has one token", [](auto& a) { a.x = a.out; });
  refuses("pool must have the shape [4, 72, 3]", [](auto& a) { a.pool.shape[2] = 4; });
  refuses("give either pool", [](auto& a) {
    a.initial_state = a.pool;
    a.initial_state.shape[0] = 2;
  });
  refuses("cu_seqlens must have one element more", [](auto& a) { a.cu_seqlens.shape[0] = 0; });
  check_unwritten(run.out, run.sequences);
}

TEST_CASE("delta: lengths and counts that make no sense stay in bounds", "[delta]") {
  const Values starts = GENERATE(Values{900, 20, 1100, 10}, Values{-5, 0x1p40, -0x1p40, 1101},
                                 Values{0, 1100, 0, 1100});
  const Sequencing layout{
      {1000, 50, 50}, Axes::packed, States::pool, 0, 4, {{2}, {0}, {1}}, {}, {}, {}, 0, DType::i64};
  const Indices wild(DType::i64, starts);
  // The emulator refuses a stray access, and downloading checks the guard bytes.
  for (const std::string config : {"", "prepared=0,split=4", "prepared=1,split=1"}) {
    const bool prefill = !config.empty();
    RuleRun run({.shape = {1, 1, 1, 16, 8, DType::bf16, DType::f32},
                 .sequencing = layout,
                 .prefill = prefill,
                 .checkpoint_interval = 64,
                 .checkpoint_starts = {0, 1, 2, 3},
                 .config = config});
    run.upload();
    lathe_gated_delta_args args = run.args();
    args.cu_seqlens = args.checkpoint_cu_starts = wild.view();
    require_ok((prefill ? lathe_gated_delta_prefill : lathe_gated_delta_decode)(shared_context(),
                                                                                &args, nullptr));
    for (Array* written : {&run.out, &run.checkpoints, &run.sequences.destination})
      written->download();
    CHECK(!run.out.unchanged());
  }
  ConvRun run({.sequencing = layout});
  lathe_causal_conv1d_args args = run.args();
  args.cu_seqlens = wild.view();
  for (const bool drafts : {false, true}) {
    if (drafts) args.accepted = lathe_columns(wild.view(), 1, 3);
    run.upload();
    require_ok(lathe_causal_conv1d(shared_context(), &args, nullptr));
    run.out.download();
    run.sequences.destination.download();
    CHECK(!run.out.unchanged());
  }
}

TEST_CASE("delta: no sequences launch nothing", "[delta]") {
  RuleRun run({.sequencing = kPooled});
  run.upload();
  lathe_gated_delta_args args = run.args();
  args.cu_seqlens.shape[0] = 1;
  args.indices.shape[0] = 0;
  require_ok(lathe_gated_delta_decode(shared_context(), &args, nullptr));
  require_ok(lathe_gated_delta_prefill(shared_context(), &args, nullptr));
  check_unwritten(run.out, run.sequences);
}

TEST_CASE("delta: after prepare, no batch loads anything", "[delta]") {
  const Context context;
  const delta::RuleShape shape{1, 1, 4, 16, 72, DType::bf16, DType::f32};
  const Sequencing many{std::vector(140, 1)};
  RuleRun largest({.shape = shape, .sequencing = many});
  const lathe_gated_delta_args rule = largest.args();
  const lathe_causal_conv1d_args conv = ConvRun({.sequencing = many}).args();
  require_ok(lathe_gated_delta_decode_prepare(context, &rule, 0, nullptr));
  require_ok(lathe_gated_delta_prefill_prepare(context, &rule, 1100, nullptr));
  require_ok(lathe_causal_conv1d_prepare(context, &conv, 0, nullptr));
  const lathe_counters prepared = context.counters();
  for (const Sequencing& layout : {Sequencing{{1}}, Sequencing{{300, 20}}, many}) {
    RuleRun run({.shape = shape, .sequencing = layout, .prefill = true});
    run.upload();
    const lathe_gated_delta_args args = run.args();
    require_ok(lathe_gated_delta_decode(context, &args, nullptr));
    require_ok(lathe_gated_delta_prefill(context, &args, nullptr));
    run.check();
    ConvRun convolution({.sequencing = layout});
    convolution.upload();
    const lathe_causal_conv1d_args call = convolution.args();
    require_ok(lathe_causal_conv1d(context, &call, nullptr));
    convolution.check();
  }
  CHECK(context.counters().disk_hits + context.counters().compiles ==
        prepared.disk_hits + prepared.compiles);
}

TEST_CASE("large: a slot past 2^31 and 2^32 elements", "[large]") {
  if (skip_without_gpu("large: slots")) return;
  const bool prefill = GENERATE(false, true);
  const std::int64_t slot = GENERATE(4100, 8200);
  const std::int64_t bytes = std::int64_t{32} * 128 * 128 * 2;
  const tools::DeviceMemory pool((slot + 1) * bytes);
  RuleRun run({.shape = {16, 16, 32, 128, 128, DType::bf16, DType::bf16},
               .sequencing = {{5}, Axes::packed, States::pool, 0, 1, {{0}}},
               .prefill = prefill});
  run.upload();
  lathe_gated_delta_args args = run.args();
  const auto small = reinterpret_cast<CUdeviceptr>(args.pool.data);
  const auto far = reinterpret_cast<CUdeviceptr>(pool.data() + slot * bytes);
  const Indices index(DType::i32, Values{static_cast<double>(slot)});
  args.indices = index.view();
  args.pool.data = pool.data();
  args.pool.shape[0] = slot + 1;
  args.pool.strides[0] = bytes / 2;
  jit::check(jit::driver().copy_on_device(far, small, bytes), "copy");
  require_ok((prefill ? lathe_gated_delta_prefill : lathe_gated_delta_decode)(shared_context(),
                                                                              &args, nullptr));
  jit::check(jit::driver().copy_on_device(small, far, bytes), "copy");
  run.check();
}
