// A thread that remembers a call must not take another call for it.
#include <future>
#include <set>

#include "ops/core/call.h"
#include "ops/core/planning.h"
#include "tests/serving/samples.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;
using Role = ops::Argument::Role;

namespace {

struct Outcome {
  std::string error;
  std::vector<char> memory;

  bool operator==(const Outcome&) const = default;
};

struct Change {
  const char* what;
  std::function<void(char* member)> apply;
};

template <class T>
T& as(char* member) {
  return *reinterpret_cast<T*>(member);
}

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

std::vector<Change> tensor_changes(const lathe_tensor& given, const lathe_tensor& first,
                                   std::size_t set_bytes) {
  const auto change = [](const char* what, auto apply) {
    return Change{what, [=](char* member) { apply(as<lathe_tensor>(member)); }};
  };
  if (!ops::is_present(given)) return {change("present", [=](lathe_tensor& t) { t = first; })};
  const auto dtype = static_cast<DType>(given.dtype);
  std::vector<Change> changes{
      change("absent", [](lathe_tensor& t) { t = {}; }),
      change("null", [](lathe_tensor& t) { t.data = nullptr; }),
      change("shorter", [](lathe_tensor& t) { --t.shape[0]; }),
      change("with an axis less", [](lathe_tensor& t) { --t.rank; }),
      change("in fp16", [](lathe_tensor& t) { t.dtype = LATHE_FP16; }),
      change("moved", [=](lathe_tensor& t) {
        const std::size_t bytes = ops::count_elements({"", t}) * size_of(dtype);
        jit::check(jit::driver().fill(address(t.data), 0x3c, bytes), "spoil");
        t.data = static_cast<char*>(t.data) + set_bytes;
      })};
  // Other indices could give two sequences one slot, and they would race.
  if (kIndices.holds(dtype)) return changes;
  changes.push_back(change("repeated", [](lathe_tensor& t) { t.strides[0] = 0; }));
  changes.push_back(change("on the first tensor", [=](lathe_tensor& t) { t.data = first.data; }));
  changes.push_back(change(
      "shifted", [=](lathe_tensor& t) { t.data = static_cast<char*>(t.data) + size_of(dtype); }));
  return changes;
}

std::vector<Change> changes_of(const ops::Argument& argument, tools::Invocation& call,
                               std::size_t set_bytes, const std::string& other_config) {
  const lathe_tensor first = call.op().arguments.front().tensor_in(call.args());
  const auto to = [](auto value) {
    return Change{"set", [=](char* member) { as<decltype(value)>(member) = value; }};
  };
  const auto added = [&](std::int64_t step, std::int64_t period) {
    const std::int64_t value = (argument.member.get(call.args()) + step) % period;
    return argument.member.bytes == sizeof(value) ? to(value) : to(static_cast<int>(value));
  };
  if (argument.is_tensor())
    return tensor_changes(argument.tensor_in(call.args()), first, set_bytes);
  switch (argument.role) {
    case Role::flag: return {added(1, 2)};
    case Role::choice: return {added(1, std::ssize(argument.words))};
    case Role::real: return {to(0.5), to(std::nan(""))};
    case Role::config: return {to(other_config.c_str()), to("unknown=1")};
    case Role::workspace: return {to(nullptr), to(first.data)};
    case Role::workspace_bytes: return {to(std::size_t{8})};
    default: return {added(2, INT32_MAX), to(-1)};
  }
}

}  // namespace

