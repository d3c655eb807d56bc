// Conformance: each primitive of ptx.cuh must do the same on a GPU and in the emulator.
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "base/dtype.h"
#include "ops/delta/panel_maps.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"
#include "tests/support/raw_kernel.h"
#include "tools/bench/bench_data.h"

using namespace lathe;
using namespace lathe::test;

namespace {

using Words = std::vector<u32>;

template <class Function>
Words table(u32 count, const Function& value_at) {
  Words words(count);
  for (u32 i = 0; i < count; ++i) words[i] = value_at(i);
  return words;
}

Words counting(u32 count) {
  return table(count, [](u32 i) { return i; });
}

bool skip_before_sm90(const char* test) {
  return current_device().architecture->major < 9 && report_skip(test, "needs sm_90");
}

// Applies `expression` of x to each value, on the device.
template <class T>
std::vector<T> on_device(const std::string& expression, std::vector<T> values) {
  const std::string type = sizeof(T) == 8 ? "double" : "float";
  Words words(values.size() * sizeof(T) / sizeof(u32));
  std::memcpy(words.data(), values.data(), values.size() * sizeof(T));
  words = RawKernel("auto* p = reinterpret_cast<" + type + "*>(data) + t; const auto x = load(p);" +
                        "store(p, " + type + "(" + expression + "));",
                    {1, static_cast<unsigned>(values.size())})
              .run(words);
  std::memcpy(values.data(), words.data(), values.size() * sizeof(T));
  return values;
}

template <class T>
void check_arithmetic(T tolerance) {
  const std::vector<T> values{0.001F, 0.3F, 1, 2.5F, 9};
  const auto check = [&](const char* expression, auto exact) {
    const std::vector<T> got = on_device<T>(expression, values);
    for (std::size_t i = 0; i < got.size(); ++i) {
      CAPTURE(expression, values[i]);
      CHECK(std::abs(got[i] / exact(static_cast<long double>(values[i])) - 1) <= tolerance);
    }
  };
  check("ptx::rsqrt(x)", [](long double x) { return 1 / std::sqrt(x); });
  check("ptx::exp(-x)", [](long double x) { return std::exp(-x); });
  check("reciprocal(x)", [](long double x) { return 1 / x; });
  // Only a fused product keeps the low bits, and only an explicit one may be fused.
  const T x = 1 + std::numeric_limits<T>::epsilon();
  const T low_bits = std::numeric_limits<T>::epsilon() * std::numeric_limits<T>::epsilon();
  CHECK(on_device<T>("ptx::fma(x, x, -(x + (x - 1)))", {x})[0] == low_bits);
  CHECK(on_device<T>("x * x - (x + (x - 1))", {x})[0] == 0);
}

}  // namespace

TEST_CASE("primitives: thread_index, block_index, load and store", "[primitives]") {
  const RawKernel kernel("u32* p = data + b * 64 + t; store(p, load(p) + 1000 * b + 7 * t);",
                         {3, 64});
  CHECK(kernel.run(counting(192)) ==
        table(192, [](u32 i) { return i + i / 64 * 1000 + i % 64 * 7; }));
}

TEST_CASE("primitives: block_count, count_ones, hidden and add_shared", "[primitives]") {
  const RawKernel kernel(R"(
    if (t == 0) *shared = 0;
    sync_block();
    store(data + b * 64 + add_shared(shared, 1), hidden(block_count()) + count_ones(b + 0x70000000U));)",
                         {3, 64, 1, 16});
  CHECK(kernel.run(Words(192)) == table(192, [](u32 i) { return i < 64 ? 6U : 7U; }));
}

TEST_CASE("primitives: peek", "[primitives]") {
  CHECK(RawKernel("store(data + t, 2 * peek(data + t));", {}).run(counting(32)) ==
        table(32, [](u32 i) { return 2 * i; }));
}

