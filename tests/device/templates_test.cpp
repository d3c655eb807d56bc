// Users' own templates.
#include <cmath>
#include <functional>

#include "tests/support/array.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

using namespace lathe;
using namespace lathe::test;

namespace {

constexpr const char* kSource = R"(#include "my/scale.h"
extern "C" __global__ void fill(float* out) {
  out[threadIdx.x] = NEGATES ? -1 : scaled(threadIdx.x + N) + (WIDE >> 40) + (TOP > 1e300);
})";

struct Example {
  std::vector<lathe_header> headers{
      {"my/scale.h", "inline float scaled(int x) { return x * FACTOR; }"}};
  std::vector<lathe_constant> constants{{"N", LATHE_INT32, 3, 0},
                                        {"WIDE", LATHE_INT64, INT64_MIN, 0},
                                        {"NEGATES", LATHE_BOOL, 0, 0},
                                        {"FACTOR", LATHE_FP32, 0, -0.5},
                                        {"TOP", LATHE_FP64, 0, HUGE_VAL}};
  std::string source = kSource;
  std::string entry = "fill";

  lathe_status create(lathe_context* context, lathe_kernel*& kernel) const {
    const lathe_template given{sizeof(given),  source.c_str(),   entry.c_str(),   headers.data(),
                               headers.size(), constants.data(), constants.size()};
    return lathe_kernel_create(context, &given, nullptr, &kernel);
  }

  void run(lathe_context* context, unsigned shared_bytes = 0) const {
    lathe_kernel* kernel = nullptr;
    require_ok(create(context, kernel));
    Array out(DType::f32, {1, 1, 32}, Array::Role::output);
    out.upload();
    void* data = out.view().data;
    void* argument = &data;
    const lathe_launch_args args{sizeof(args), &argument, {1}, {32}, 0, shared_bytes};
    require_ok(lathe_kernel_launch(kernel, &args, nullptr));
    lathe_kernel_destroy(kernel);
    out.download();
    CHECK(out.result(0)[5] == static_cast<double>(5 + constants[0].integer) * -0.5 - 0x1p23 + 1);
  }
};

}  // namespace

TEST_CASE("templates: compiled once, cached, and mended by the miss's manifest", "[templates]") {
  const Scratch cache;
  Example example;
  const Context first(cache.path());
  example.run(first);
  example.run(first, 60000);
  CHECK(first.counters().compiles == 1);

  const Context serving(cache.path(), LATHE_JIT_OFF);
  std::swap(example.constants[1], example.constants[4]);
  example.source = "\xef\xbb\xbf" + example.source.replace(example.source.find('\n'), 1, "\r\n");
  example.run(serving);
  example.constants[0].integer = 9;
  lathe_kernel* kernel = nullptr;
  REQUIRE(example.create(serving, kernel) == LATHE_ERROR_NOT_CACHED);
  const std::string message = lathe_last_error();
  const lathe_manifest manifest{nullptr, &message[message.find('{')]};
  const lathe_warmup_args args{
      sizeof(args), &manifest, 1, &current_device().architecture->name, 1, 0, nullptr, nullptr, 0};
  char* report = nullptr;
  require_ok(lathe_warmup(first, &args, &report));
  lathe_free(report);
  example.run(serving);
  CHECK(serving.counters().compiles == 0);
}

TEST_CASE("templates: static and dynamic shared memory count together", "[templates]") {
  if (skip_without_gpu("templates: static shared memory")) return;
  Example example;
  example.source = R"(#include "my/scale.h"
    extern "C" __global__ void fill(float* out) {
      __shared__ volatile float fixed[4096];
      extern __shared__ volatile float dynamic[];
      fixed[4095 - threadIdx.x] = scaled(threadIdx.x + N);
      dynamic[10239 - threadIdx.x] = (WIDE >> 40) + 1;
      out[threadIdx.x] = fixed[4095 - threadIdx.x] + dynamic[10239 - threadIdx.x];
    })";
  const Context context("");
  example.run(context, 40 * 1024);
  const int most = current_device().architecture->max_shared_bytes;
  example.run(context, most - 16384);
  CHECK_THROWS_WITH(example.run(context, most - 16383), Catch::Contains("16384 static"));
}

TEST_CASE("templates: errors name their cause, and constants cannot add code", "[templates]") {
  const Context context("");
  const auto fails = [&](lathe_status status, const char* message,
                         const std::function<void(Example&)>& spoil) {
    Example example;
    spoil(example);
    lathe_kernel* kernel = nullptr;
    CHECK(example.create(context, kernel) == status);
    CHECK(kernel == nullptr);
    CHECK_CONTAINS(lathe_last_error(), message);
  };
  constexpr lathe_status kWrong = LATHE_ERROR_INVALID_ARGUMENT;
  fails(LATHE_ERROR_COMPILE, "FACTOR", [](Example& e) { e.constants[3].name = "OTHER"; });
  fails(kWrong, "must be an identifier", [](Example& e) { e.constants[0].name = "N = 1; int M"; });
  fails(kWrong, "must be an identifier", [](Example& e) { e.entry = "fill\n#error"; });
  fails(kWrong, "a header's name must be", [](Example& e) { e.headers[0].name = "a\"b"; });
  fails(kWrong, "the text of my/scale.h is null", [](Example& e) { e.headers[0].text = nullptr; });
  fails(kWrong, "N is given twice", [](Example& e) { e.constants[1].name = "N"; });
  fails(kWrong, "out of the range of int32",
        [](Example& e) { e.constants[0].integer = 1LL << 31; });
  fails(kWrong, "in the field real", [](Example& e) { e.constants[3].integer = 2; });
  fails(kWrong, "must have the type", [](Example& e) { e.constants[3].type = LATHE_BF16; });
  fails(kWrong, "larger than 16 MiB", [](Example& e) { e.source.resize(17 << 20, ' '); });

  lathe_kernel* kernel = nullptr;
  require_ok(Example().create(context, kernel));
  const auto launch = [&](lathe_launch_args args) {
    return lathe_kernel_launch(kernel, &args, nullptr);
  };
  constexpr std::size_t kSize = sizeof(lathe_launch_args);
  CHECK(launch({kSize, nullptr, {0}, {32}, 0, 0}) == LATHE_OK);
  CHECK(launch({kSize, nullptr, {1}, {64, 32}, 0, 0}) == kWrong);
  CHECK(launch({kSize, nullptr, {3}, {32}, 2, 0}) == kWrong);
  CHECK(launch({kSize, nullptr, {1}, {32}, 0, 1 << 20}) == kWrong);
  lathe_kernel_destroy(kernel);
}