TEST_CASE("after a change to any argument, a thread gets what a fresh one gets", "[memo]") {
  ops::Context compiling = context_with();
  // Another kernel is then an error that names it, and costs no compile.
  ops::Context context = context_with(nullptr, LATHE_JIT_OFF);
  const jit::Device& device = current_device();
  std::set<const ops::Op*> covered;
  for (const Sample& sample : samples()) {
    const SampleRun run(sample);
    const ops::Op& op = run.problem.op();
    if (!covered.insert(&op).second) continue;
    REQUIRE(run.runs_correctly(compiling, nullptr));
    run.restart(compiling, nullptr);
    const std::size_t bytes = run.data.set_bytes();
    const CUdeviceptr memory = address(run.data.set_memory(0));
    jit::check(jit::driver().copy_on_device(memory + bytes, memory, bytes), "copy");
    std::vector<char> before(2 * bytes);
    jit::check(jit::driver().copy_to_host(before.data(), memory, before.size()), "save");

    const auto outcome_of = [&](const ops::Argument& argument, const Change& change) {
      const jit::DeviceScope scope(device);
      jit::check(jit::driver().copy_to_device(memory, before.data(), before.size()), "restore");
      tools::Invocation call = run.invocation();
      change.apply(static_cast<char*>(call.args()) + argument.member.offset);
      Outcome outcome{"", std::vector<char>(before.size())};
      try {
        call.launch(context, nullptr);
      } catch (const Error& error) {
        outcome.error = error.what();
      }
      jit::check(jit::driver().copy_to_host(outcome.memory.data(), memory, before.size()), "read");
      return outcome;
    };
    const Outcome unchanged = outcome_of(op.arguments.front(), {"", [](char*) {}});
    REQUIRE(unchanged.error.empty());
    tools::Invocation call = run.invocation();
    const std::string other_config =
        ops::legal_configs(run.problem, *device.architecture, context.tunings).back();
    for (const ops::Argument& argument : op.arguments) {
      bool mattered = false;
      for (const Change& change : changes_of(argument, call, bytes, other_config)) {
        CAPTURE(op.name, argument.member.name, change.what);
        set_dry(true);
        call.launch(context, nullptr);
        set_dry(false);
        const Outcome remembering = outcome_of(argument, change);
        const Outcome fresh = std::async(std::launch::async, outcome_of, argument, change).get();
        CHECK(remembering.error == fresh.error);
        CHECK((remembering.memory == fresh.memory));
        mattered = mattered || fresh != unchanged;
      }
      // Some flags and choices leave a small problem's result as it is.
      const bool must_matter = argument.is_tensor() || argument.role == Role::real ||
                               argument.role == Role::config || argument.role == Role::reserved;
      CAPTURE(op.name, argument.member.name);
      CHECK((mattered || !must_matter));
    }
  }
  CHECK(covered.size() == ops::registry().size());
}

TEST_CASE("every op takes a shorter struct as one that ends in zeros", "[memo]") {
  const Context& context = shared_context();
  for (const Sample& sample : samples()) {
    CAPTURE(sample.problem);
    const SampleRun run(sample);
    tools::Invocation call = run.invocation();
    auto* words = static_cast<u64*>(call.args());
    std::size_t count = words[0] / sizeof(u64);
    while (words[count - 1] == 0) words[--count] = ~u64{0};
    words[0] = count * sizeof(u64);
    ops::Context restarting = context_with();
    run.restart(restarting, nullptr);
    require_ok(
        lathe_op_launch(context, static_cast<int>(call.op().index), words, nullptr, nullptr));
    CHECK(run.data.check_outputs().correct);
  }
}

TEST_CASE("every op tells what workspace it needs, and launches nothing with less", "[memo]") {
  const Context& context = shared_context();
  int with_workspace = 0;
  for (const Sample& sample : smallest_samples()) {
    CAPTURE(sample.problem);
    const SampleRun run(sample);
    tools::Invocation call = run.invocation();
    const ops::Op& op = call.op();
    const auto launch = [&] {
      std::size_t needed = 1;
      require_ok(
          lathe_op_launch(context, static_cast<int>(op.index), call.args(), nullptr, &needed));
      return needed;
    };
    const std::size_t needed = launch();
    CHECK(needed == run.plan.workspace_bytes);
    if (needed == 0) continue;
    ++with_workspace;
    auto& given = as<std::size_t>(static_cast<char*>(call.args()) +
                                  op.find_argument(Role::workspace_bytes)->member.offset);
    for (const std::size_t bytes : {needed - 1, needed}) {
      const std::uint64_t hits = context.counters().memory_hits;
      given = bytes;
      CHECK(launch() == needed);
      CHECK((context.counters().memory_hits > hits) == (bytes == needed));
    }
  }
  CHECK(with_workspace > 0);
}
