#include <cmath>
#include <functional>
#include <numeric>

#include "tests/device/mhc_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

using namespace lathe;
using namespace lathe::test;

namespace {

// One launch and two.
std::vector<std::string> main_paths() {
  const bool clusters = current_device().architecture->max_cluster > 1;
  return {clusters ? "single=1,fma=0,splits=2" : "single=1,fma=0,splits=1",
          "single=0,fma=1,splits=3"};
}

void check_each_regime(int hidden) {
  for (const mhc::Kind kind :
       {mhc::Kind::fused, mhc::Kind::pre, mhc::Kind::head, mhc::Kind::post}) {
    for (const int tokens : {1, 2, 3, 4, 5, 17, 32, 33, 64, 65, 128, 129, 256, 257, 1024, 1025}) {
      if ((emulated() && tokens > 257) ||
          (kind != mhc::Kind::fused && (tokens % 128 != 1 || tokens > 257)))
        continue;
      MhcRun({.shape = {kind, hidden, 4, DType::bf16}, .tokens = tokens}).run_and_check();
    }
  }
}

}  // namespace

TEST_CASE("mhc: each op, stream count and dtype, on each path", "[mhc]") {
  const mhc::Kind kind =
      GENERATE(mhc::Kind::pre, mhc::Kind::post, mhc::Kind::fused, mhc::Kind::head);
  for (const int streams : {2, 4}) {
    const bool half = (streams == 2) == (kind != mhc::Kind::head);
    for (const bool norm : {false, true}) {
      MhcRun run({.shape = {kind, 72, streams, half ? DType::f16 : DType::bf16},
                  .norm = norm,
                  .spacing = norm ? Spacing{8, 8, 24} : Spacing{}});
      for (const std::string& config : main_paths()) {
        run.config = config;
        run.run_and_check();
      }
    }
  }
}

TEST_CASE("mhc: every legal config, with the same R' as post", "[mhc]") {
  // Its last warp is part empty, and the configs hold one, two and three groups of fn in registers.
  constexpr int kHidden = 648;
  MhcRun alone({.shape = {mhc::Kind::post, kHidden, 4, DType::bf16}});
  alone.run_and_check();
  MhcRun run({.shape = {mhc::Kind::fused, kHidden, 4, DType::bf16}});
  std::vector<std::string> configs = run.configs();
  REQUIRE(configs.size() > 4);
  for (const std::string& config : configs) {
    run.config = config;
    run.run_and_check();
    const bool same = run.residual_out.result_bytes() == alone.residual_out.result_bytes();
    CHECK(same);
  }
}

TEST_CASE("mhc: sizes, on both sides of each regime's edge", "[mhc]") {
  // Sections, so that the wide ones can run side by side.
  for (const int hidden : {8, 504, 2048, 2056, 4096, 4104, 5120, 7168, 8192, 12296}) {
    DYNAMIC_SECTION("hidden " << hidden) {
      if (hidden <= 504 || !skip_without_gpu("mhc: hidden " + std::to_string(hidden)))
        check_each_regime(hidden);
    }
  }
}

TEST_CASE("mhc: one cache serves cards with and without room for clusters of 16", "[mhc]") {
  const jit::Device& card = current_device();
  // The first falls back to smaller clusters, and the second to two launches.
  const auto [hidden, fallback] =
      GENERATE(std::pair{2048, "_splits8_"}, std::pair{4104, "_finish"});
  const Scratch cache;
  const Json ops{{{"op", "mhc_fused"},
                  {"hidden", hidden},
                  {"dtype", "bf16"},
                  {"batch_invariant", hidden > 2048}}};
  CHECK(Context(cache.path()).warm_up(ops, {card.architecture->name})["failed"] == 0);
  const Context serving(cache.path(), LATHE_JIT_OFF);
  MhcRun run({.shape = {mhc::Kind::fused, hidden, 4, DType::bf16},
              .tokens = hidden > 2048 ? 3 : 33,
              .batch_invariant = hidden > 2048});
  run.context = serving;
  run.run_and_check();

  if (skip_without_emulator("mhc: which card takes clusters of 16")) return;
  if (card.architecture->max_cluster < 16 && report_skip("mhc: clusters of 16", "not on this card"))
    return;
  CHECK_CONTAINS(serving.log(), "_splits16_single_");
  CHECK((serving.log().find(fallback) != std::string::npos) == (card.sm_count < 16));
}

