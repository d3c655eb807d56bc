// Offsets past 32 bits. A few rows are tiled over a huge tensor, so each copy's result is known.
#include <algorithm>
#include <cmath>
#include <optional>

#include "tests/device/norm_cases.h"
#include "tests/support/backend.h"
#include "tests/support/catch.h"

using namespace lathe;
using namespace lathe::test;
using jit::check;
using jit::driver;

namespace {

// Odd, so that an offset that wrapped at a power of two would land on another row's data.
constexpr std::int64_t kTileRows = 7;

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

class Tiled {
 public:
  // Repeats the tile as it is on the device: data for an input, and NaN for an output.
  Tiled(Array& tile, std::int64_t rows)
      : tile_(tile),
        view_(tile.view()),
        row_bytes_(view_.shape[2] * size_of(tile.dtype())),
        memory_(rows * row_bytes_) {
    const CUdeviceptr start = address_of(memory_.data());
    const std::size_t total = rows * row_bytes_;
    check(driver().copy_on_device(start, address_of(view_.data), kTileRows * row_bytes_), "copy");
    for (std::size_t filled = kTileRows * row_bytes_; filled < total; filled *= 2) {
      check(driver().copy_on_device(start + filled, start, std::min(filled, total - filled)),
            "copy");
    }
    view_.data = memory_.data();
    view_.shape[0] = rows;
  }

  const lathe_tensor& view() const { return view_; }

  // Puts the seven rows from `first` on back into the tile, each in its place.
  void fetch(std::int64_t first) const {
    for (std::int64_t row = first; row < first + kTileRows; ++row) {
      check(driver().copy_on_device(address_of(tile_.view().data) + row % kTileRows * row_bytes_,
                                    address_of(memory_.data()) + row * row_bytes_, row_bytes_),
            "copy");
    }
  }

 private:
  Array& tile_;
  lathe_tensor view_;
  std::size_t row_bytes_;
  tools::DeviceMemory memory_;
};

// The start, the end, and around each offset where 32 bits of bytes or of elements run out.
std::vector<std::int64_t> rows_to_check(std::int64_t rows, std::int64_t hidden) {
  std::vector<std::int64_t> firsts{0, rows - kTileRows};
  for (const int bits : {30, 31, 32}) {
    const std::int64_t first = (std::int64_t{1} << bits) / hidden - 3;
    if (first + kTileRows <= rows) firsts.push_back(first);
  }
  return firsts;
}

bool skip_large(const std::string& name, std::size_t bytes) {
  std::size_t free = 0;
  std::size_t total = 0;
  check(driver().memory_info(&free, &total), "ask");
  return skip_without_gpu(name) || (free < bytes && report_skip(name, "too little GPU memory"));
}

}  // namespace

TEST_CASE("large: tensors past 2^31 and 2^32 elements", "[large]") {
  const Kind kind = GENERATE(Kind::rms, Kind::layer);
  const auto [rows, hidden, dtype] = GENERATE(table<std::int64_t, std::int64_t, DType>(
      {{1048576, 7168, DType::bf16}, {175000, 12288, DType::f16}, {1100000, 4099, DType::bf16}}));
  const std::string name = "large: " + std::to_string(rows) + "x" + std::to_string(hidden);
  if (skip_large(name, rows * hidden * 6 + (1 << 28))) return;
  INFO(name);
  const NormCase given{.kind = kind, .dtype = dtype, .shape = {kTileRows, 1, hidden}};
  {
    ForwardRun run(given);
    upload(run);
    const Tiled x(run.x, rows);
    const Tiled y(run.y, rows);
    const Tiled rstd(run.rstd, rows);
    require_ok(run.call(run.args()));
    lathe_norm_args args = run.args();
    args.x = x.view();
    args.out = y.view();
    args.rstd = rstd.view();
    args.mean = args.variance = {};
    require_ok(run.call(args));
    for (const std::int64_t first : rows_to_check(rows, hidden)) {
      y.fetch(first);
      rstd.fetch(first);
      download(run);
      run.verify();
    }
  }

  NormCase gradients = given;
  gradients.dweight = DType::f32;
  gradients.bias = DType::none;
  BackwardRun run(gradients);
  upload(run);
  // Whole tiles, so that dweight is a known multiple of one tile's.
  const std::int64_t tiles = (rows + kTileRows - 1) / kTileRows;
  const Tiled x(run.x, tiles * kTileRows);
  const Tiled dy(run.dy, tiles * kTileRows);
  const Tiled dx(run.dx, tiles * kTileRows);
  const Tiled rstd(run.spread, tiles * kTileRows);
  std::optional<Tiled> mean;
  const tools::DeviceMemory workspace(64 << 20);
  Array dweight(DType::f32, {1, 1, hidden}, Array::Role::output);
  dweight.upload();
  require_ok(run.call(run.args()));
  lathe_norm_backward_args args = run.args();
  args.x = x.view();
  args.dy = dy.view();
  args.dx = dx.view();
  args.rstd = rstd.view();
  if (kind == Kind::layer) args.mean = mean.emplace(run.mean, tiles * kTileRows).view();
  args.dweight = dweight.view(1);
  args.workspace = workspace.data();
  args.workspace_bytes = 64 << 20;
  require_ok(run.call(args));
  for (const std::int64_t first : rows_to_check(rows, hidden)) {
    dx.fetch(first);
    download(run);
    run.verify();
  }
  dweight.download();
  const Values once = run.dweight.result(0);
  Values difference = dweight.result(0);
  for (std::size_t i = 0; i < once.size(); ++i) {
    difference[i] = difference[i] / static_cast<double>(tiles) - once[i];
  }
  // Thousands of the same few addends in a row round the same way, unlike random ones.
  CHECK(std::all_of(difference.begin(), difference.end(),
                    [bound = 2e-4 * largest(once)](double d) { return std::abs(d) <= bound; }));
}
