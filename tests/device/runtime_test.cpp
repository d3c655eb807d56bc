// The way from a call to a launch: the kernel table, the disk, graphs, threads and devices.
#include <deque>
#include <filesystem>
#include <future>
#include <latch>
#include <optional>

#include "base/error.h"
#include "base/parallel.h"
#include "cache/inventory.h"
#include "cache/store.h"
#include "tests/device/norm_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"
#include "tests/support/raw_kernel.h"
#include "tests/support/scratch.h"

using namespace lathe;
using namespace lathe::test;
using jit::check;
using jit::driver;

namespace {

template <class Run>
void run_and_verify(Run& run, lathe_context* context, CUstream stream = nullptr) {
  upload(run);
  require_ok(run.call(run.args(), context, stream));
  download(run);
  run.verify();
}

std::string counts(const Context& context) {
  const lathe_counters now = context.counters();
  return concat("memory ", now.memory_hits, ", disk ", now.disk_hits, ", compiles ", now.compiles,
                ", errors ", now.cache_errors);
}

std::filesystem::path only_entry(const Scratch& cache) {
  std::vector<std::filesystem::path> files;
  for (const auto& file : std::filesystem::recursive_directory_iterator(cache.path())) {
    if (file.is_regular_file()) files.push_back(file);
  }
  REQUIRE(files.size() == 1);
  return files[0];
}

template <class Work>
void on_fresh_thread(const Work& work) {
  std::async(std::launch::async, work).get();
}

}  // namespace

TEST_CASE("runtime: cold, then from memory, then from disk with no compile", "[runtime]") {
  const Scratch cache;
  ForwardRun run({.shape = {64, 1, 4096}});
  const Context cold(cache.path());
  run_and_verify(run, cold);
  CHECK(counts(cold) == "memory 0, disk 0, compiles 1, errors 0");
  CHECK_CONTAINS(cold.log(), "compiled rms_norm_hidden4096_bf16");
  run_and_verify(run, cold);
  CHECK(counts(cold) == "memory 1, disk 0, compiles 1, errors 0");

  const Scratch elsewhere;
  std::filesystem::rename(cache.path(), elsewhere / "moved");
  const Context warm(elsewhere / "moved", LATHE_JIT_OFF);
  run_and_verify(run, warm);
  CHECK(counts(warm) == "memory 0, disk 1, compiles 0, errors 0");
}

TEST_CASE("runtime: a call's kernels compile side by side, and each counts once", "[runtime]") {
  const Scratch cache;
  BackwardRun run({.shape = {3, 1, 64}});
  const Context cold(cache.path());
  run_and_verify(run, cold);
  CHECK(counts(cold) == "memory 0, disk 0, compiles 2, errors 0");
  CHECK(cold.logging_threads() == std::min<std::size_t>(usable_cores(), 2));

  const Context warm(cache.path());
  run_and_verify(run, warm);
  CHECK(counts(warm) == "memory 0, disk 2, compiles 0, errors 0");
  CHECK(warm.logging_threads() == 1);

  for (const auto& file : std::filesystem::recursive_directory_iterator(cache.path())) {
    if (file.is_regular_file()) write_text(file, "damaged");
  }
  const Context mending(cache.path());
  run_and_verify(run, mending);
  CHECK(counts(mending) == "memory 0, disk 0, compiles 2, errors 2");
  CHECK(mending.logging_threads() == cold.logging_threads());
}

TEST_CASE("runtime: with the JIT off, a miss names the kernel and writes nothing", "[runtime]") {
  const Scratch cache;
  ForwardRun run({});
  upload(run);
  CHECK(run.call(run.args(), Context(cache.path(), LATHE_JIT_OFF)) == LATHE_ERROR_NOT_CACHED);
  CHECK_CONTAINS(lathe_last_error(), "rms_norm_hidden256_bf16");
  CHECK_CONTAINS(lathe_last_error(), "lathe warmup");
  download(run);
  CHECK(run.y.unchanged());
}

TEST_CASE("runtime: a damaged entry is a miss, and is mended", "[runtime]") {
  const Scratch cache;
  ForwardRun run({});
  run_and_verify(run, Context(cache.path()));
  const std::string good = read_text(only_entry(cache));
  std::string flipped = good;
  flipped[good.size() / 2] ^= 1;
  for (const std::string& bad :
       {good.substr(0, good.size() / 2), flipped, std::string(good.size(), 0)}) {
    write_text(only_entry(cache), bad);
    const Context context(cache.path());
    run_and_verify(run, context);
    CHECK(counts(context) == "memory 0, disk 0, compiles 1, errors 1");
    CHECK(cache::decode(read_text(only_entry(cache))).has_value());
  }
}

