// Many threads at once. scripts/sanitize.sh also runs these under ThreadSanitizer.
#include <malloc.h>

#include <barrier>
#include <chrono>
#include <deque>
#include <future>
#include <iostream>
#include <set>

#include "base/text.h"
#include "cache/inventory.h"
#include "tests/serving/samples.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"
#include "tools/documents/manifest.h"
#include "tools/documents/record.h"

using namespace lathe;
using namespace lathe::test;

namespace {

constexpr int kThreads = 8;

// Returns the sum of what they return.
template <class Work>
long on_threads(const Work& work) {
  std::array<std::future<long>, kThreads> results;
  for (int thread = 0; thread < kThreads; ++thread)
    results[thread] = std::async(std::launch::async, work, thread);
  long sum = 0;
  for (std::future<long>& result : results) sum += result.get();
  return sum;
}

struct Memory {
  std::size_t host = ::mallinfo2().uordblks + ::mallinfo2().hblkhd;
  std::size_t device_free = 0;

  Memory() {
    std::size_t total = 0;
    jit::check(jit::driver().memory_info(&device_free, &total), "ask for the free memory");
  }
};

}  // namespace

// LATHE_TEST_SECONDS sets how long.
TEST_CASE("threads on their own streams call mixed ops on one context", "[threads]") {
  const std::string wanted = environment("LATHE_TEST_SECONDS");
  const std::chrono::seconds duration(wanted.empty() ? 1 : std::stoi(wanted));
  ops::Context context = context_with();
  const jit::Device& device = current_device();
  std::vector<Sample> all = samples();
  std::erase_if(
      all, [](const Sample& sample) { return sample.problem.find("00000,") != std::string::npos; });
  std::vector<Memory> memory;
  memory.reserve(2);
  std::barrier together(kThreads);
  std::atomic<long> calls = 0;
  std::atomic<long> failures = 0;

  const long wrong = on_threads([&](int thread) {
    const jit::DeviceScope scope(device);
    const Stream stream;
    std::deque<SampleRun> runs(all.begin(), all.end());
    long count = 0;
    const auto go_round = [&](int turn) {
      for (std::size_t i = 0; i < runs.size(); ++i) {
        const SampleRun& run = runs[(i + std::size_t{1} * turn * thread) % runs.size()];
        try {
          // Back to back, since a check stops every stream. A search would only run to its end.
          for (int repeat = emulated() ? 0 : 20; repeat > 0; --repeat, ++calls)
            run.launch(context, stream);
          count += run.runs_correctly(context, stream) ? 0 : 1;
          ++calls;
        } catch (const Error&) {
          ++failures;
        }
      }
    };
    const auto note_memory = [&] {
      together.arrive_and_wait();
      if (thread == 0) memory.emplace_back();
      together.arrive_and_wait();
    };
    // All miss the same kernels together.
    together.arrive_and_wait();
    go_round(0);
    if (!emulated()) go_round(1);
    note_memory();
    const auto end = std::chrono::steady_clock::now() + duration;
    for (int turn = 1; std::chrono::steady_clock::now() < end; ++turn) go_round(turn);
    note_memory();
    return count;
  });
  std::cout << calls << " calls; host bytes " << memory[0].host << " then " << memory[1].host
            << "; free device bytes " << memory[0].device_free << " then " << memory[1].device_free
            << "\n";
  CHECK(wrong + failures == 0);
  CHECK(memory[1].device_free == memory[0].device_free);
  CHECK(memory[1].host <= memory[0].host + (256 << 10));

  std::set<std::string> keys;
  for (const Sample& sample : all) {
    const SampleRun run(sample);
    for (const jit::Launch& launch : run.plan.launches())
      keys.insert(jit::render(launch.kernel, *device.architecture).key().hex());
  }
  const jit::Counters& counters = context.runtime.binaries().counters();
  CHECK(counters.compiles + counters.disk_hits == keys.size());
}

TEST_CASE("writers pass ten times the size limit, beside readers", "[threads]") {
  constexpr int kEntries = 100;
  constexpr std::size_t kBytes = 4000;
  constexpr std::size_t kLimit = kEntries / 10 * kBytes;
  const Scratch folder;
  const cache::Store store(folder / "cache", false);
  const auto entry_of = [](int i) {
    return cache::Entry{
        cache::hash(std::to_string(i)),           {13, 0}, {}, "sm_90", "op", "name",
        std::string(kBytes, static_cast<char>(i))};
  };
  std::atomic<int> next = 0;
  std::atomic<long> reads = 0;
  const long wrong = on_threads([&](int thread) {
    long count = 0;
    while (next < kEntries || reads == 0) {
      if (thread % 2 == 0) {
        store.write(entry_of(next++));
        cache::trim(store, kLimit);
        continue;
      }
      const cache::Entry wanted = entry_of(next - thread);
      try {
        count += store.read(wanted.key, wanted.compiler) == wanted ? 0 : 1;
        ++reads;
      } catch (const std::system_error& error) {
        count += error.code() == std::errc::no_such_file_or_directory ? 0 : 1;
      }
    }
    return count;
  });
  CHECK(wrong == 0);
  std::size_t bytes = 0;
  for (const auto& file : std::filesystem::recursive_directory_iterator(folder.path()))
    bytes += file.is_regular_file() ? file.file_size() : 0;
  CHECK((bytes > 0 && bytes <= kLimit));
}

TEST_CASE("contexts record into one file together, and a person's comment stays", "[threads]") {
  const Scratch folder;
  const std::string path = folder / "recorded.json";
  write_text(path, "\xef\xbb\xbf// my \"ops\" [so far]\r\n{\"version\": 1, \"ops\": [/* none */]}");
  on_threads([&](int thread) {
    ops::Context context = context_with("", LATHE_JIT_ON, path.c_str());
    for (int i = 0; i < 10; ++i)
      tools::record(
          context.runtime, "ops",
          concat(R"({"op":"rms_norm","dtype":"bf16","hidden":)", 1 + i + 5 * thread, "}"));
    return 0L;
  });
  const lathe_manifest file{path.c_str(), nullptr};
  CHECK(tools::read_manifests(&file, 1).entries.size() == 5 * kThreads + 5);
  CHECK_CONTAINS(read_text(path), "/* none */");
}
