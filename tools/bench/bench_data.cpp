#include "tools/bench/bench_data.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/dtype.h"
#include "base/error.h"

namespace lathe::tools {
namespace {

using jit::check;
using jit::driver;

constexpr std::size_t kRotatedBytes = std::size_t{256} << 20;
constexpr std::size_t kBufferAlignment = 512;
// A prime, so that no two rows of a matrix come out the same.
constexpr std::int64_t kPatternLength = 1000003;

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

std::size_t bytes_of(const Buffer& buffer) { return buffer.count * size_of(buffer.dtype); }

std::vector<std::size_t> lay_out(const Workload& workload) {
  std::vector<std::size_t> offsets;
  std::size_t end = 0;
  for (const Buffer& buffer : workload.buffers) {
    offsets.push_back(end + buffer.misalignment);
    end = round_up(offsets.back() + bytes_of(buffer), kBufferAlignment);
  }
  offsets.push_back(end);
  return offsets;
}

// Each rounding of the result may be off by its full step. Sums in fp32 or fp64 add a little.
double tolerance(DType dtype, int roundings) {
  return roundings * unit_roundoff(dtype) + 64 * unit_roundoff(accumulator_of(dtype));
}

}  // namespace

DeviceMemory::DeviceMemory(std::size_t bytes) {
  if (bytes == 0) return;
  std::size_t free = 0;
  std::size_t total = 0;
  check(driver().memory_info(&free, &total), "ask for the free memory");
  if (bytes > free) {
    fail(LATHE_ERROR_OUT_OF_MEMORY, "this needs ", bytes >> 20, " MiB on the GPU, and ", free >> 20,
         " MiB are free");
  }
  check(driver().allocate(reinterpret_cast<CUdeviceptr*>(&data_), bytes), "allocate memory");
}

DeviceMemory::~DeviceMemory() {
  if (data_ != nullptr) driver().free(address_of(data_));
}

BenchData::BenchData(const Workload& workload, std::size_t most_sets)
    : workload_(workload),
      offsets_(lay_out(workload)),
      set_bytes_(offsets_.back()),
      sets_(static_cast<int>(
          std::clamp<std::size_t>(ceil_div(kRotatedBytes, set_bytes_), 2, most_sets))),
      memory_(sets_ * set_bytes_),
      patterns_(workload.buffers.size()) {
  // A producer also copies the padding between buffers.
  check(driver().fill(address_of(set_memory(0)), 0, sets_ * set_bytes_), "fill");
  for (std::size_t buffer = 0; buffer < patterns_.size(); ++buffer) fill(buffer);
  expected_ = workload.expect([this](std::size_t buffer, std::int64_t first, std::int64_t count) {
    return read_input(buffer, first, count);
  });
}

std::vector<void*> BenchData::buffers(int set) const {
  std::vector<void*> pointers(patterns_.size());
  for (std::size_t i = 0; i < pointers.size(); ++i) pointers[i] = set_memory(set) + offsets_[i];
  return pointers;
}

void BenchData::fill(std::size_t index) {
  const Buffer& buffer = workload_.buffers[index];
  if (buffer.is_output || buffer.count == 0) return;
  std::mt19937_64 random(index);
  std::normal_distribution<double> normal(buffer.mean, buffer.deviation);
  std::vector<double>& pattern = patterns_[index];
  const bool drawn = buffer.pattern.empty();
  pattern.resize(std::min(buffer.count, drawn ? kPatternLength : std::ssize(buffer.pattern)));
  std::vector<char> bytes(pattern.size() * size_of(buffer.dtype));
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    write_element(buffer.dtype, bytes.data(), i, drawn ? normal(random) : buffer.pattern[i]);
    pattern[i] = read_element(buffer.dtype, bytes.data(), i);
  }

  const CUdeviceptr first = address_of(set_memory(0) + offsets_[index]);
  const std::size_t total = bytes_of(buffer);
  check(driver().copy_to_device(first, bytes.data(), bytes.size()), "copy to the GPU");
  for (std::size_t filled = bytes.size(); filled < total; filled *= 2) {
    check(driver().copy_on_device(first + filled, first, std::min(filled, total - filled)), "copy");
  }
  for (int set = 1; set < sets_; ++set) {
    check(driver().copy_on_device(first + set * set_bytes_, first, total), "copy");
  }
}

std::vector<double> BenchData::read_input(std::size_t buffer, std::int64_t first,
                                          std::int64_t count) const {
  const std::vector<double>& pattern = patterns_[buffer];
  const auto length = static_cast<std::int64_t>(pattern.size());
  std::vector<double> values;
  while (length > 0 && count > 0) {
    const auto from = pattern.begin() + first % length;
    const std::int64_t taken = std::min(count, length - first % length);
    values.insert(values.end(), from, from + taken);
    first += taken;
    count -= taken;
  }
  return values;
}

void BenchData::poison_outputs() const {
  for (std::size_t i = 0; i < patterns_.size(); ++i) {
    const Buffer& buffer = workload_.buffers[i];
    if (!buffer.is_output) continue;
    check(driver().fill(address_of(set_memory(0) + offsets_[i]), 0xff, bytes_of(buffer)), "fill");
  }
}

Accuracy BenchData::check_outputs() const {
  struct Sums {
    double error = 0;
    double reference = 0;
    double tolerance = 0;
  };
  std::vector<Sums> sums(patterns_.size());
  for (const Expectation& expected : expected_) {
    const DType dtype = workload_.buffers[expected.buffer].dtype;
    std::vector<char> bytes(expected.values.size() * size_of(dtype));
    const char* source =
        set_memory(0) + offsets_[expected.buffer] + expected.first * size_of(dtype);
    check(driver().copy_to_host(bytes.data(), address_of(source), bytes.size()), "read an output");
    Sums& sum = sums[expected.buffer];
    sum.tolerance =
        expected.tolerance > 0 ? expected.tolerance : tolerance(dtype, expected.roundings);
    for (std::size_t i = 0; i < expected.values.size(); ++i) {
      const double difference = read_element(dtype, bytes.data(), i) - expected.values[i];
      sum.error += difference * difference;
      sum.reference += expected.values[i] * expected.values[i];
    }
  }

  Accuracy accuracy;
  for (const Sums& sum : sums) {
    if (sum.error == 0) continue;
    const double error = std::sqrt(sum.error / sum.reference);
    accuracy.error = std::isnan(error) ? HUGE_VAL : std::max(accuracy.error, error);
    accuracy.correct &= error <= sum.tolerance;
  }
  return accuracy;
}

}  // namespace lathe::tools