TEST_CASE("mhc: one cache serves any card with a larger card's tuning file", "[mhc]") {
  if (skip_without_emulator("mhc: a larger card's tuning file")) return;
  const Scratch folder;
  const std::string path = folder / "tuning.json";
  write_text(path, R"({"version": 1, "entries": [{"target": "sm_90",
    "problem": {"op": "mhc_fused", "hidden": 2048, "dtype": "bf16", "tokens": 3},
    "config": "single=1,fma=0,splits=16"}]})");
  const std::string used = folder / "used.json";
  lathe_context_options options{};
  options.struct_size = sizeof(options);
  options.tuning = path.c_str();
  options.record = used.c_str();
  MhcRun run({.shape = {mhc::Kind::fused, 2048, 4, DType::bf16}, .tokens = 3});
  require_ok(lathe_context_create(&options, &run.context));
  run.run_and_check();
  lathe_context_destroy(run.context);
  // The tuned entry, and the planner's too where the card has no room for that.
  CHECK(Json::parse(read_text(used))["ops"].size() == (current_device().sm_count < 16 ? 2 : 1));
}

TEST_CASE("mhc: enough tiles that Sinkhorn runs more than once in a block", "[mhc]") {
  MhcRun run(
      {.shape = {mhc::Kind::fused, 72, 4, DType::bf16}, .tokens = GENERATE(64, 65, 157, 1024)});
  for (const std::string& config : main_paths()) {
    run.config = config + ",tile=1024";
    run.run_and_check();
  }
}

TEST_CASE("mhc: more tokens than the workspace holds at once", "[mhc]") {
  MhcRun run({.shape = {mhc::Kind::fused, 4096, 4, DType::bf16}, .tokens = 241});
  run.config = "single=0,fma=0,splits=128,words=3";
  CHECK(run.args().workspace_bytes == std::size_t{238} * 128 * 144);
  run.run_and_check();
}

TEST_CASE("mhc: every option counts", "[mhc]") {
  MhcCase given{.size = GENERATE(1.0, 1e-4, 1e4)};
  given.options = {.fn = {},
                   .base = {},
                   .scale = {},
                   .weight = {},
                   .rms_eps = 0.3,
                   .pre_eps = 0.05,
                   .sinkhorn_eps = GENERATE(0.0, 0.02),
                   .norm_eps = 0.7,
                   .post_mult = 1.5,
                   .sinkhorn_iters = GENERATE(1, 3)};
  MhcRun run(given);
  for (const std::string& config : main_paths()) {
    run.config = config;
    run.run_and_check();
  }
}

TEST_CASE("mhc: weights far outside the range of fp16", "[mhc]") {
  const double size = GENERATE(1e-12, 1e12);
  MhcRun run({.shape = {mhc::Kind::fused, 72, 4, DType::f16}});
  for (int row = 0; row < 24; ++row) {
    Values weights = run.fn.given(row);
    for (double& weight : weights) weight *= size;
    run.fn.set_row(row, weights);
  }
  run.scale.set_row(0, {0.1 / size, 0.1 / size, 0.3 / size});
  run.config = main_paths()[0];
  run.run_and_check();
}

TEST_CASE("mhc: streams that cancel in one channel are normalised as their sum is", "[mhc]") {
  MhcRun run(
      {.shape = {GENERATE(mhc::Kind::pre, mhc::Kind::head), 72, 4, DType::bf16}, .tokens = 29});
  // The first two streams get the same weight, which does not depend on the token.
  Values base = run.base.given(0);
  base[1] = base[0];
  run.base.set_row(0, base);
  for (const int row : {0, 1}) run.fn.set_row(row, Values(std::size_t{4} * 72));
  // Some tiles have no such token. At the largest sizes, the Gram matrix's sum can be negative.
  for (int token = 0; token < run.given.tokens; token += token == 6 ? 11 : 1) {
    for (const int stream : {0, 1}) {
      Values values = run.residual.given(4 * token + stream);
      values[2 * token] = std::pow(10, token % 7 + 1) * (stream == 0 ? 1 : -1);
      run.residual.set_row(4 * token + stream, values);
    }
  }
  for (const std::string& config : main_paths()) {
    CAPTURE(config);
    run.config = config + ",tile=1024";
    const auto outputs = [&](bool normalised) {
      run.upload();
      lathe_mhc_args args = run.args();
      if (!normalised) args.weight = {};
      require_ok(run.launch(args));
      run.download();
      std::vector<Values> rows(run.given.tokens);
      for (int token = 0; token < run.given.tokens; ++token) rows[token] = run.out.result(token);
      return rows;
    };
    const std::vector<Values> got = outputs(true);
    const std::vector<Values> plain = outputs(false);
    for (int token = 0; token < run.given.tokens; ++token) {
      Values exact = plain[token];
      const double squares = std::inner_product(exact.begin(), exact.end(), exact.begin(), 0.0);
      const double factor = 1 / std::sqrt(squares / 72 + run.given.options.norm_eps);
      for (int i = 0; i < 72; ++i) exact[i] *= factor * run.weight.given(0)[i];
      for (int i = 0; i < 72; ++i) {
        CAPTURE(token, i);
        REQUIRE(std::abs(got[token][i] - exact[i]) <= 0x1p-7 * std::abs(exact[i]));
      }
    }
  }
}