TEST_CASE("runtime: an entry from a compiler newer than the driver is passed over", "[runtime]") {
  const Scratch cache;
  ForwardRun run({});
  run_and_verify(run, Context(cache.path()));
  cache::Entry entry = *cache::decode(read_text(only_entry(cache)));
  std::filesystem::remove(only_entry(cache));
  entry.compiler.major = driver().major() + 1;
  cache::Store(cache.path(), false).write(entry);
  CHECK(run.call(run.args(), Context(cache.path(), LATHE_JIT_OFF)) == LATHE_ERROR_NOT_CACHED);
}

TEST_CASE("runtime: a cache that cannot be written, or none, does not fail the op", "[runtime]") {
  const Scratch folder;
  write_text(folder / "file", "");
  ForwardRun run({});
  const Context blocked(folder / "file/cache");
  run_and_verify(run, blocked);
  CHECK(blocked.counters().cache_errors > 0);
  CHECK_CONTAINS(blocked.log(), "cannot create");
  const Context without("");
  run_and_verify(run, without);
  CHECK(counts(without) == "memory 0, disk 0, compiles 1, errors 0");
}

TEST_CASE("runtime: compiling past the size limit evicts, and ops go on", "[runtime]") {
  const Scratch folder;
  const auto stored_bytes = [&] {
    std::uint64_t bytes = 0;
    for (const auto& file : cache::list_files({folder.path(), false})) bytes += file.bytes;
    return bytes;
  };
  ForwardRun first({.shape = {1, 1, 64}});
  run_and_verify(first, Context(folder.path()));
  const std::uint64_t limit = 5 * stored_bytes() / 2;
  const Context limited(folder.path().c_str(), LATHE_JIT_ON, std::to_string(limit).c_str());
  for (std::int64_t hidden = 72; hidden <= 120; hidden += 8) {
    ForwardRun run({.shape = {1, 1, hidden}});
    run_and_verify(run, limited);
    CHECK((stored_bytes() > 0 && stored_bytes() <= limit));
  }
  CHECK(counts(limited) == "memory 0, disk 0, compiles 7, errors 0");
}

TEST_CASE("runtime: after prepare, no row count loads anything", "[runtime]") {
  const int gap = GENERATE(0, 1);
  const Context context;
  lathe_norm_args shapes =
      ForwardRun({.shape = {1, 1, 2048}, .statistics = false, .in = {0, 0, gap}}).args();
  shapes.x.data = shapes.out.data = shapes.weight.data = nullptr;
  require_ok(lathe_rms_norm_prepare(context, &shapes, 3000, nullptr));
  const lathe_counters prepared = context.counters();
  CHECK(prepared.disk_hits + prepared.compiles > 0);
  for (const std::int64_t rows : {1, 2, 33, 300, 1025, 3000}) {
    const ForwardRun run({.shape = {rows, 1, 2048}, .in = {0, 0, gap}});
    require_ok(run.call(run.args(), context));
  }
  CHECK(context.counters().memory_hits == prepared.memory_hits + 6);
}

TEST_CASE("runtime: a warmed cache serves this card with the JIT off", "[runtime]") {
  const Scratch cache;
  const Json ops{
      {{"op", {"layer_norm", "layer_norm_backward"}}, {"hidden", 768}, {"dtype", "bf16"}}};
  CHECK(Context(cache.path()).warm_up(ops, {current_device().architecture->name})["failed"] == 0);
  const Context serving(cache.path(), LATHE_JIT_OFF);
  for (const std::int64_t rows : {1, 50, 2100}) {
    const NormCase given{.kind = Kind::layer, .shape = {rows, 1, 768}};
    ForwardRun forward(given);
    run_and_verify(forward, serving);
    BackwardRun backward(given);
    run_and_verify(backward, serving);
  }
  CHECK(serving.counters().compiles == 0);
}