TEST_CASE("primitives: loads, stores and prefetches of words", "[primitives]") {
  const RawKernel kernel(R"(
    prefetch_to_l2(data, 512);
    wait_for_prior_grid();
    const Word word = load_word(data + 4 * t);
    if (t % 2 == 0) store_word(data + 128 + 4 * (31 - t), word);
    else store_word_for_later(data + 128 + 4 * (31 - t), word);)",
                         {}, false);
  CHECK(kernel.run(counting(256)) ==
        table(256, [](u32 i) { return i < 128 ? i : (63 - i / 4) * 4 + i % 4; }));
}

TEST_CASE("primitives: shuffle, shuffle_xor, reductions and ballot", "[primitives]") {
  CHECK(RawKernel("store(data + t, sum_in_warp(t));", {1, 64}).run(Words(64)) ==
        table(64, [](u32 t) { return t < 32 ? 496 : 1520; }));
  CHECK(RawKernel("store(data + t, largest_in_warp(t % 40));", {1, 64}).run(Words(64)) ==
        table(64, [](u32 t) { return t < 32 ? 31 : 39; }));
  CHECK(RawKernel("store(data + t, shuffle(t, (t + 5) % 32));", {1, 64}).run(Words(64)) ==
        table(64, [](u32 t) { return t / 32 * 32 + (t + 5) % 32; }));
  const RawKernel across(R"(
    const double wide = shuffle_xor(t + 0x1p40, 3) - 0x1p40;
    store(data + t, u32(shuffle_xor(float(wide), 16)));)",
                         {1, 64});
  CHECK(across.run(Words(64)) == table(64, [](u32 t) { return t ^ 19; }));
  CHECK(RawKernel("store(data + t, ptx::ballot(t % 4 == 0 && t < 40));", {1, 64}).run(Words(64)) ==
        table(64, [](u32 t) { return t < 32 ? 0x11111111U : 0x11U; }));
}

TEST_CASE("primitives: shared_memory and sync_block", "[primitives]") {
  const RawKernel kernel(R"(
    shared[t * 80] = t + b;
    sync_block();
    store(data + b * 256 + t, shared[(255 - t) * 80]);)",
                         {2, 256, 1, 80 * 1024});
  CHECK(kernel.run(Words(512)) == table(512, [](u32 i) { return 255 - i % 256 + i / 256; }));
}

TEST_CASE("primitives: copy_async, commit_copies and wait_for_copies", "[primitives]") {
  const RawKernel kernel(R"(
    Word* slots = reinterpret_cast<Word*>(shared);
    copy_async(slots + t, data + 4 * t, true);
    commit_copies();
    copy_async(slots + 32 + t, data + 128 + 4 * t, t % 2 == 0);
    commit_copies();
    wait_for_copies<1>();
    const Word first = slots[t];
    wait_for_copies<0>();
    store_word(data + 4 * t, slots[32 + t]);
    store_word(data + 128 + 4 * t, first);)",
                         {1, 32, 1, 1024});
  CHECK(kernel.run(counting(256)) == table(256, [](u32 i) {
          return i >= 128 ? i - 128 : i / 4 % 2 == 0 ? i + 128 : 0;
        }));
}

TEST_CASE("primitives: copy_float_async", "[primitives]") {
  const RawKernel kernel(R"(
    shared[t] = 99;
    copy_float_async(reinterpret_cast<float*>(shared + t), data + 31 - t, t % 3 == 0);
    commit_copies();
    wait_for_copies<0>();
    sync_block();
    store(data + t, shared[t]);)",
                         {1, 32, 1, 128});
  CHECK(kernel.run(counting(32)) == table(32, [](u32 i) { return i % 3 == 0 ? 31 - i : 99; }));
}

