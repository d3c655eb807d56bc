// The emulator must catch what a GPU would let pass, or would fail on only now and then.
#include "base/error.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"
#include "tests/support/raw_kernel.h"

using namespace lathe;
using namespace lathe::test;

namespace {

constexpr u32 kNan = 0xffffffffU;

std::string fault_of(const std::string& body, Geometry geometry = {}, bool waits = true) {
  try {
    RawKernel(body, geometry, waits).run(std::vector<u32>(32));
    return "no fault";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

TEST_CASE("emulator: a missing barrier reads NaN in one order or the other", "[emulator]") {
  if (skip_without_emulator("emulator: a missing barrier")) return;
  const auto read_from = [](const std::string& writer, const std::string& barrier, bool reverse) {
    set_reverse(reverse);
    const RawKernel kernel("if (t == " + writer + ") shared[0] = 5;" + barrier +
                               "if (t == 40) store(data, shared[0]);",
                           {1, 96, 1, 16});
    const u32 value = kernel.run({0})[0];
    set_reverse(false);
    return value;
  };
  CHECK(read_from("95", "", false) == kNan);
  CHECK(read_from("0", "", false) == 5);
  CHECK(read_from("0", "", true) == kNan);
  CHECK(read_from("0", "sync_block();", true) == 5);
  CHECK(read_from("95", "sync_block();", false) == 5);
}

TEST_CASE("emulator: a write past a row is a fault", "[emulator]") {
  if (skip_without_emulator("emulator: a write past a row")) return;
  CHECK(fault_of("store(data + t, t);") == "no fault");
  CHECK_CONTAINS(fault_of("store(data + t + 1, t);"), "thread 31: store of 4 bytes");
  CHECK_CONTAINS(fault_of("store(data + t + 1, t);"), "out of bounds");
  CHECK_CONTAINS(fault_of("store(data, load(data - 1));"), "out of bounds");
  CHECK_CONTAINS(fault_of("data[t + 1] = t;"), "guard page");
  CHECK_CONTAINS(fault_of("shared[t] = t;", {1, 32, 1, 64}), "guard page");
  CHECK_CONTAINS(fault_of("prefetch_to_l2(data, 256);"), "out of bounds");
}

TEST_CASE("emulator: a misaligned load is a fault", "[emulator]") {
  if (skip_without_emulator("emulator: a misaligned load")) return;
  CHECK_CONTAINS(fault_of("store_word(data, load_word(data + 1));"), "misaligned load of 16 bytes");
  CHECK_CONTAINS(
      fault_of("copy_async(reinterpret_cast<Word*>(shared + 1), data, true);", {1, 1, 1, 64}),
      "misaligned");
}

TEST_CASE("emulator: a warp may not wait for products without its group", "[emulator]") {
  if (skip_without_emulator("emulator: a lone wait for products")) return;
  CHECK(fault_of("if (t < 128) wait_for_products<0>();", {1, 256}) == "no fault");
  CHECK_CONTAINS(fault_of("if (t < 96) wait_for_products<0>();", {1, 256}), "together");
}

TEST_CASE("emulator: an async copy lands only at its wait", "[emulator]") {
  if (skip_without_emulator("emulator: async copies")) return;
  const RawKernel kernel(R"(
    shared[0] = 1;
    copy_async(reinterpret_cast<Word*>(shared), data, true);
    commit_copies();
    store(data + 4, shared[0]);
    wait_for_copies<1>();
    store(data + 5, shared[0]);
    wait_for_copies<0>();
    store(data + 6, shared[0]);)",
                         {1, 1, 1, 16});
  CHECK(kernel.run({9, 0, 0, 0, 0, 0, 0}) == std::vector<u32>{9, 0, 0, 0, kNan, kNan, 9});
  CHECK_CONTAINS(
      fault_of("copy_async(reinterpret_cast<Word*>(shared), data, true);", {1, 1, 1, 16}),
      "copies in flight");
}

TEST_CASE("emulator: deadlocks and broken protocols are faults", "[emulator]") {
  if (skip_without_emulator("emulator: deadlocks")) return;
  CHECK_CONTAINS(fault_of("if (t < 32) sync_block();", {1, 64}), "deadlock at sync_block");
  CHECK_CONTAINS(fault_of("if (t > 0) shuffle(t, 1);"), "deadlock at a shuffle");
  CHECK_CONTAINS(fault_of("store(data, t);", {}, false), "store before wait_for_prior_grid");
  const std::string start = "u64* barrier = reinterpret_cast<u64*>(shared); init_barrier(barrier);";
  const std::string send =
      "send_to_block(1 - b, reinterpret_cast<float*>(shared + 2), 1.0F, barrier);";
  const std::string meet = "cluster_arrive(); cluster_wait();";
  const Geometry pair{2, 1, 2, 16};
  CHECK_CONTAINS(fault_of(start + send, pair), "before its init");
  CHECK_CONTAINS(fault_of(concat(start, meet, "if (b == 0) ", send), pair), "finished block");
  CHECK_CONTAINS(
      fault_of(concat(start, meet, send, "expect_bytes(barrier, 8); wait_for_phase(barrier, 0);"),
               pair),
      "deadlock at wait_for_phase");
  const std::string sent = start + meet + send + "expect_bytes(barrier, 4);";
  CHECK_CONTAINS(fault_of(sent + "wait_for_phase(barrier, 0);", pair), "needs wait_for_messages");
  CHECK(fault_of(sent + "wait_for_messages(barrier, 0);", pair) == "no fault");
}

TEST_CASE("emulator: a launch past the device's limits is refused", "[emulator]") {
  if (skip_without_emulator("emulator: limits")) return;
  CHECK_CONTAINS(fault_of("", {0, 32}), "grid's size");
  CHECK_CONTAINS(fault_of("", {1, 1056}), "block's size");
  CHECK_CONTAINS(fault_of("", {3, 32, 2}), "whole number of clusters");
  CHECK_CONTAINS(fault_of("", {32, 32, 32}), "larger cluster");
  CHECK(fault_of("", {1, 32, 1, 200 * 1024}) == "no fault");
  const jit::DeviceScope sm_80(jit::device_at(1));
  CHECK_CONTAINS(fault_of("", {2, 32, 2}), "larger cluster");
  CHECK_CONTAINS(fault_of("", {1, 32, 1, 200 * 1024}), "allows 166912 bytes of shared memory");
}
