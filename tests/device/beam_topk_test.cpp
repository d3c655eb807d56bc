#include <cmath>

#include "base/dtype.h"
#include "tests/device/beam_cases.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;
using beam::Bias;

namespace {

using enum Array::Role;

// With `larger`, the call is on those logits, and only their last row is set and checked.
void check_top(const LogitsCase& given, int k, int rows, const lathe_tensor* larger = nullptr) {
  CAPTURE(given.vocabulary, k, given.config);
  std::mt19937_64 random(1);
  const int stored = larger == nullptr ? rows : 1;
  Array logits(given.dtype, {1, stored, given.vocabulary}, input, given.spacing);
  Array bias(given.bias == Bias::none ? DType::none : DType::f32, {1, stored, given.vocabulary},
             input);
  Array log_probs(DType::f32, {1, rows, k}, output);
  Array tokens(k % 2 == 0 ? DType::i64 : DType::i32, {1, rows, k}, output, {0, 3, 0});
  Array sums(DType::f32, {1, 1, rows}, output);
  logits.fill(random, 0, 3);
  bias.fill(random);
  for (int row = 0; given.shape && row < stored; ++row) {
    Values values = logits.given(row);
    given.shape(values, row, 0, 0);
    logits.set_row(row, values);
  }
  for (const Array* array : {&logits, &bias, &log_probs, &tokens, &sums}) array->upload();
  lathe_log_softmax_topk_args args{sizeof(args),
                                   logits.view(2),
                                   bias.view(2),
                                   log_probs.view(2),
                                   tokens.view(2),
                                   sums.view(1),
                                   given.bias == Bias::after,
                                   0,
                                   given.config.empty() ? nullptr : given.config.c_str(),
                                   nullptr,
                                   0,
                                   0,
                                   0};
  if (larger != nullptr) {
    args.logits = *larger;
    const std::int64_t bytes = std::int64_t{given.vocabulary} * size_of(given.dtype);
    jit::check(jit::driver().copy_on_device(
                   reinterpret_cast<CUdeviceptr>(larger->data) + (rows - 1) * bytes,
                   reinterpret_cast<CUdeviceptr>(logits.view().data), bytes),
               "copy");
  }
  require_ok(lathe_log_softmax_topk_workspace_size(shared_context(), &args, 0, nullptr,
                                                   &args.workspace_bytes));
  Array workspace(DType::f32, {1, 1, static_cast<std::int64_t>(args.workspace_bytes / 4)}, output);
  workspace.upload();
  args.workspace = workspace.view().data;
  require_ok(lathe_log_softmax_topk(shared_context(), &args, nullptr));
  for (Array* array : {&log_probs, &tokens, &sums, &workspace}) array->download();

  for (int row = rows - stored; row < rows; ++row) {
    const Values exact = beam::reference_log_probs(logits.given(row), bias.given(row), given.bias);
    const std::vector<int> best = beam::reference_top(exact, k);
    Values expected(k, -HUGE_VAL);
    Values expected_tokens(k, -1);
    for (std::size_t i = 0; i < best.size(); ++i) {
      expected[i] = exact[best[i]];
      expected_tokens[i] = best[i];
    }
    CAPTURE(row, expected, log_probs.result(row));
    CHECK(tokens.result(row) == expected_tokens);
    CHECK(are_close(log_probs.result(row), expected));
    const double sum = sums.result(0)[row];
    if (best.empty()) {
      CHECK(!std::isfinite(sum));
    } else if (given.bias == Bias::none) {
      CHECK(are_close({sum}, {logits.given(row)[best[0]] - exact[best[0]]}));
    }
  }
}

// One of each hard kind, and then random ones.
void hard_rows(Values& row, int index, int /*beam*/, int /*step*/) {
  const auto size = static_cast<double>(row.size());
  for (std::size_t i = 0; i < row.size(); ++i) {
    const double share = static_cast<double>(i) / size;
    const std::array kinds{1.0,
                           8 * share,
                           -8 * share,
                           -HUGE_VAL,
                           share < 0.999 ? -HUGE_VAL : row[i],
                           i == row.size() / 2 ? NAN : row[i],
                           std::round(row[i] / 4)};
    if (index < std::ssize(kinds)) row[i] = kinds[index];
  }
}

}  // namespace

TEST_CASE("top k: sizes, dtypes and biases, with rows at every alignment", "[beam]") {
  const auto [vocabulary, k, dtype, bias] =
      GENERATE(table<int, int, DType, Bias>({{1, 2, DType::f16, Bias::none},
                                             {13, 13, DType::bf16, Bias::before},
                                             {1024, 1, DType::f16, Bias::none},
                                             {4099, 5, DType::f32, Bias::after},
                                             {9001, 50, DType::bf16, Bias::none},
                                             {50257, 4, DType::f16, Bias::none},
                                             {70001, 256, DType::f16, Bias::none},
                                             {9001, 1024, DType::bf16, Bias::none}}));
  check_top({vocabulary, dtype, bias, {}, "", hard_rows}, k, 9);
  check_top({vocabulary, dtype, bias, {1, 2, 0}}, k, 8);
}

TEST_CASE("top k: every legal config", "[beam]") {
  const Json problem{{"op", "log_softmax_topk"}, {"vocabulary", 6007}, {"k", 3}, {"dtype", "bf16"}};
  for (const std::string& config : legal_configs(problem))
    check_top({6007, DType::bf16, Bias::none, {}, config, hard_rows}, 3, 8);
}

TEST_CASE("top k: more than 2^31 logits, and the largest vocabulary", "[beam]") {
  if (skip_without_gpu("top k: more than 2^31 logits")) return;
  constexpr int kRows = 130;
  constexpr int kVocabulary = 1 << 24;
  constexpr std::size_t kBytes = std::size_t{2} * kRows * kVocabulary;
  const tools::DeviceMemory memory(kBytes);
  jit::check(jit::driver().fill(reinterpret_cast<CUdeviceptr>(memory.data()), 0, kBytes), "fill");
  const lathe_tensor all = lathe_matrix(memory.data(), LATHE_FP16, kRows, kVocabulary);
  const auto last_is_best = [](Values& row, int, int, int) { row.back() = 19; };
  check_top({kVocabulary, DType::f16, Bias::none, {}, "", last_is_best}, 4, kRows, &all);
}