TEST_CASE("primitives: copy_async_past_l1, sync_warp, sync_on and arrive", "[primitives]") {
  // The second warp hands the first its words, in reverse.
  const RawKernel kernel(R"(
    Word* slots = reinterpret_cast<Word*>(shared);
    u64* barrier = reinterpret_cast<u64*>(slots + 64);
    if (t == 0) init_barrier(barrier, 32);
    sync_on(7, 64);
    if (t >= 32) {
      copy_async_past_l1(slots + t, data + 4 * (t - 32), t % 2 == 0);
      commit_copies();
      wait_for_copies<0>();
      sync_warp();
      slots[t - 32] = slots[95 - t];
      arrive(barrier);
    } else {
      wait_for_phase(barrier, 0);
      store_word(data + 4 * t, slots[t]);
    })",
                         {1, 64, 1, 1032});
  CHECK(kernel.run(counting(128)) ==
        table(128, [](u32 i) { return i / 4 % 2 == 1 ? (31 - i / 4) * 4 + i % 4 : 0; }));
}

TEST_CASE("primitives: meet_at", "[primitives]") {
  // Three times over, each thread takes the number of the one 33 further on.
  const RawKernel kernel(R"(
    u64* barrier = reinterpret_cast<u64*>(shared + 128);
    if (t == 0) init_barrier(barrier, 128);
    sync_block();
    u32 own = t;
    for (int i = 0; i < 3; ++i) {
      shared[t] = own;
      meet_at(barrier);
      own = shared[(t + 33) % 128];
      meet_at(barrier);
    }
    store(data + t, own);)",
                         {1, 128, 1, 520});
  CHECK(kernel.run(counting(128)) == table(128, [](u32 i) { return (i + 99) % 128; }));
}

TEST_CASE("primitives: any_on, add and add_in_order", "[primitives]") {
  // In round r, thread 37 of block r alone votes yes.
  const RawKernel kernel(R"(
    u32 results = 0;
    for (u32 round = 0; round < 3; ++round)
      results |= u32{any_on(3, 64, b == round && t == 37)} << round;
    if (t == 0) store(data + 1 + b, results);
    if (t == 5) add(data + 9, b + 1);
    if (t == 63) store(data + 5 + add_in_order(data, 2) / 2, 7U);)",
                         {4, 64, 1, 0});
  CHECK(kernel.run(Words(10)) == Words{8, 1, 2, 4, 0, 7, 7, 7, 7, 10});
}

TEST_CASE("primitives: size, max_size and max_size_pairs", "[primitives]") {
  CHECK(on_device<float>("max_size(x, -2.0F)", {-3, 1, NAN}) == std::vector<float>{3, 2, 2});
  CHECK(on_device<float>("ptx::size(x)", {-3, 1}) == std::vector<float>{3, 1});
  for (const std::string dtype : {"f16", "bf16"}) {
    const RawKernel kernel("if (t == 0) store(data, max_size_pairs<DType::" + dtype +
                               ">(load(data), load(data + 1)));",
                           {});
    CHECK((kernel.run({0xc1003000U, 0x4000b800U})[0] & 0x7fff7fffU) == 0x41003800U);
  }
}

TEST_CASE("primitives: products of pairs keep subnormal numbers", "[primitives]") {
  const RawKernel kernel(
      "if (t == 0) { prefetch_line(data); u32 a = load(data), b = load(data + 1);"
      "store(data, multiply_pairs(a, b)); store(data + 1, multiply_add_pairs(a, b, a)); }",
      {});
  CHECK(kernel.run({0xc2000400U, 0x3e003800U, 0, 0}) == Words{0xc4800200U, 0xc7800600U, 0, 0});
  const RawKernel wide("if (t == 0) store(data, multiply_bf16_pairs(load(data), load(data + 1)));",
                       {});
  CHECK(wide.run({0xc0400080U, 0x3fc03f00U})[0] == 0xc0900040U);
}

TEST_CASE("primitives: the product of two left halves", "[primitives]") {
  // a has r + 1 in the first column of row r, and b has c + 1 in that of row c.
  const RawKernel kernel(R"(
    const auto pair = [&](u32 row) { return round_to_bf16_pair(t % 4 == 0 ? row + 1.0F : 0, 0); };
    float sums[4] = {};
    multiply_add_left(sums, pair(t / 4), pair(t / 4 + 8), pair(t / 4));
    for (int i = 0; i < 4; ++i) store(data + 4 * t + i, static_cast<u32>(sums[i]));)",
                         {.threads = 32});
  const Words sums = kernel.run(Words(128));
  for (u32 i = 0; i < 128; ++i)
    CHECK(sums[i] == (i / 16 + i / 2 % 2 * 8 + 1) * (i / 4 % 4 * 2 + i % 2 + 1));
}

