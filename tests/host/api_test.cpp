#include <future>

#include "base/dtype.h"
#include "tests/support/catch.h"
#include "tests/support/context.h"
#include "tests/support/scratch.h"

using namespace lathe;
using namespace lathe::test;

TEST_CASE("each thread has its own error message", "[api]") {
  CHECK(lathe_context_create(nullptr, nullptr) == LATHE_ERROR_INVALID_ARGUMENT);
  CHECK(
      std::async(std::launch::async, [] { return std::string(lathe_last_error()); }).get().empty());
  CHECK(std::string(lathe_last_error()) == "context_create: context is null");
}

TEST_CASE("a context's options are checked", "[api]") {
  lathe_context* context = nullptr;
  lathe_context_options options{};
  CHECK(lathe_context_create(&options, &context) == LATHE_ERROR_INVALID_ARGUMENT);
  CHECK_CONTAINS(lathe_last_error(), "struct_size");
  options.struct_size = sizeof(options);
  options.jit = 3;
  CHECK(lathe_context_create(&options, &context) == LATHE_ERROR_INVALID_ARGUMENT);
  CHECK_CONTAINS(lathe_last_error(), "jit must be");
  CHECK(context == nullptr);
}

TEST_CASE("structs of the first release's sizes still work", "[api]") {
  // What follows them in memory must not be read.
  lathe_context_options options{};
  options.struct_size = offsetof(lathe_context_options, cache_layers);
  options.tuning = "/no/such/file";
  const Scratch folder;
  options.cache_dir = folder.path().c_str();
  lathe_context* context = nullptr;
  require_ok(lathe_context_create(&options, &context));
  const lathe_manifest manifest{nullptr, R"({"version": 1, "ops": [{"op": "beam_reset"}]})"};
  const char* target = "sm_90";
  const lathe_warmup_args args{
      offsetof(lathe_warmup_args, check), &manifest, 1, &target, 1, 1, nullptr, nullptr, 1};
  char* report = nullptr;
  require_ok(lathe_warmup(context, &args, &report));
  CHECK(Json::parse(report)["compiled"] == 1);
  lathe_free(report);
  lathe_context_destroy(context);
}

TEST_CASE("the progress callback can stop a warm-up", "[api]") {
  const Scratch folder;
  const lathe_manifest manifest{
      nullptr,
      R"({"version": 1, "ops": [{"op": "rms_norm", "hidden": [8, 16, 24], "dtype": "bf16"}]})"};
  const char* target = "sm_90";
  const auto stop = [](void*, int64_t, int64_t, const char*) { return 1; };
  const lathe_warmup_args args{sizeof(args), &manifest, 1, &target, 1, 1, stop, nullptr, 0};
  char* text = nullptr;
  require_ok(lathe_warmup(Context(folder.path()), &args, &text));
  const Json report = Json::parse(text);
  lathe_free(text);
  CHECK(report["compiled"] == 1);
  CHECK(report["skipped"] == report["kernels"].get<int>() - 1);
}

TEST_CASE("the reference's number formats match known bit patterns", "[api]") {
  const auto bits = [](DType dtype, double value) {
    u16 stored = 0;
    write_element(dtype, &stored, 0, value);
    CHECK(read_element(dtype, &stored, 0) == round_to(dtype, value));
    return stored;
  };
  CHECK(bits(DType::f16, -2) == 0xc000);
  CHECK(bits(DType::f16, 65519) == 0x7bff);
  CHECK(bits(DType::f16, 65520) == 0x7c00);
  CHECK(bits(DType::f16, 0x1p-24) == 0x0001);
  CHECK(bits(DType::f16, 2049) == 0x6800);
  CHECK(bits(DType::bf16, 257) == 0x4380);
  CHECK(bits(DType::bf16, 259) == 0x4382);
}
