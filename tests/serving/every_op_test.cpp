// What must hold for every op alike.
#include <set>

#include "tests/serving/samples.h"
#include "tests/support/array.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"
#include "tests/support/raw_kernel.h"
#include "tests/support/scratch.h"
#include "tools/bench/floor.h"
#include "tools/bench/producer.h"
#include "tools/documents/record.h"
#include "tools/tools.h"

using namespace lathe;
using namespace lathe::test;

TEST_CASE("every kernel template runs", "[every]") {
  ops::Context context = context_with();
  // The floor has its own test.
  std::set<std::string> headers{"bench/floor.cuh"};
  // No other card's block holds a whole head.
  if (!current_device().architecture->has_warp_groups())
    headers.insert("delta/layer/normalised_prefill.cuh");
  for (const Sample& sample : samples()) {
    CAPTURE(sample.problem, sample.config);
    const SampleRun run(sample);
    CHECK(run.runs_correctly(context, nullptr));
    for (const jit::Launch& launch : run.plan.launches())
      headers.insert(launch.kernel.source->header);
  }
  if (skip_without_gpu("the templates for large problems")) return;
  for (const jit::Header& header : jit::embedded_headers()) {
    // A header that no other includes is a kernel's.
    const auto includes_it = [&](const jit::Header& other) {
      return std::string_view(other.text).find(concat("#include \"", header.name)) !=
             std::string_view::npos;
    };
    CAPTURE(header.name);
    CHECK((headers.contains(header.name) ||
           std::ranges::any_of(jit::embedded_headers(), includes_it)));
  }
}

TEST_CASE("the floor copies every word and no more, or only reads", "[every]") {
  constexpr int kWords = 2345;
  constexpr Shape kShape{1, 1, kWords * kWordBytes / 4};
  ops::Context context = context_with();
  const jit::DeviceScope scope(current_device());
  std::mt19937_64 random(1);
  Array source(DType::f32, kShape, Array::Role::input);
  Array destination(DType::f32, kShape, Array::Role::output);
  source.fill(random);
  source.upload();
  for (const bool copies : {true, false}) {
    for (const auto& config : tools::floor_configs(copies)) {
      CAPTURE(copies, config.threads, config.items);
      destination.upload();
      const auto params =
          tools::floor_params(config, kWords, source.view().data, destination.view().data);
      context.runtime.ready(tools::floor_launch(config, kWords), scope)(&params, nullptr);
      destination.download();
      CHECK((copies ? destination.result(0) == source.given(0) : destination.unchanged()));
    }
  }
}

TEST_CASE("a producer leaves every op's inputs as they are", "[producer]") {
  ops::Context context = context_with();
  const jit::DeviceScope scope(current_device());
  const tools::Timer timer;
  for (const Sample& sample : smallest_samples()) {
    CAPTURE(sample.problem);
    const SampleRun run(sample);
    tools::Producer producer(context.runtime, scope, timer, run.data, run.workload);
    int calls = 0;
    CHECK(producer.microseconds_behind([&](int /*set*/) { ++calls; }) > 0);
    CHECK(calls == 8);
    CHECK(run.runs_correctly(context, nullptr));
  }
}

TEST_CASE("every op waits for a kernel that signals early and writes late", "[order]") {
  ops::Context context = context_with();
  const Stream stream;
  // The second set follows the first, which this restores from it.
  const RawKernel late(concat(R"(
    release_next_grid();
    u32 state = load(data + 2);
    for (int i = 0; i < )",
                              emulated() ? 1 : 50000, R"(; ++i) state = state * state + 12345;
    Word* words = load(reinterpret_cast<Word**>(data));
    const u32 count = state == 7 ? 0 : load(data + 2);
    for (u32 i = t; i < count; i += 256) store_word(words + i, load_word(words + count + i));)"),
                       {1, 256});
  const tools::DeviceMemory arguments(16);
  const auto address = [](const char* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); };
  for (const Sample& sample : samples()) {
    CAPTURE(sample.problem, sample.config);
    const SampleRun run(sample);
    REQUIRE(run.runs_correctly(context, stream));
    run.restart(context, stream);
    const std::size_t bytes = run.data.set_bytes();
    const std::array<u64, 2> given{address(run.data.set_memory(0)), bytes / kWordBytes};
    jit::check(jit::driver().copy_to_device(address(arguments.data()), given.data(), 16), "upload");
    jit::check(jit::driver().copy_on_device(given[0] + bytes, given[0], bytes), "copy");
    jit::check(jit::driver().fill(given[0], 0xff, bytes), "spoil");
    late.launch(arguments.data(), stream);
    run.launch(context, stream);
    CHECK(run.data.check_outputs().correct);
  }
}

TEST_CASE("with the JIT off, a miss holds the manifest that mends it", "[mend]") {
  const Scratch cache;
  ops::Context context =
      context_with(cache.path().c_str(), LATHE_JIT_OFF, (cache / "recorded.json").c_str());
  context.runtime.set_recorder(tools::record);
  for (const Sample& sample : samples()) {
    CAPTURE(sample.problem, sample.config);
    const SampleRun run(sample);
    std::string message;
    try {
      run.launch(context, nullptr);
    } catch (const Error& error) {
      message = error.what();
    }
    REQUIRE(message.find("lathe warmup --target sm_") != std::string::npos);
    const std::string recorded = cache / "recorded.json";
    for (const lathe_manifest manifest :
         {lathe_manifest{nullptr, &message[message.find('{')]}, {recorded.c_str(), nullptr}}) {
      const lathe::Json report =
          tools::warm_up(context, {0, &manifest, 1, nullptr, 0, 1, nullptr, nullptr, 1});
      for (const jit::Launch& launch : run.plan.launches())
        CHECK_CONTAINS(report.dump(),
                       jit::render(launch.kernel, *current_device().architecture).key().hex());
    }
  }
}