TEST_CASE("primitives: products of panels, by mma.sync and by wgmma", "[primitives]") {
  const bool wgmma = GENERATE(false, true);
  if (wgmma && !current_device().architecture->has_warp_groups() &&
      report_skip("primitives: wgmma", "needs sm_90"))
    return;
  // Small whole numbers, whose sums fp16 holds exactly.
  std::mt19937 random(1);
  std::vector<int> given(2 * 4096);
  Words words(2 * 2048 + 2 * 2048);
  for (std::size_t i = 0; i < given.size(); ++i) {
    given[i] = static_cast<int>(random() % 7) - 3;
    write_element(DType::f16, words.data(), i, given[i]);
  }
  const RawKernel kernel(std::string("constexpr bool kWgmma = ") + (wgmma ? "true" : "false") + R"(;
    const Panel a{0};
    const auto word = [&](u32 i) { return reinterpret_cast<Word*>((a + i / 512).at(i / 8 % 64, i % 8 * 16)); };
    for (u32 i = t; i < 1024; i += 128) *word(i) = load_word(data + 4 * i);
    const auto to_bf16 = [](const u32* from, u32* to) {
      for (int i = 0; i < 8; i += 2)
        pack_pair<DType::bf16>(to, i, unpack<DType::f16>(from, i), unpack<DType::f16>(from, i + 1));
    };
    for (u32 i = t; i < 512; i += 128) to_bf16(word(512 + i)->part, word(2048 + i)->part);
    using P = Products<kWgmma>;
    P::publish();
    sync_block();
    Tile tiles[kTiles];
    for (int k = 0; k < kTiles; ++k) tiles[k] = a.load<Turn::transposed>(k, warp_in_group());
    Tile wide[kTiles];
    for (int k = 0; k < kTiles; ++k) to_bf16(tiles[k].quarters, wide[k].quarters);
    Sums first;
    Sums second;
    P::begin(tiles, wide);
    P::start(first, a, a + 1, false);
    P::start<Turn::plain>(second, tiles, a + 1, false);
    P::start<Turn::transposed, DType::bf16>(second, wide, a + 4, true);
    P::commit();
    P::wait<0>(first, second);
    for (int n = 0; n < kTiles; ++n) {
      (a + 2).store<Turn::plain, kWgmma>(warp_in_group(), n, first.tile(n));
      (a + 3).store<Turn::transposed, kWgmma>(n, warp_in_group(), second.tile(n));
    }
    sync_block();
    for (u32 i = 1024 + t; i < 2048; i += 128) store_word(data + 4 * i, *word(i));)",
                         {1, 128, 1, 5 * 8192});
  const Words got = kernel.run(words);
  const auto a = [&](int row, int column) { return given[64 * row + column]; };
  const auto b = [&](int row, int column) { return given[4096 + 64 * row + column]; };
  int wrong_first = 0;
  int wrong_second = 0;
  for (int i = 0; i < 4096; ++i) {
    int first = 0;
    int second = 0;
    for (int k = 0; k < 64; ++k) {
      first += a(i / 64, k) * b(i % 64, k);
      second += a(k, i % 64) * (b(i / 64, k) + b(k, i / 64));
    }
    wrong_first += read_element(DType::f16, got.data(), 8192 + i) != first ? 1 : 0;
    wrong_second += read_element(DType::f16, got.data(), 12288 + i) != second ? 1 : 0;
  }
  CHECK(wrong_first == 0);
  CHECK(wrong_second == 0);
}