TEST_CASE("mhc: logits far apart, and a token of zeros", "[mhc]") {
  MhcRun run({.shape = {mhc::Kind::pre, 72, 4, DType::bf16}});
  Values base = run.base.given(0);
  for (double& value : base) value *= 60;
  run.base.set_row(0, base);
  for (int stream = 0; stream < 4; ++stream) run.residual.set_row(8 + stream, Values(72));
  run.run_and_check();
}

TEST_CASE("mhc: a stream stride of 0, token axes, and work in place", "[mhc]") {
  MhcRun run({.tokens = 12});
  for (int row = 0; row < 12 * 4; ++row) run.residual.set_row(row, run.residual.given(row / 4 * 4));
  for (const std::string& config : main_paths()) {
    run.config = config;
    const std::string expected = run.run_and_check();

    lathe_mhc_args args = run.args();
    args.residual.strides[1] = 0;
    for (lathe_tensor* tensor : {&args.residual, &args.x, &args.post, &args.comb, &args.out,
                                 &args.residual_out, &args.post_out, &args.comb_out}) {
      std::copy_backward(tensor->shape, tensor->shape + 3, tensor->shape + 4);
      std::copy_backward(tensor->strides, tensor->strides + 3, tensor->strides + 4);
      ++tensor->rank;
      tensor->shape[0] = 3;
      tensor->shape[1] = 4;
      tensor->strides[0] *= 4;
    }
    run.upload();
    require_ok(run.launch(args));
    const bool same = run.download() == expected;
    CHECK(same);

    args = run.args();
    args.residual_out = args.residual;
    args.out = args.x;
    args.post_out = args.post;
    args.comb_out = args.comb;
    require_ok(run.launch(args));
    for (const auto& [input, output] : {std::pair(&run.residual, &run.residual_out),
                                        {&run.x, &run.out},
                                        {&run.post, &run.post_out},
                                        {&run.comb, &run.comb_out}}) {
      input->download();
      for (int row = 0; row < 12 * 4; ++row) REQUIRE(input->result(row) == output->result(row));
    }
  }
}

TEST_CASE("mhc: with batch_invariant, a token's bits depend on no other", "[mhc]") {
  MhcCase given{.shape = {mhc::Kind::fused, emulated() ? 72 : 4096, 4, DType::bf16},
                .tokens = 70,
                .batch_invariant = true};
  MhcRun many(given);
  many.run_and_check();
  given.tokens = 2;
  MhcRun few(given);
  for (int stream = 0; stream < 4; ++stream) {
    few.residual.set_row(stream, many.residual.given(4 * 45 + stream));
    few.comb.set_row(stream, many.comb.given(4 * 45 + stream));
  }
  few.x.set_row(0, many.x.given(45));
  few.post.set_row(0, many.post.given(45));
  few.x.set_row(1, {NAN});
  few.upload();
  require_ok(few.launch(few.args()));
  few.download();
  CHECK(few.out.result(0) == many.out.result(45));
  CHECK(few.post_out.result(0) == many.post_out.result(45));
  CHECK(few.comb_out.result(3) == many.comb_out.result(4 * 45 + 3));
  CHECK(std::isnan(few.out.result(1)[9]));
}

TEST_CASE("mhc: a graph's replays give the same bits", "[mhc]") {
  MhcRun run({});
  const Stream stream;
  for (const std::string& config : main_paths()) {
    run.config = config;
    const std::string expected = run.run_and_check();
    const lathe_mhc_args args = run.args();
    CUgraphExec graph = stream.capture([&] { require_ok(run.launch(args, stream)); });
    for (int replay = 0; replay < 2; ++replay) {
      run.upload();
      jit::check(jit::driver().launch_graph(graph, stream), "replay");
      stream.synchronize();
      const bool same = run.download() == expected;
      CHECK(same);
    }
  }
}