TEST_CASE("runtime: one cache serves cards with and without room for clusters of 16", "[runtime]") {
  const jit::Device& card = current_device();
  const Scratch cache;
  const NormCase given{.kind = Kind::layer, .shape = {3, 1, 118784}};
  const Json ops{{{"op", {"layer_norm", "layer_norm_backward"}},
                  {"hidden", given.shape.hidden},
                  {"dtype", "bf16"}}};
  CHECK(Context(cache.path()).warm_up(ops, {card.architecture->name})["failed"] == 0);
  const Context serving(cache.path(), LATHE_JIT_OFF);
  ForwardRun forward(given);
  run_and_verify(forward, serving);
  BackwardRun backward(given);
  run_and_verify(backward, serving);

  const Context empty("", LATHE_JIT_OFF);
  CHECK(backward.call(backward.args(), empty) == LATHE_ERROR_NOT_CACHED);
  CHECK_CONTAINS(lathe_last_error(), "on this manifest");

  if (skip_without_emulator("runtime: which card takes clusters of 16")) return;
  CHECK_CONTAINS(serving.log(), "_cluster16");
  // A card that falls back also reads the backward kernel that it cannot run.
  CHECK(serving.counters().disk_hits == (card.sm_count < 16 ? 4 : 3));
}

TEST_CASE("runtime: a graph may hold the first call, and outlives the context", "[runtime]") {
  const Stream stream;
  // A width that no other test has loaded.
  const NormCase given{.kind = Kind::layer, .shape = {40, 1, 1112}};
  ForwardRun forward(given);
  BackwardRun backward(given);
  CUgraphExec graph = stream.capture([&] {
    const Context cold("");
    CHECK(forward.call(forward.args(), cold, stream) == LATHE_OK);
    CHECK(backward.call(backward.args(), cold, stream) == LATHE_OK);
    CHECK(cold.counters().compiles == 3);
  });
  std::mt19937_64 random(7);
  for (int replay = 0; replay < 2; ++replay) {
    forward.x.fill(random);
    backward.dy.fill(random);
    upload(forward);
    upload(backward);
    check(driver().launch_graph(graph, stream), "replay");
    download(forward);
    download(backward);
    forward.verify();
    backward.verify();
  }
}

TEST_CASE("runtime: an op waits for a kernel that signals early and writes late", "[runtime]") {
  const Stream stream;
  // Restores a value that the test has spoiled, long after it let the op start.
  const RawKernel late(R"(
    release_next_grid();
    u32 state = load(data + 1);
    for (int i = 0; i < 200000; ++i) state = state * state + 12345;
    store(data, state == 7 ? 0U : 0x3f800000U);)",
                       {1, 1});
  const auto check_after_late_write = [&](auto& run, Array& input) {
    Values row = input.given(0);
    row[0] = 1;
    input.set_row(0, row);
    run_and_verify(run, shared_context(), stream);
    upload(run);
    check(driver().fill(reinterpret_cast<CUdeviceptr>(input.view().data), 0xff, 4), "spoil");
    late.launch(input.view().data, stream);
    require_ok(run.call(run.args(), shared_context(), stream));
    download(run);
    run.verify();
  };
  const NormCase given{
      .kind = Kind::layer, .dtype = DType::f32, .shape = {4, 1, GENERATE(1000, 769)}};
  ForwardRun forward(given);
  for (Array* input : {&forward.x, &forward.weight, &forward.bias})
    check_after_late_write(forward, *input);
  BackwardRun backward(given);
  for (Array* input : {&backward.x, &backward.dy, &backward.weight})
    check_after_late_write(backward, *input);
}

TEST_CASE("runtime: fresh threads that miss together compile once", "[runtime]") {
  constexpr int kThreads = 8;
  const Context context("");
  std::deque<ForwardRun> runs;
  for (int i = 0; i < kThreads; ++i) upload(runs.emplace_back(NormCase{}));
  std::latch together(kThreads);
  std::vector<std::future<CUcontext>> threads;
  threads.reserve(kThreads);
  for (const ForwardRun& run : runs) {
    threads.push_back(std::async(std::launch::async, [&] {
      together.arrive_and_wait();
      require_ok(run.call(run.args(), context));
      CUcontext left_current = nullptr;
      check(driver().current_context(&left_current), "ask");
      return left_current;
    }));
  }
  for (auto& thread : threads) CHECK(thread.get() == nullptr);
  CHECK(counts(context) == "memory 7, disk 0, compiles 1, errors 0");
  for (ForwardRun& run : runs) {
    download(run);
    run.verify();
  }
}