TEST_CASE("primitives: multiply_add_tf32 and round_to_tf32", "[primitives]") {
  CHECK(on_device<float>("float_from_bits(round_to_tf32(x) & ~0x1fffU)",
                         {1 + 0x1p-11F, 1 + 0x1p-12F}) == std::vector<float>{1 + 0x1p-10F, 1});
  const RawKernel kernel(R"(
    const auto a = [&](u32 row, u32 k) { return bits_of(float(row + 3 * k)); };
    const auto b_at = [&](u32 row, u32 k) { return bits_of(float((row * k + row) % 5)); };
    float sum[4] = {1, 1, 1, 1};
    const u32 g = t / 4, q = t % 4;
    multiply_add_tf32(sum, {a(g, q), a(g + 8, q), a(g, q + 4), a(g + 8, q + 4)}, b_at(g, q), b_at(g, q + 4));
    for (int i = 0; i < 4; ++i) store(data + (g + i / 2 * 8) * 8 + 2 * q + i % 2, u32(sum[i]));)",
                         {});
  CHECK(kernel.run(Words(128)) == table(128, [](u32 i) {
          u32 sum = 1;
          for (u32 k = 0; k < 8; ++k) sum += (i / 8 + 3 * k) * ((i % 8 * k + i % 8) % 5);
          return sum;
        }));
}

TEST_CASE("primitives: cluster barriers, mbarriers and send_to_block", "[primitives]") {
  if (skip_before_sm90("primitives: clusters")) return;
  // Three phases pass a float and a double around a ring of four blocks. Each has its own slots.
  const RawKernel kernel(R"(
    u64* barriers = reinterpret_cast<u64*>(shared);
    if (t < 2) init_barrier(barriers + t);
    cluster_arrive();
    cluster_wait();
    double value = 100 * b + t;
    for (u32 round = 0; round < 3; ++round) {
      u64* barrier = barriers + round % 2;
      double* wide = reinterpret_cast<double*>(shared + 4) + 32 * round + t;
      float* narrow = reinterpret_cast<float*>(shared + 196) + 32 * round + t;
      if (t == 0) expect_bytes(barrier, 32 * 12);
      send_to_block((b + 1) % 4, wide, value, barrier);
      send_to_block((b + 1) % 4, narrow, 1000.0F, barrier);
      wait_for_messages(barrier, round / 2);
      value = *wide + *narrow;
      cluster_arrive();
      cluster_wait();
    }
    store(data + b * 32 + t, u32(value));)",
                         {8, 32, 4, 2048});
  CHECK(kernel.run(Words(256)) ==
        table(256, [](u32 i) { return 3000 + 100 * (i / 128 * 4 + (i / 32 + 1) % 4) + i % 32; }));
}

TEST_CASE("primitives: send_to_block of a word, and is_elected", "[primitives]") {
  if (skip_before_sm90("primitives: is_elected")) return;
  const RawKernel kernel(R"(
    u64* barrier = reinterpret_cast<u64*>(shared);
    Word* slot = reinterpret_cast<Word*>(shared) + 1;
    if (t == 0) init_barrier(barrier);
    cluster_arrive();
    cluster_wait();
    if (is_elected()) {
      expect_bytes(barrier, 16);
      send_to_block(1 - b, slot, Word{{b, 2, 3, 4}}, barrier);
    }
    wait_for_messages(barrier, 0);
    store_word(data + 4 * b, *slot);)",
                         {2, 32, 2, 32});
  CHECK(kernel.run(Words(8)) == Words{1, 2, 3, 4, 0, 2, 3, 4});
}