TEST_CASE("mhc: bad arguments are named, and nothing is written", "[mhc]") {
  MhcRun run({});
  run.config = main_paths()[1];
  const lathe_mhc_args good = run.args();
  run.upload();
  require_ok(run.launch(good));
  run.upload();
  const auto refuses = [&](const char* message, const std::function<void(lathe_mhc_args&)>& spoil) {
    lathe_mhc_args args = good;
    spoil(args);
    CHECK(run.launch(args) == LATHE_ERROR_INVALID_ARGUMENT);
    CHECK_CONTAINS(lathe_last_error(), message);
  };
  refuses("residual is required", [](auto& a) { a.residual = {}; });
  refuses("residual must have the axes", [](auto& a) { a.residual.rank = 1; });
  refuses("or fp32, got fp64", [](auto& a) { a.residual.dtype = LATHE_FP64; });
  refuses("a multiple of 8 from 8 to 65536, got 70", [](auto& a) { a.residual.shape[2] = 70; });
  refuses("2 to 8 streams, got 1", [](auto& a) { a.residual.shape[1] = 1; });
  refuses("x must have the dtype bf16", [](auto& a) { a.x.dtype = LATHE_FP16; });
  refuses("x must have the shape [11, 72]", [](auto& a) { a.x.shape[0] = 10; });
  refuses("x must have strides that are multiples of 16", [](auto& a) { a.x.strides[0] = 68; });
  refuses("x must be aligned to 16", [](auto& a) { a.x.data = static_cast<char*>(a.x.data) + 2; });
  refuses("comb must have the stride 1", [](auto& a) { a.comb.strides[2] = 4; });
  refuses("base must have the dtype fp32", [](auto& a) { a.base.dtype = LATHE_BF16; });
  refuses("fn must have the shape [24, 288]", [](auto& a) { a.fn.shape[0] = 4; });
  refuses("scale must have the shape [3]", [](auto& a) { a.scale.shape[0] = 1; });
  refuses("comb_out is required", [](auto& a) { a.comb_out = {}; });
  refuses("out overlaps residual", [](auto& a) { a.out.data = a.residual.data; });
  refuses("residual_out overlaps residual", [](auto& a) {
    a.residual_out = a.residual;
    a.residual.strides[1] = 0;
  });
  refuses("residual_out is an output", [](auto& a) { a.residual_out.strides[1] = 0; });
  refuses("workspace overlaps", [](auto& a) { a.workspace = a.fn.data; });
  refuses("workspace must have 4752 bytes", [](auto& a) { a.workspace_bytes -= 1; });
  refuses("got a null pointer", [](auto& a) { a.workspace = nullptr; });
  refuses("rms_eps must be a finite number", [](auto& a) { a.rms_eps = NAN; });
  refuses("sinkhorn_iters must be from 0 to 1000", [](auto& a) { a.sinkhorn_iters = -1; });
  refuses("splits must give each", [](auto& a) { a.config = "splits=4"; });
  refuses("splits must give each", [](auto& a) { a.config = "splits=0"; });
  CHECK(lathe_mhc_pre(shared_context(), &good, nullptr) == LATHE_ERROR_INVALID_ARGUMENT);
  CHECK_CONTAINS(lathe_last_error(), "x must be absent");

  lathe_mhc_args none = good;
  for (lathe_tensor* tensor : {&none.residual, &none.x, &none.post, &none.comb, &none.out,
                               &none.residual_out, &none.post_out, &none.comb_out}) {
    tensor->shape[0] = 0;
  }
  require_ok(run.launch(none));
  run.download();
  CHECK((run.residual_out.unchanged() && run.out.unchanged() && run.post_out.unchanged() &&
         run.comb_out.unchanged()));
}

TEST_CASE("mhc: after prepare, no token count loads a kernel", "[mhc]") {
  const Context context;
  const mhc::Shape shape{mhc::Kind::fused, 264, 4, DType::bf16};
  MhcRun model({.shape = shape});
  const lathe_mhc_args described = model.args();
  require_ok(lathe_mhc_fused_prepare(context, &described, 300, nullptr));
  const lathe_counters prepared = context.counters();
  for (const int tokens : {1, 3, 130, 300}) {
    MhcRun run({.shape = shape, .tokens = tokens});
    run.upload();
    const lathe_mhc_args args = run.args();
    require_ok(lathe_mhc_fused(context, &args, nullptr));
    run.download();
    run.check();
  }
  CHECK(context.counters().disk_hits + context.counters().compiles ==
        prepared.disk_hits + prepared.compiles);
}