TEST_CASE("driver: each call is planned for the GPU that it runs on", "[driver]") {
  if (skip_without_emulator("driver: two GPUs")) return;
  // Long enough that sm_90 takes a cluster, which sm_80 would refuse.
  const NormCase given{.shape = {2, 1, 65536}};
  const Context context("");
  ForwardRun first(given);
  run_and_verify(first, context);
  std::optional<ForwardRun> second;
  std::optional<Stream> stream;
  {
    const jit::DeviceScope scope(jit::device_at(1));
    second.emplace(given);
    stream.emplace();
    run_and_verify(*second, context);
  }
  CHECK_CONTAINS(context.log(), "for sm_90");
  CHECK_CONTAINS(context.log(), "for sm_80");

  run_and_verify(*second, context, *stream);
  CHECK(current_device().ordinal == 0);
  CHECK(second->call(second->args(), context) == LATHE_ERROR_CUDA);
  CHECK(lathe_use_device(1) == -1);
  run_and_verify(*second, context);
  CHECK(lathe_use_device(5) == 1);
  CHECK(second->call(second->args(), context) == LATHE_ERROR_INVALID_ARGUMENT);
  CHECK_CONTAINS(lathe_last_error(), "no GPU 5");
  lathe_use_device(-1);

  lathe_norm_args args = second->args();
  on_fresh_thread([&] { require_ok(second->call(args, context)); });
  args.x.data = args.out.data = args.weight.data = args.rstd.data = nullptr;
  std::string refusal;
  on_fresh_thread([&] {
    lathe_rms_norm_prepare(context, &args, 0, nullptr);
    refusal = lathe_last_error();
  });
  CHECK_CONTAINS(refusal, "cannot tell which of the 2 GPUs");
  CHECK(context.counters().compiles == 2);
}

TEST_CASE("driver: a repeated call follows its stream, its thread's GPU and its context",
          "[driver]") {
  if (skip_without_emulator("driver: a repeated call on another GPU")) return;
  const Context context;
  ForwardRun first(NormCase{});
  std::optional<ForwardRun> second;
  std::optional<Stream> stream;
  {
    const jit::DeviceScope scope(jit::device_at(1));
    second.emplace(NormCase{});
    stream.emplace();
  }
  // Each time, the thread's last call differs from the next in its addresses alone.
  run_and_verify(first, context);
  run_and_verify(*second, context, *stream);

  run_and_verify(first, context);
  lathe_use_device(1);
  run_and_verify(*second, context);
  lathe_use_device(-1);

  run_and_verify(first, context);
  const jit::DeviceScope scope(jit::device_at(1));
  run_and_verify(*second, context);
}

TEST_CASE("driver: a kernel is loaded and set up once, and a launch only launches", "[driver]") {
  if (skip_without_emulator("driver: call counts")) return;
  const Context context;
  // A width that no other test has loaded, with more than 48 KiB of stages.
  const BackwardRun run({.shape = {3, 1, 7176}, .batch_invariant = true, .dweight = DType::none});
  const lathe_norm_backward_args args = run.args();
  const auto calls = [] {
    return std::array{driver_calls("cuLibraryLoadData"), driver_calls("cuKernelSetAttribute"),
                      driver_calls("cuKernelGetFunction"), driver_calls("cuLaunchKernelEx")};
  };
  const std::array before = calls();
  require_ok(lathe_rms_norm_backward_prepare(context, &args, 1, nullptr));
  CHECK(calls() == std::array{before[0] + 1, before[1] + 1, before[2] + 1, before[3]});

  const long all = driver_calls();
  require_ok(run.call(args, context));
  CHECK(calls() == std::array{before[0] + 1, before[1] + 1, before[2] + 1, before[3] + 1});
  CHECK(driver_calls() - all == 4);  // with three questions about the current context
  require_ok(run.call(args, context));
  CHECK(driver_calls() - all == 6);  // with one

  require_ok(run.call(args, Context()));
  CHECK(calls()[0] == before[0] + 1);
}

TEST_CASE("driver: contexts, warm-up for a target and zero rows never call it", "[driver]") {
  if (skip_without_emulator("driver: no calls")) return;
  const Scratch cache;
  const ForwardRun empty({.shape = {0, 1, 256}});
  const long before = driver_calls();
  {
    const Context context(cache.path());
    const Json problem{{"op", "rms_norm"}, {"hidden", 64}, {"dtype", "bf16"}};
    CHECK(context.warm_up(Json::array({problem}), {"sm_90"})["compiled"] > 0);
    context.explain(problem, "sm_80", nullptr, false);
    CHECK(empty.call(empty.args(), context) == LATHE_OK);
  }
  CHECK(driver_calls() == before);
}