TEST_CASE("primitives: load_bytes, and products with a panel by words", "[primitives]") {
  if (skip_before_sm90("primitives: panels by words")) return;
  const auto b = [](int row, int column) { return 17 * row - 13 * column; };
  Words words(3 * 2048);
  for (int i = 0; i < 4096; ++i)
    write_element(DType::f16, words.data(), i, b(i / 8 % 64, i / 512 * 8 + i % 8));
  // The identity times b, and times its transpose.
  words = RawKernel(R"(
    const Panel identity{0};
    const PanelByWords right{8192};
    u64* barrier = reinterpret_cast<u64*>(shared + 4096);
    for (u32 i = t; i < 4096; i += 128)
      *reinterpret_cast<u16*>(identity.at(i / 64, i % 64 * 2)) = i % 65 == 0 ? 0x3c00 : 0;
    if (t == 0) init_barrier(barrier);
    using P = Products<true>;
    P::publish();
    sync_block();
    if (t == 0) {
      expect_bytes(barrier, 8192);
      load_bytes(right.start(), data, 8192, barrier);
    }
    wait_for_phase(barrier, 0);
    Sums sums[2];
    P::begin();
    P::start<Turn::transposed>(sums[0], identity, right, false);
    P::start<Turn::plain>(sums[1], identity, right, false);
    P::commit();
    P::wait<0>(sums);
    for (int i = 0; i < 64; i += 2) {
      const float* pair = sums[i / 32].values + i % 32;
      const u32 row = 64 + i / 32 * 64 + 16 * warp_in_group() + Sums::row(i);
      store(data + 32 * row + Sums::column(i % 32) / 2, round_to_f16_pair(pair[0], pair[1]));
    })",
                    {1, 128, 1, 2 * 8192 + 16})
              .run(words);
  int wrong = 0;
  for (int i = 0; i < 4096; ++i) {
    wrong += read_element(DType::f16, words.data(), 4096 + i) != b(i / 64, i % 64) ? 1 : 0;
    wrong += read_element(DType::f16, words.data(), 8192 + i) != b(i % 64, i / 64) ? 1 : 0;
  }
  CHECK(wrong == 0);
}

TEST_CASE("primitives: load_box and store_box", "[primitives]") {
  if (skip_before_sm90("primitives: boxes")) return;
  // Rows 8 to 71 of 70 become a panel. That goes to `data` word by word, and back to rows 0 to 63.
  constexpr int kRows = 70;
  const Words given = counting(kRows * 32);
  const tools::DeviceMemory tensor(given.size() * 4);
  const auto address = reinterpret_cast<CUdeviceptr>(tensor.data());
  jit::check(jit::driver().copy_to_device(address, given.data(), given.size() * 4), "upload");
  TensorMap map{};
  Sequences one{};
  one.count = 1;
  one.tokens = kRows;
  REQUIRE(delta::map_view(map, {tensor.data(), 0, 128, 0}, one, 1, 64));
  Words words(32 + 64 * 32);
  std::memcpy(words.data(), &map, sizeof(map));
  words = RawKernel(R"(
    const TensorMap& map = *reinterpret_cast<const TensorMap*>(data);
    u64* barrier = reinterpret_cast<u64*>(shared + 2048);
    if (t == 0) {
      init_barrier(barrier);
      fence_operands();
      expect_bytes(barrier, 8192);
      load_box(Panel{0}.start(), map, {{0, 0, 8, 0}}, barrier);
    }
    sync_block();
    wait_for_phase(barrier, 0);
    for (u32 i = t; i < 512; i += 32)
      store_word(data + 32 + 4 * i, *reinterpret_cast<Word*>(Panel{0}.at(i / 8, i % 8 * 16)));
    if (t != 0) return;
    store_box(Panel{0}.start(), map, {{0, 0, 0, 0}});
    wait_for_stored_boxes();
    wait_for_landed_boxes();)",
                    {1, 32, 1, 8208})
              .run(words);
  const Words expected = table(64 * 32, [](u32 i) { return i < 62 * 32 ? i + 8 * 32 : 0; });
  Words stored(expected.size());
  jit::check(jit::driver().copy_to_host(stored.data(), address, stored.size() * 4), "download");
  const bool same = Words(words.begin() + 32, words.end()) == expected && stored == expected;
  CHECK(same);
}

TEST_CASE("primitives: wait_for_prior_grid outlasts release_next_grid", "[primitives]") {
  const RawKernel late(R"(
    release_next_grid();
    u32 state = load(data + 1);
    for (int i = 0; i < 200000; ++i) state = state * state + 12345;
    store(data + 1, state);
    store(data, state == 7 ? 0U : 41U);)",
                       {1, 1});
  const RawKernel next("store(data, load(data) + 1);", {1, 1});
  const tools::DeviceMemory memory(8);
  const auto address = reinterpret_cast<CUdeviceptr>(memory.data());
  const Stream stream;
  jit::check(jit::driver().fill(address, 0, 8), "fill");
  late.launch(memory.data(), stream);
  next.launch(memory.data(), stream);
  u32 result = 0;
  jit::check(jit::driver().copy_to_host(&result, address, 4), "read");
  CHECK(result == 42);
}

TEST_CASE("primitives: funnel_right and the bit casts", "[primitives]") {
  CHECK(
      RawKernel("store(data + t, funnel_right(0x89abcdefU, 0x01234567U, t));", {}).run(Words(32)) ==
      table(32, [](u32 t) { return static_cast<u32>(0x0123456789abcdefU >> t); }));
  CHECK(on_device<float>("float_from_bits(bits_of(x) + 1)", {1})[0] == std::nextafter(1.0F, 2.0F));
  CHECK(on_device<double>("double_from_bits(bits_of(x) + 1)", {1})[0] == std::nextafter(1.0, 2.0));
}

TEST_CASE("primitives: every fp16 value widens exactly", "[primitives]") {
  const Words got =
      RawKernel("store(data + b * 256 + t, bits_of(float_from_f16(b * 256 + t)));", {256, 256})
          .run(Words(65536));
  int wrong = 0;
  for (u32 bits = 0; bits < 65536; ++bits) {
    const auto expected = static_cast<float>(read_element(DType::f16, &bits, 0));
    const bool both_nan = std::isnan(expected) && std::isnan(std::bit_cast<float>(got[bits]));
    wrong += both_nan || got[bits] == std::bit_cast<u32>(expected) ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("primitives: pairs round to the nearest, ties to even", "[primitives]") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  std::mt19937 random(1);
  // Cleared low bits make ties; the exponents reach fp16's subnormals and its overflow.
  Words given = table(8192, [&](u32 i) {
    return (random() & (i % 2 == 0 ? 0x807fffffU : 0x807ff000U)) | (98 + random() % 48) << 23;
  });
  given[0] = std::bit_cast<u32>(INFINITY);
  given[1] = std::bit_cast<u32>(65520.0F);
  given[2] = std::bit_cast<u32>(-0.0F);
  const std::string round = dtype == DType::f16 ? "round_to_f16_pair" : "round_to_bf16_pair";
  const Words got = RawKernel("u32* p = data + b * 256 + t; store(p, " + round +
                                  "(float_from_bits(load(p)), 1.5F));",
                              {32, 256})
                        .run(given);
  const Words expected = table(8192, [&](u32 i) {
    u32 pair = 0;
    write_element(dtype, &pair, 0, std::bit_cast<float>(given[i]));
    write_element(dtype, &pair, 1, 1.5);
    return pair;
  });
  const bool same = got == expected;
  CHECK(same);
}

TEST_CASE("primitives: fma, rsqrt, exp, log1p and reciprocal", "[primitives]") {
  for (const float x : {1e-10F, 0.3F, 5e8F}) {
    CHECK(std::abs(on_device<float>("ptx::log1p(x)", {x})[0] / std::log1p(double{x}) - 1) < 1e-6);
  }
  CHECK(on_device<float>("ptx::max(x, -2.0F)", {-3, 1, NAN}) == std::vector<float>{-2, 1, -2});
  CHECK(std::abs(on_device<float>("ptx::log(x) + ptx::pow(x, -0.5F)", {9})[0] - std::log(9) -
                 1 / 3.0) < 1e-6);
  CHECK(on_device<float>("ptx::exp2(x)", {0, -3, -INFINITY}) == std::vector<float>{1, 0.125F, 0});
  check_arithmetic<float>(1e-6F);
  check_arithmetic<double>(5e-16);
}
